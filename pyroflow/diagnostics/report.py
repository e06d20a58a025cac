"""Whether a fit can be trusted, and which of several is best."""

import itertools
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyro.infer import MCMC
from pyro.infer.autoguide import AutoGuide, AutoMessenger
from sklearn.base import BaseEstimator

from pyroflow.core import private
from pyroflow.core.checks import check_count
from pyroflow.core.modes import forked
from pyroflow.diagnostics import checks, panels
from pyroflow.diagnostics.arviz_versions import dataset
from pyroflow.diagnostics.checks import Check
from pyroflow.diagnostics.export import as_arviz
from pyroflow.diagnostics.forecasts import MIN_ROWS, check_forecasts
from pyroflow.diagnostics.subject import Masses
from pyroflow.diagnostics.subjects import scored_subject
from pyroflow.programs.likelihood import warn_if_rising

CHECKED_ROWS = 1000
CHECKED_ENTRIES = 2**24


@dataclass(frozen=True, repr=False)
class Report:
    """A list of checks. Print it for the table, with what to try for each bad value.

    Attributes:
        data: The part of :func:`to_arviz`'s export that the checks read, for the rows they used.
    """

    checks: Sequence[Check]
    panels: Sequence[Callable[[Any], object]]
    data: Any = None

    @property
    def problems(self) -> list[str]:
        """The names of the checks that failed."""
        return [check.name for check in self.checks if check.ok is False]

    @property
    def table(self) -> pd.DataFrame:
        """By check: ``value``, its standard ``error``, ``ok``, and ``advice`` if it failed."""
        rows = [c if c.ok is False else c._replace(advice="") for c in self.checks]
        return pd.DataFrame(rows).set_index("name")

    def plot(self, axes: Any = None) -> Any:
        """Draw the report's panels on as many ``axes``, or in a new figure. Returns the axes."""
        axes = panels.row_of_axes(len(self.panels), axes)
        for panel, ax in zip(self.panels, axes, strict=True):
            panel(ax)
        return axes

    def __repr__(self) -> str:
        width, lines = max(len(check.name) for check in self.checks), []
        for name, value, error, ok, advice in self.checks:
            spread = "" if math.isnan(error) else f"+- {error:.2g}"
            verdict = {True: "ok", False: "BAD", None: ""}[ok]
            lines.append(f"{name:{width}}  {value:9.4g} {spread:10} {verdict}".rstrip())
            if ok is False and not any(advice[:40] in line for line in lines):
                lines += textwrap.wrap(advice, 90, initial_indent="    ", subsequent_indent="    ")
        return "\n".join(lines)


def diagnose(
    fitted: Any, X: Any, y: Any = None, *, num_samples: int = 200, **options: Any
) -> Report:
    """Check a fitted model on rows that it has not seen.

    The report has the held-out log density and CRPS, coverage and PIT (for classes, the Brier
    score and reliability), and whichever of these apply: rows with no parent, unused references,
    collapsed latent dimensions, Pareto k and a flow's solver error. The log density uses every
    row, and the others a random 1,000 at most. The same call gives the same report.

    Args:
        fitted: An estimator, a program, a pair of functions, or a finished ``MCMC``.
        X: Held-out rows, as for :func:`~pyroflow.to_arviz`. It takes 20 to pass a check.
        y: Their targets.
        num_samples: Draws for each row.
        **options: ``parallel``, ``plate``, ``covariates`` or ``exposure``, as for
            :func:`~pyroflow.to_arviz`.
    """
    check_count("num_samples", num_samples, 30)
    with forked(0), torch.no_grad():
        whole = scored_subject(fitted, X, y, options)
        if isinstance(fitted, BaseEstimator) and whole.rows < MIN_ROWS:
            raise ValueError(f"X has {whole.rows} rows, too few to show a fault. Pass {MIN_ROWS}.")
        subject = whole.some(CHECKED_ROWS)
        last = [checks.solver(flows)] if (flows := subject.flows()) else []
        if last and math.isinf(last[0].value):  # no density can be computed
            return Report(last, [])
        with forked():
            every = whole.targets()
        size = whole.draws(num_samples) * sum(s.draws.size for s in every.values()) // whole.rows
        if size * subject.rows > CHECKED_ENTRIES:
            subject = whole.some(max(MIN_ROWS, CHECKED_ENTRIES // size))
        groups = subject.groups(subject.checked_groups, num_samples)
        data, predictions = as_arviz(subject, groups, {}, {}), groups.get("predictions", {})
        scored, every = (subject, predictions) if subject.rows == whole.rows else (whole, every)
        density = scored.log_density(num_samples)
        found, drawn = check_forecasts(predictions, density, every, y is not None)
        if (seen := subject.among_references()) is not None:
            found.append(checks.seen_rows(seen))
        if (moments := subject.own_latents(groups.get("posterior", {}))) is not None:
            found.append(checks.collapse(*moments))
        if (log_weights := subject.log_weights(num_samples)) is not None:
            found.append(checks.importance(log_weights))
        if (connectivity := subject.connectivity()) is not None:
            found += checks.graph(connectivity)
        if missing := subject.unguided():
            found.append(checks.guided(missing))
        if isinstance(fitted, MCMC):
            diverging = data["sample_stats"]["diverging"] if "sample_stats" in data else None
            found += checks.chain(
                dataset(data, "posterior")[[n.replace("/", ".") for n in fitted.get_samples()]],
                diverging,
            )
    return Report(found + last, drawn, data)


def compare(
    models: Mapping[str, Any], X: Any, y: Any = None, *, num_samples: int = 200, **options: Any
) -> pd.DataFrame:
    """Rank models by their mean log density on held-out rows.

    It refuses if it can tell that one gives a value a probability where another gives a density.

    Args:
        models: By name, anything that :func:`diagnose` takes, or an array of each row's log density
            under some other model.
        X: Rows that none of them has seen.
        y: Their targets.
        num_samples: Draws for each row, where a model has latents.
        **options: ``parallel``, ``plate``, ``covariates`` or ``exposure``, as for
            :func:`~pyroflow.to_arviz`.

    Returns:
        By model, best first: ``log_density`` and its ``error``, and its ``difference`` from the
        best with the ``difference_error`` of that paired comparison. A difference within two such
        errors is a tie.
    """
    check_count("num_samples", num_samples)
    _check_guides_apart(models)
    scores, masses = {}, {}
    for name, model in models.items():
        if hasattr(model, "__array__"):
            scores[name] = _given_scores(name, model, X)
            continue
        with forked(0):
            subject = scored_subject(model, X, y, options)
            scores[name] = subject.log_density(num_samples)
            masses[name] = subject.masses()
        warn_if_rising(f"The scores of {name!r}", subject.rise, num_samples)
    shapes = {name: values.shape for name, values in scores.items()}
    if len(set(shapes.values())) != 1 or any(v.ndim != 1 or len(v) < 2 for v in scores.values()):
        raise ValueError(f"The log densities have shapes {shapes}. Pass the same 2 or more rows.")
    if broken := [name for name, values in scores.items() if np.isnan(values).any()]:
        raise ValueError(f"The log densities of {broken} hold NaN. Drop those rows for all models.")
    _check_same_masses({name: found for name, found in masses.items() if found is not None})
    order = sorted(scores, key=lambda name: -scores[name].mean())
    rows = [
        (*checks.mean_and_error(scores[n]), *checks.mean_and_error(scores[n] - scores[order[0]]))
        for n in order
    ]
    return pd.DataFrame(rows, order, ["log_density", "error", "difference", "difference_error"])


def _given_scores(name: str, scores: Any, X: Any) -> np.ndarray:
    """Another model's log densities, in the order of the rows of ``X``."""
    indexed = isinstance(scores, pd.Series) and isinstance(X, pd.DataFrame)
    if indexed and scores.index.is_unique and set(scores.index) == set(X.index):
        scores = scores.loc[X.index]
    return np.asarray(scores.detach() if isinstance(scores, torch.Tensor) else scores, np.float64)


def _check_same_masses(masses: Mapping[str, Masses]) -> None:
    for (first, ours), (second, theirs) in itertools.permutations(masses.items(), 2):
        shapes = {np.shape(ours.surely), np.shape(theirs.possibly)} - {()}
        if len(shapes) < 2 and np.any(
            ours.surely & ~(theirs.possibly & np.isclose(ours.unit, theirs.unit, atol=0))
        ):
            raise ValueError(
                f"{first!r} has point masses at values where {second!r} has a density or "
                "another grid, so their scores are in different units. Fit both with the same "
                "target=, or compare them by pf.crps_scorer."
            )


def _check_guides_apart(models: Mapping[str, Any]) -> None:
    """Pyro stores an autoguide's parameters by name, so two alike would both read the later's."""
    owners: dict[tuple[str, str], Any] = {}
    for model in models.values():
        guide = model[-1] if isinstance(model, tuple | list) and model else None
        for path, _ in (
            guide.named_parameters() if isinstance(guide, AutoGuide | AutoMessenger) else ()
        ):
            if owners.setdefault((private.name_in_store(guide), path), guide) is not guide:
                raise ValueError(
                    f"Two guides share the parameter {path!r} in Pyro's store. Score each with "
                    "pf.log_likelihood right after its fit, and compare those arrays."
                )
