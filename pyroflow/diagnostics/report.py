"""Whether a fit can be trusted, and which of several is best."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyro.infer import MCMC
from pyro.infer.autoguide import AutoGuide, AutoMessenger
from torch.utils.data import RandomSampler

from pyroflow.checks import check_count
from pyroflow.diagnostics import checks, panels
from pyroflow.diagnostics.checks import Check
from pyroflow.diagnostics.subjects import Subject
from pyroflow.inference.likelihood import warn_if_rising
from pyroflow.inference.predictive import Site
from pyroflow.modes import forked

MIN_ROWS, CHECKED_ROWS = 20, 1000
CHECKED_ENTRIES = 2**24


@dataclass(frozen=True, repr=False)
class Report:
    """A list of checks. Print it for the table, with what to try for each bad value."""

    checks: Sequence[Check]
    panels: Sequence[Callable[[Any], object]]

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
    row, and the others up to 1,000. The same call gives the same report.

    Args:
        fitted: An estimator, a program, a pair of functions, or a finished ``MCMC``.
        X: At least 20 held-out rows, as for :func:`~pyroflow.to_arviz`.
        y: Their targets.
        num_samples: Draws for each row.
        **options: As for :func:`~pyroflow.to_arviz`.
    """
    check_count("num_samples", num_samples, 30)
    with forked(0), torch.no_grad():
        whole = Subject.of(fitted, X, y, **options)
        example = whole.some(2).replicates(1).values()
        size = num_samples * sum(site.draws[0, 0].size for site in example)
        subject = whole.some(min(CHECKED_ROWS, max(MIN_ROWS, CHECKED_ENTRIES // max(size, 1))))
        if subject.rows < MIN_ROWS:
            raise ValueError(
                f"X has {subject.rows} rows, too few to show a fault. Pass {MIN_ROWS}."
            )
        last = [checks.solver(flows)] if (flows := subject.flows()) else []
        if last and math.isinf(last[0].value):  # no density can be computed
            return Report(last, [])
        found, drawn = _predictive(whole, subject, num_samples, y is not None)
        if (seen := subject.among_references()) is not None:
            found.append(checks.seen_rows(seen))
        if (moments := subject.moments()) is not None:
            found.append(checks.collapse(moments))
        if (log_weights := subject.log_weights(num_samples)) is not None:
            found.append(checks.importance(log_weights))
        if (connectivity := subject.connectivity()) is not None:
            found += checks.graph(connectivity)
        if missing := subject.unguided():
            found.append(checks.guided(missing))
        if isinstance(fitted, MCMC):
            found += checks.chain(fitted)
    return Report(found + last, drawn)


def compare(
    models: Mapping[str, Any], X: Any, y: Any = None, *, num_samples: int = 200, **options: Any
) -> pd.DataFrame:
    """Rank models by their mean log density on held-out rows.

    Args:
        models: By name, anything that :func:`diagnose` takes, or an array of each row's log density
            under some other model.
        X: Rows that none of them has seen.
        y: Their targets.
        num_samples: Draws for each row, where a model has latents.
        **options: As for :func:`~pyroflow.to_arviz`.

    Returns:
        By model, best first: ``log_density`` and its ``error``, and its ``difference`` from the
        best with the ``difference_error`` of that paired comparison. A difference within two such
        errors is a tie.
    """
    check_count("num_samples", num_samples)
    _check_guides_apart(models)
    scores = {}
    for name, model in models.items():
        if hasattr(model, "__array__"):
            scores[name] = _given_scores(name, model, X)
            continue
        with forked(0):
            subject = Subject.of(model, X, y, **options)
            scores[name] = subject.log_density(num_samples)
        warn_if_rising(f"The scores of {name!r}", subject.rise, num_samples)
    shapes = {name: values.shape for name, values in scores.items()}
    if len(set(shapes.values())) != 1 or any(v.ndim != 1 or len(v) < 2 for v in scores.values()):
        raise ValueError(f"The log densities have shapes {shapes}. Pass the same 2 or more rows.")
    if broken := [name for name, values in scores.items() if np.isnan(values).any()]:
        raise ValueError(f"The log densities of {broken} hold NaN. Drop those rows for all models.")
    order = sorted(scores, key=lambda name: -scores[name].mean())
    rows = [
        (*checks.mean_and_error(scores[n]), *checks.mean_and_error(scores[n] - scores[order[0]]))
        for n in order
    ]
    return pd.DataFrame(rows, order, ["log_density", "error", "difference", "difference_error"])


def _predictive(
    whole: Subject, subject: Subject, num_samples: int, supervised: bool
) -> tuple[list[Check], list[Any]]:
    """The checks and panels that compare predictions with what was observed."""
    rng, sites = np.random.default_rng(0), subject.replicates(num_samples)
    density, excess = whole.log_density(num_samples), None
    if every := [*(sites if whole.rows == subject.rows else whole.replicates(1)).values()]:
        known = np.any([_has_values(site) for site in every], 0)
        density, labels = density[known], every[0].probabilities is not None
        marginal = checks.marginal_log_density(every[0].observed[known], labels)
        excess = marginal - density if marginal is not None and len(every) == 1 else None
    found, drawn = [checks.score("log density", density, excess)], []
    for name, site in sites.items():
        suffix, known = f" of {name}" if len(sites) > 1 else "", _has_values(site)
        if site.probabilities is not None:
            pair = site.observed[known].astype(int), site.probabilities[known]
            found += checks.reliability(suffix, *pair, supervised)
            drawn.append(partial(panels.reliability, name, *pair))
            continue
        observed = site.observed[known].reshape(known.sum(), -1).astype(np.float64)
        draws = site.draws[:, known].reshape(num_samples, *observed.shape).astype(np.float64)
        if site.angles:
            observed, draws = (np.angle(np.exp(1j * part)) for part in (observed, draws))
        ranks = checks.pit(observed, draws, rng)
        found += checks.crps(f"CRPS{suffix}", observed, draws, supervised)
        found += checks.calibration(suffix, ranks)
        drawn += [partial(panel, name, ranks) for panel in (panels.coverage, panels.histogram)]
    return found, [*drawn, partial(panels.log_density, density)]


def _has_values(site: Site) -> np.ndarray:
    return ~np.isnan(site.observed).reshape(len(site.observed), -1).all(1)


def _given_scores(name: str, scores: Any, X: Any) -> np.ndarray:
    """Another model's log densities, in the order of the rows of ``X``."""
    if isinstance(getattr(X, "sampler", None), RandomSampler):
        raise ValueError(
            f"X shuffles its rows, so they cannot be paired with {name!r}'s. Turn it off."
        )
    indexed = isinstance(scores, pd.Series) and isinstance(X, pd.DataFrame)
    if indexed and scores.index.is_unique and set(scores.index) == set(X.index):
        scores = scores.loc[X.index]
    return np.asarray(scores.detach() if isinstance(scores, torch.Tensor) else scores, np.float64)


def _check_guides_apart(models: Mapping[str, Any]) -> None:
    """Pyro stores an autoguide's parameters by name, so two alike would both read the later's."""
    owners: dict[tuple[str, str], Any] = {}
    for model in models.values():
        guide = model[-1] if isinstance(model, tuple | list) and model else None
        for path, _ in (
            guide.named_parameters() if isinstance(guide, AutoGuide | AutoMessenger) else ()
        ):
            if owners.setdefault((guide._pyro_name, path), guide) is not guide:  # type: ignore[union-attr]
                raise ValueError(
                    f"Two guides share the parameter {path!r} in Pyro's store. Score each with "
                    "pf.log_likelihood right after its fit, and compare those arrays."
                )
