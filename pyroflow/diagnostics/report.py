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

from pyroflow.checks import check_count
from pyroflow.diagnostics import checks, panels
from pyroflow.diagnostics.checks import Check
from pyroflow.diagnostics.subjects import Subject
from pyroflow.modes import repeatable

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
    with repeatable(), torch.no_grad():
        whole = Subject.of(fitted, X, y, **options)
        example = whole.some(2).replicates(1).values()
        size = num_samples * sum(site.draws[0, 0].size for site in example)
        subject = whole.some(min(CHECKED_ROWS, max(MIN_ROWS, CHECKED_ENTRIES // size)))
        if subject.rows < MIN_ROWS:
            raise ValueError(
                f"X has {subject.rows} rows, too few to show a fault. Pass {MIN_ROWS}."
            )
        last = [checks.solver(flows)] if (flows := subject.flows()) else []
        if last and math.isinf(last[0].value):  # no density can be computed
            return Report(last, [])
        found, drawn = _predictive(whole, subject, num_samples)
        if (seen := subject.among_references()) is not None:
            found.append(checks.seen_rows(seen))
        if (moments := subject.moments()) is not None:
            found.append(checks.collapse(moments))
        if (log_weights := subject.log_weights(num_samples)) is not None:
            found.append(checks.importance(log_weights))
        if (connectivity := subject.connectivity()) is not None:
            found += checks.graph(connectivity)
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
    scores = {}
    for name, model in models.items():
        if hasattr(model, "__array__"):
            scores[name] = np.asarray(model, dtype=np.float64)
            continue
        with repeatable():
            scores[name] = Subject.of(model, X, y, **options).log_density(num_samples)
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
    whole: Subject, subject: Subject, num_samples: int
) -> tuple[list[Check], list[Any]]:
    """The checks and panels that compare predictions with what was observed."""
    rng, sites = np.random.default_rng(0), subject.replicates(num_samples)
    density, excess = whole.log_density(num_samples), None
    if len(sites) == 1:
        (site,) = (sites if whole.rows == subject.rows else whole.replicates(1)).values()
        if (marginal := checks.marginal_log_density(site.observed, site.classes)) is not None:
            excess = marginal - density
    found, drawn = [checks.score("log density", density, excess)], []
    for name, site in sites.items():
        suffix = f" of {name}" if len(sites) > 1 else ""
        if site.classes:
            known = ~np.isnan(site.observed)
            pair = site.observed[known].astype(int), subject.probabilities(site)[known]
            found += checks.reliability(suffix, *pair, rng)
            drawn.append(partial(panels.reliability, name, *pair))
            continue
        observed = site.observed.reshape(subject.rows, -1).astype(np.float64)
        draws = site.draws.reshape(num_samples, subject.rows, -1).astype(np.float64)
        ranks = checks.pit(observed, draws, rng)
        found += [checks.crps(f"CRPS{suffix}", observed, draws), *checks.calibration(suffix, ranks)]
        drawn += [partial(panel, name, ranks) for panel in (panels.coverage, panels.histogram)]
    return found, [*drawn, partial(panels.log_density, density)]
