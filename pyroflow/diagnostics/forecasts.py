"""The checks and panels that compare an export's predictions with what was observed."""

import re
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from pyroflow.diagnostics import checks, panels
from pyroflow.diagnostics.checks import Check
from pyroflow.programs.predictive import Sites
from pyroflow.programs.readings import ROW, Site

MIN_ROWS = 20
MAX_STEPS_APART = 8  # more sites than this, named alike, are checked as the columns of one


def check_forecasts(
    predictions: Sites, density: np.ndarray, scored: Sites, supervised: bool
) -> tuple[list[Check], list[Any]]:
    """``density`` is that of the rows in ``scored``, and ``predictions`` has some of those."""
    count = len(density)
    density, excess = _against_the_marginal(density, [*_by_row(scored).values()])
    found, drawn = [checks.score("log density", density, excess)], []
    rng, sites = np.random.default_rng(0), _by_row(predictions)
    for name, site in sites.items():
        suffix, site = f" of {name}" if len(sites) > 1 else "", site.take(_has_values(site))
        if (rows := len(site.observed)) < 2:
            continue
        if site.probabilities is not None:
            pair = site.observed.astype(int), site.probabilities
            own = [*checks.reliability(suffix, *pair, supervised and rows >= MIN_ROWS)]
            drawn.append(partial(panels.reliability, name, *pair))
        else:
            observed = site.observed.reshape(rows, -1).astype(np.float64)
            draws = site.draws.reshape(-1, *observed.shape).astype(np.float64)
            if site.angles:
                observed, draws = (np.angle(np.exp(1j * part)) for part in (observed, draws))
            ranks = checks.pit(observed, draws, rng)
            own = [*checks.crps(f"CRPS{suffix}", observed, draws, supervised and rows >= MIN_ROWS)]
            own += checks.calibration(suffix, ranks)
            drawn += [partial(panel, name, ranks) for panel in (panels.coverage, panels.ranks)]
        # Rows that share one density depend on each other, and the tests assume that they do not.
        found += own if rows <= count else [check._replace(ok=None) for check in own]
    if len(density) < MIN_ROWS:
        found = [check._replace(ok=None) if check.ok else check for check in found]
        found.insert(0, Check("independent rows, too few to pass", len(density)))
    return found, [*drawn, partial(panels.log_density, density)]


def _against_the_marginal(density: np.ndarray, sites: list[Site]) -> tuple[np.ndarray, Any]:
    """The densities of the rows that are not masked, and their shortfall from the marginal's."""
    if not sites or any(len(site.observed) != len(density) for site in sites):
        return density, None
    known = np.any([_has_values(site) for site in sites], 0)
    if len(sites) > 1 or known.sum() < 2:
        return density[known], None
    marginal = checks.marginal_log_density(
        sites[0].observed[known], sites[0].probabilities is not None
    )
    return density[known], None if marginal is None else marginal - density[known]


def _by_row(sites: Sites) -> Sites:
    """A loop makes a site for each row, or for each step of the rows. Join those of one name."""
    alike: dict[Any, Sites] = defaultdict(dict)
    for name, site in sites.items():
        alike[re.sub(r"\d+", "#", name), site.has_rows, site.draws.shape][name] = site
    joined: Sites = {}
    for (stem, has_rows, _), members in alike.items():
        if has_rows and len(members) <= MAX_STEPS_APART:
            joined |= members
            continue
        draws, _, observed, probabilities, angles = zip(*members.values(), strict=True)
        axis, has_classes = int(has_rows), not has_rows and probabilities[0] is not None
        joined[stem if len(members) > 1 and stem not in joined else next(iter(members))] = Site(
            np.stack(draws, 1 + axis),
            [ROW],
            np.stack(observed, axis),
            np.stack(probabilities) if has_classes else None,
            angles[0],
        )
    return joined


def _has_values(site: Site) -> np.ndarray:
    return ~np.isnan(site.observed).reshape(len(site.observed), -1).all(1)
