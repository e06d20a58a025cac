"""A mixture of Student-t distributions, with the quantiles that torch lacks."""

import math
from typing import Any, Self

import numpy as np
import torch
from pyro.distributions import Categorical, StudentT, TorchDistribution, constraints
from torch import Tensor

_TOLERANCE = 1e-11
_MAX_ITERATIONS = 200


class StudentMixture(TorchDistribution):
    """K components, each of T independent Student-t values with more than 2 degrees of freedom.

    Args:
        log_weights: ``(..., K)``, normalised.
        df: ``(..., K, 1)``.
        loc: ``(..., K, T)``.
        scale: ``(..., K, T)``.
        shape: The shape of one value, which has T entries.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(
        self, log_weights: Tensor, df: Tensor, loc: Tensor, scale: Tensor, shape: tuple[int, ...]
    ) -> None:
        self.log_weights, self.df, self.loc, self.scale = log_weights, df, loc, scale
        super().__init__(log_weights.shape[:-1], torch.Size(shape), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, len(self.event_shape))

    def expand(self, batch_shape: Any, _instance: object = None) -> Self:
        df, loc, scale = (
            part.expand(*batch_shape, -1, -1) for part in (self.df, self.loc, self.scale)
        )
        return type(self)(
            self.log_weights.expand(*batch_shape, -1), df, loc, scale, self.event_shape
        )

    @property
    def mean(self) -> Tensor:
        return self._average(self.loc)

    @property
    def variance(self) -> Tensor:
        between = (self.loc - self._by_component(self.mean)).square()
        return self._average(between + self.scale.square() * self.df / (self.df - 2))

    def log_prob(self, value: Tensor) -> Tensor:
        each = student_log_prob(self._by_component(value), self.df, self.loc, self.scale)
        return (self.log_weights + each.sum(-1)).logsumexp(-1)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        choice = Categorical(logits=self.log_weights, validate_args=False).sample(sample_shape)
        df, loc, scale = self._pick(choice)
        return self._shaped(StudentT(df, loc, scale, validate_args=False).sample())

    def draw(self, count: int, generator: np.random.Generator) -> Tensor:
        """``sample((count,))`` from a private generator; torch's Student-t takes none."""
        uniform = torch.as_tensor(generator.random((*self.batch_shape, count))).to(self.loc)
        ends = self.log_weights.exp().cumsum(-1)[..., :-1].contiguous()
        df, loc, scale = self._pick(torch.searchsorted(ends, uniform).movedim(-1, 0))
        noise = generator.standard_t(df.numpy(force=True), loc.shape)
        return self._shaped(loc + scale * torch.as_tensor(noise).to(loc))

    @torch.no_grad()
    def cdf(self, value: Tensor) -> Tensor:
        """Entry by entry: each is the marginal's."""
        z = (self._by_component(value) - self.loc) / self.scale
        used = (self.log_weights > math.log(_TOLERANCE))[..., None].expand_as(z)
        found = student_cdf(self.df.expand_as(z)[used], z[used])
        return self._average(torch.zeros_like(z).masked_scatter(used, found))

    @torch.no_grad()
    def icdf(self, value: Any) -> Tensor:
        """Entry by entry, by Newton's method inside a shrinking bracket."""
        mean, spread = self.mean, self.stddev
        level = torch.as_tensor(value, dtype=mean.dtype, device=mean.device) + torch.zeros_like(
            mean
        )
        odds = (level / (1 - level)).sqrt()
        low, high = mean - spread / odds, mean + spread * odds  # Cantelli's inequality
        point = mean + spread * torch.special.ndtri(level)
        tolerance = max(_TOLERANCE, 8 * torch.finfo(mean.dtype).eps)
        for _ in range(_MAX_ITERATIONS):
            excess = self.cdf(point) - level
            low, high = point.where(excess < 0, low), point.where(excess > 0, high)
            each = student_log_prob(self._by_component(point), self.df, self.loc, self.scale)
            newton = point - excess / self._average(each.exp())
            new = newton.where((low < newton) & (newton < high), (low + high) / 2)
            if not (moving := (excess.abs() > tolerance) & (new != point)).any():
                break
            point = new.where(moving, point)
        return point

    def _pick(self, choice: Tensor) -> list[Tensor]:
        parts = (part.expand(*choice.shape, -1, -1) for part in (self.df, self.loc, self.scale))
        return [part.take_along_dim(choice[..., None, None], -2).squeeze(-2) for part in parts]

    def _by_component(self, value: Tensor) -> Tensor:
        batch_shape = value.shape[: value.dim() - len(self.event_shape)]
        return value.reshape(*batch_shape, 1, self.loc.shape[-1])

    def _average(self, values: Tensor) -> Tensor:
        return self._shaped((self.log_weights.exp()[..., None] * values).sum(-2))

    def _shaped(self, values: Tensor) -> Tensor:
        return values.reshape(values.shape[:-1] + self.event_shape)


def student_log_prob(value: Tensor, df: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    return StudentT(df, loc, scale, validate_args=False).log_prob(value)


def student_cdf(df: Tensor, z: Tensor) -> Tensor:
    from scipy.special import stdtr

    return z.new_tensor(stdtr(df.numpy(force=True), z.numpy(force=True)))
