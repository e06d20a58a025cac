"""Scores and distribution functions of values, under a flow over their support's latents."""

import math
from typing import cast

import torch
from torch import Tensor

from pyroflow.inference.density import FURTHEST, FittedDensity
from pyroflow.inference.gaussian import LinearGaussian
from pyroflow.nn.support import Support
from pyroflow.rows import take_rows

CELL_POINTS = 16
_NARROW = 0.1  # in the source; across a narrower cell, the solver's error outweighs the density's
_WIDE = 0.3  # of a column's spread given the others


def log_score(
    density: FittedDensity, support: Support, y: Tensor, context: Tensor | None
) -> Tensor:
    """Each row's log density, with a cell's probability over its width where that differs."""
    cells, scores = support.cells(y), y.new_empty(len(y))
    wide = support.is_mass(y).any(-1)
    if y.shape[1] == 1 and (wide.any() or support.step > 0):
        lower, upper = (to_source(density, end, context)[:, 0] for end in cells[:2])
        wide = upper - lower > _NARROW
        scores[wide] = _log_normal_mass(lower[wide], upper[wide]) - cells.log_unit
    elif y.shape[1] > 1:
        base = cast(LinearGaussian, density.base)
        wide |= (support.step * base.whiten.norm(dim=1) > _WIDE * base.tails.width).any()
        if wide.any():
            scores[wide] = _integrated(density, support, *take_rows((y, context), wide))
    if not wide.all():
        point, log_slope, given = take_rows((cells.point, cells.log_slope, context), ~wide)
        scores[~wide] = density.log_prob(point, given) + log_slope.sum(-1)
    return scores


def to_source(density: FittedDensity, latent: Tensor, context: Tensor | None) -> Tensor:
    """In one dimension the flow is increasing, so the source's distribution function is y's."""
    residuals = density.base.to_residuals(latent, context)[0]
    source = density.given(context).encode(
        residuals.clamp(-FURTHEST, FURTHEST).where(latent.isfinite(), 0)
    )
    return source.double().where(latent.isfinite(), latent)


def _log_normal_mass(lower: Tensor, upper: Tensor) -> Tensor:
    flip = lower > -upper  # small numbers keep their digits in the left tail
    far, near = (
        torch.special.log_ndtr((-other).where(flip, end))
        for end, other in ((lower, upper), (upper, lower))
    )
    return near + (-(far - near).expm1()).log()


def _integrated(
    density: FittedDensity, support: Support, y: Tensor, context: Tensor | None
) -> Tensor:
    """By importance sampling over a Latin hypercube, the same for every row."""
    order = torch.rand(CELL_POINTS, y.shape[1], generator=torch.Generator().manual_seed(0))
    terms = []
    for uniform in (order.argsort(0).double() + 0.5) / CELL_POINTS:
        latent, log_weight = support.propose(y, uniform)
        terms.append(density.log_prob(latent, context) + log_weight.sum(-1))
    return torch.stack(terms).logsumexp(0) - math.log(CELL_POINTS)
