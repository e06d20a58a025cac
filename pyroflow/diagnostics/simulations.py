"""Simulation-based calibration of an amortised posterior."""

import math
from functools import partial

import numpy as np
import torch

from pyroflow.core.checks import check_count
from pyroflow.core.modes import fitting
from pyroflow.diagnostics import checks, panels
from pyroflow.diagnostics.report import Report
from pyroflow.inference.amortized import AmortizedGuide

MAX_PANELS = 4
_ADVICE = (
    "The guide is not the posterior. Train on more simulations, or correct its draws with "
    "importance_sample."
)


@fitting()
@torch.no_grad()
def simulation_calibration(
    guide: AmortizedGuide, num_simulations: int = 300, num_samples: int = 50
) -> Report:
    """Check that true latents rank uniformly among a guide's draws, over fresh simulations.

    A guide that returned the prior would pass that. So if the model has a likelihood, the rank of
    the truth's joint density is checked too, which such a guide fails. The report also gives each
    site's posterior spread over its prior spread.

    Args:
        guide: What :func:`~pyroflow.amortize` returned.
        num_simulations: The number of data sets to simulate.
        num_samples: Posterior draws for each.
    """
    if not isinstance(guide, AmortizedGuide):
        raise TypeError(f"guide is a {type(guide).__name__}. Pass the result of pf.amortize.")
    simulator, rng = guide.simulator, np.random.default_rng(0)
    truth, context = simulator.simulate(check_count("num_simulations", num_simulations, 20))
    residuals = guide.density.given(context).sample((check_count("num_samples", num_samples, 10),))
    draws = guide.density.to_values(residuals.cpu(), context)[0]
    each = checks.pit(truth.numpy(force=True), draws.numpy(force=True), rng)
    ends = np.cumsum(simulator.sizes)[:-1]
    ranks = dict(zip(simulator.latents, np.split(each, ends, 1), strict=True))
    if not simulator.prototype.deterministic:
        every = torch.cat([truth[None], draws]).unbind(1)
        joint = torch.stack([*map(guide.log_joint, every, context)], 1).numpy(force=True)
        ranks["the joint density"] = checks.pit(joint[0], joint[1:].clip(-1e30), rng)[:, None]
    found = [
        checks.uniformity(f"ranks of {name}, distance from uniform", part, _ADVICE, len(ranks))
        for name, part in ranks.items()
    ]
    spreads = np.split((draws.std(0).median(0).values / truth.std(0)).numpy(force=True), ends)
    for name, part in zip(simulator.latents, spreads, strict=True):
        found.append(checks.Check(f"spread of {name}, over its prior's", part.mean(), math.nan))
    worst = sorted(zip(found, ranks, strict=False), key=lambda pair: -pair[0].value)[:MAX_PANELS]
    return Report(found, [partial(panels.ranks, name, ranks[name]) for _, name in worst])
