"""What the diagnostics ask of a fitted model, whatever its kind."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyroflow.core.rows import Rows, mostly_distinct, named_tensors, row_keys
from pyroflow.flows.distribution import FlowDistribution
from pyroflow.processes.referencing import Connectivity
from pyroflow.programs.predictive import Sites
from pyroflow.programs.readings import ROW

WEIGHED_ROWS = 100


class Masses(NamedTuple):
    """By row and column, or for all: where a score is that of a point mass, and where it may be.

    On a fine grid a cell's probability over its width is as good as a density.
    """

    surely: Any
    possibly: Any
    unit: Any = 1.0  # what a mass is divided by


class Subject:
    """A fitted model and some rows. What does not apply to a model is empty or ``None``."""

    rows: int
    rise = 0.0  # how much the mean log density rose between half of its draws and all
    chains = 1
    row_plates: tuple[str, ...] = ()
    checked_groups: Collection[str] = "posterior", "predictions"

    def __init__(self, fitted: Any, X: Any, y: Any, options: dict[str, Any]) -> None:
        self.fitted, self.X, self.y, self.options = fitted, X, y, options
        self.index = next(
            (t.index for t in (X, y) if isinstance(t, pd.DataFrame | pd.Series)), None
        )

    def log_density(self, num_samples: int) -> np.ndarray:
        raise NotImplementedError

    def masses(self) -> Masses | None:
        """``None`` if there is no telling."""
        return None

    def groups(self, names: Collection[str], num_samples: int) -> dict[str, Sites]:
        """Those of ArviZ's groups ``names`` that the model has."""
        raise NotImplementedError

    def draws(self, num_samples: int) -> int:
        """How many :meth:`groups` makes when asked for so many."""
        return num_samples

    def targets(self) -> Sites:
        """The observed sites, with one draw each."""
        return self.groups({"predictions"}, 1).get("predictions", {})

    def some(self, most: int) -> "Subject":
        """The same model with at most so many of the rows, whichever order they came in."""
        raise NotImplementedError

    def labels(self) -> dict[str, Any]:
        """By dimension, what the user's tables call its entries."""
        return {ROW: self.index}

    def unguided(self) -> list[str]:
        """The global latent sites that the guide lacks."""
        return []

    def log_weights(self, num_samples: int) -> Tensor | None:
        """``(N, S)``, if the log density comes from importance sampling."""
        return None

    def own_latents(self, posterior: Sites) -> tuple[np.ndarray, np.ndarray, float] | None:
        """The means and variances ``(N, D)`` of each row's latents, and the draws behind them."""
        return None

    def connectivity(self) -> Connectivity | None:
        return None

    def among_references(self) -> Tensor | None:
        """Whether each row is one of the references."""
        return None

    def flows(self) -> list[FlowDistribution]:
        return []


def by_content(keys: np.ndarray, most: int) -> np.ndarray:
    """Positions of up to ``most`` rows with these hashes, in a random order that they decide."""
    return keys.argsort(kind="stable")[np.random.default_rng(0).permutation(len(keys))[:most]]


def moments_of(sites: Collection[Any]) -> tuple[np.ndarray, np.ndarray, float] | None:
    parts = [s.draws.reshape(*s.draws.shape[:2], -1) for s in sites if s.has_rows]
    if not parts:
        return None
    draws = np.concatenate(parts, -1, dtype=np.float64)
    return draws.mean(0), draws.var(0, ddof=1), len(draws)


def keys_of(data: Rows) -> Any:
    """A hash of each row."""
    parts = sorted(named_tensors("", data), key=lambda named: named[0])
    return sum((2 * place + 1) * row_keys(part) for place, (_, part) in enumerate(parts))


def among(rows: Rows, references: Rows) -> Tensor | None:
    """Whether each row is a reference; ``None`` if inputs repeat so often that this is chance."""
    known = keys_of(references)
    return torch.isin(keys_of(rows), known) if mostly_distinct(known) else None
