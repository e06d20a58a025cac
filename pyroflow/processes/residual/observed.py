"""A forecast of latent numbers, as one of the values that a support makes of them."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyroflow.core.rows import blocks, collect
from pyroflow.nn.support import Support
from pyroflow.processes.residual.student import StudentMixture, student_cdf, student_log_prob

_BLOCK_COMPONENTS = 2**12
_NARROW = 1e-5  # of the scale; the probability of a narrower cell would be lost to rounding
# Double-exponential quadrature, which reaches the variance of a Student-t with 2.5 degrees.
_STEP = 0.1625
_GRID = _STEP * torch.arange(-16.0, 17, dtype=torch.float64).view(-1, 1, 1)
_NODES = (1.6 * _GRID.sinh()).sinh()
_SPACING = _STEP * 1.6 * _GRID.cosh() * (1.6 * _GRID.sinh()).cosh()


class Observed:
    """The distribution of ``support.observe(v)``, where ``latent`` is that of the vector v."""

    def __init__(self, latent: StudentMixture, support: Support) -> None:
        self.latent, self.support = latent, support

    @property
    def mean(self) -> Tensor:
        return self._moments[0]

    @property
    def variance(self) -> Tensor:
        return self._moments[1]

    def sample(self) -> Tensor:
        return self.support.observe(self.latent.sample())

    def draw(self, count: int, generator: np.random.Generator) -> Tensor:
        return self.support.observe(self.latent.draw(count, generator))

    def icdf(self, level: Any) -> Tensor:
        return self.support.observe(self.latent.icdf(level))

    def cdf(self, y: Tensor) -> Tensor:
        return self.latent.cdf(self.support.threshold(y)).clamp(max=1)

    def log_prob(self, y: Tensor) -> Tensor:
        """A component's targets are independent, so a row's cell is a product of intervals."""
        latent, cells = self.latent, self.support.cells(y.unsqueeze(-2))
        each = student_log_prob(cells.point, latent.df, latent.loc, latent.scale) + cells.log_slope
        lower, upper = ((end - latent.loc) / latent.scale for end in (cells.lower, cells.upper))
        if (wide := upper - lower > _NARROW).any():
            masses = _log_mass(latent.df.expand_as(each)[wide], lower[wide], upper[wide])
            each[wide] = masses - cells.log_unit.expand_as(each)[wide]
        return (latent.log_weights + each.sum(-1)).logsumexp(-1)

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        latent, weights = self.latent, self.latent.log_weights.exp()[..., None]
        if self.support.is_real:
            return latent.mean, latent.variance
        used = weights[..., 0] > 1e-12
        df, loc, scale = (part[used] for part in (latent.df, latent.loc, latent.scale))

        def moments(part: slice) -> tuple[Tensor, Tensor]:
            log_density = -(df[part] + 1) / 2 * (_NODES.square() / df[part]).log1p()
            points = torch.addcmul(loc[part], _NODES, scale[part])
            shares = (log_density + _SPACING.log()).softmax(0)
            return self.support.moments(points, shares, _SPACING * scale[part])

        means, variances = torch.zeros(2, *latent.loc.shape, dtype=loc.dtype)
        parts = map(moments, blocks(len(loc), _BLOCK_COMPONENTS))
        means[used], variances[used] = collect(parts, len(loc))
        weights = weights * used[..., None] / (weights * used[..., None]).sum(-2, keepdim=True)
        mean = (weights * means).sum(-2).clamp(self.support.low, self.support.high)
        return mean, (weights * (variances + (means - mean.unsqueeze(-2)).square())).sum(-2)


class ObservedOutcome(NamedTuple):
    """Stands in for a forecast's outcome, whose values are latents less ``loc``, over ``scale``."""

    outcome: Any
    loc: Tensor
    scale: Tensor
    support: Support

    def distribution(self, parameters: Tensor) -> Observed:
        return self._observed(self.outcome.distribution(parameters))

    def mixture(self, log_weights: Tensor, parameters: Tensor) -> Observed:
        return self._observed(self.outcome.mixture(log_weights, parameters))

    def _observed(self, each: StudentMixture) -> Observed:
        loc, scale = self.loc + self.scale * each.loc, self.scale * each.scale
        parts = each.log_weights.double(), each.df.double(), loc, scale
        return Observed(StudentMixture(*parts, each.event_shape), self.support)


def _log_mass(df: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """Of a standard Student-t. It is taken in the left tail, where small numbers keep digits."""
    flip = lower > -upper
    lower, upper = (-upper).where(flip, lower), (-lower).where(flip, upper)
    mass = student_cdf(df, upper) - student_cdf(df, lower)
    # Where that underflows, a short stretch at the near end is a bound from below.
    near, width = upper.clamp(-1e150, 0), (upper - lower).clamp(max=1)
    least = student_log_prob(near - width, df, 0 * df, 1 + 0 * df) + width.log()
    return mass.log().where(mass > math.exp(-600), least)
