"""Scores and distribution functions of values, under a flow over their support's latents."""

import math
from typing import cast

import torch
from torch import Tensor

from pyroflow.core.rows import blocks, row_keys, take_rows
from pyroflow.nn.support import Support
from pyroflow.recipes.density import FURTHEST, FittedDensity
from pyroflow.recipes.gaussian import LinearGaussian

CELL_POINTS, GAUSSIAN_POINTS = 16, 128
_NARROW = 0.1  # in the source; across a narrower cell, the solver's error outweighs the density's
_WIDE = 0.3  # of a column's spread given the others


def log_score(
    density: FittedDensity, support: Support, y: Tensor, context: Tensor | None, has_flow: bool
) -> Tensor:
    """Each row's log density, with a cell's probability over its width where that differs.

    Unless the density ``has_flow``, it is just its Gaussian.
    """
    cells, scores = support.cells(y), y.new_empty(len(y))
    wide = support.is_mass(y).any(-1)
    if y.shape[1] == 1 and (wide.any() or support.step > 0):
        lower, upper = (to_source(density, end, context)[:, 0] for end in cells[:2])
        wide = upper - lower > _NARROW
        scores[wide] = _log_normal_mass(lower[wide], upper[wide]) - cells.log_unit
    elif y.shape[1] > 1:
        base = cast(LinearGaussian, density.base)
        wide |= (support.step * base.whiten.norm(dim=1) > _WIDE * base.units.scale).any()
        if wide.any():
            integral = _by_dequantising if has_flow else _of_gaussian
            scores[wide] = integral(density, support, *take_rows((y, context), wide))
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


def _by_dequantising(
    density: FittedDensity, support: Support, y: Tensor, context: Tensor | None
) -> Tensor:
    """By importance sampling from the noise that the flow was trained with."""
    terms = []
    for uniform in _hypercube(y, CELL_POINTS):
        latent, log_weight = support.dequantise(y, uniform)
        terms.append(density.log_prob(latent, context) + log_weight.sum(-1))
    return torch.stack(terms).logsumexp(0) - math.log(CELL_POINTS)


def _of_gaussian(
    density: FittedDensity, support: Support, y: Tensor, context: Tensor | None
) -> Tensor:
    """By the GHK simulator: each column is drawn within its cell, given those before it."""
    base, cells = cast(LinearGaussian, density.base), support.cells(y)
    order = (support.low.isfinite() | (support.step > 0)).int().argsort(stable=True)
    root = torch.linalg.qr(base.colour[:, order]).R
    root = root * root.diagonal().sign()[:, None]
    mean = base.mean(context, y)
    lower, upper, point = ((base.units(end) - mean)[:, order] for end in cells[:3])
    log_slope = (cells.log_slope - base.units.log_slope(base.units(cells.point)))[:, order]
    scores = []
    for rows in blocks(len(y), 1 + 2**20 // (GAUSSIAN_POINTS * y.shape[1])):
        uniform = _hypercube(y[rows], GAUSSIAN_POINTS)
        shift, total = torch.zeros_like(uniform), uniform.new_zeros(uniform.shape[:2])
        for j, scale in enumerate(root.diagonal()):
            low, high, middle = (
                (end[rows, j] - shift[..., j]) / scale for end in (lower, upper, point)
            )
            log_mass = _log_normal_mass(low, high)
            log_density = (
                log_slope[rows, j] - scale.log() - (middle.square() + math.log(2 * math.pi)) / 2
            )
            is_wide = high - low > 1e-3
            total += (log_mass - cells.log_unit[order[j]]).where(is_wide, log_density)
            drawn = _truncated_normal(low, high, uniform[..., j]).where(is_wide, middle)
            shift += drawn.clamp(-FURTHEST, FURTHEST)[..., None] * root[j]
        scores.append(total.logsumexp(0) - math.log(GAUSSIAN_POINTS))
    return torch.cat(scores).clamp(min=-(FURTHEST**2))


def _truncated_normal(lower: Tensor, upper: Tensor, uniform: Tensor) -> Tensor:
    sign = torch.where(lower > -upper, -1.0, 1.0)
    first, second = (torch.special.ndtr(sign * end) for end in (lower, upper))
    drawn = torch.special.ndtri(first.lerp(second, uniform)).clamp(-40, 40)
    return (sign * drawn).clamp(lower, upper)


def _hypercube(y: Tensor, count: int) -> Tensor:
    """``(count, *y.shape)`` uniform points, one in each slice of every column.

    Each row's are shifted by a hash of it, so that their errors average out over the rows.
    """
    generator = torch.Generator().manual_seed(0)
    slices = torch.rand(count, 1, y.shape[1], generator=generator).argsort(0)
    multipliers = torch.rand(y.shape[1], generator=generator, dtype=y.dtype)
    shifts = (row_keys(y) % 2**30)[:, None] * multipliers % 1
    return ((slices / count + shifts) % 1).clamp(1e-12, 1 - 1e-12)
