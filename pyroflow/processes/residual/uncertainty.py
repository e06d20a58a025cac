"""A forecast's uncertainty, split into noise and lack of knowledge."""

from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from pyroflow.processes.residual.forecast import Forecast

T = TypeVar("T")

WAVES = 128


class Uncertainty(NamedTuple, Generic[T]):
    """What more rows could not remove, and what they could. With no parent, all is the second."""

    noise: T
    knowledge: T


def split_variance(forecast: Forecast) -> Uncertainty[Tensor]:
    """The members' mean variance, and the rest of the predictive variance."""
    noise = torch.einsum("ns,ns...->n...", forecast.log_weights.exp(), forecast.members.variance)
    return Uncertainty(noise, (forecast.distribution.variance - noise).clamp(min=0))


def split_entropy(forecast: Forecast) -> Uncertainty[Tensor]:
    """The members' mean entropy, and the rest of the predictive entropy."""
    noise = (forecast.log_weights.exp() * forecast.members.entropy()).sum(-1)
    return Uncertainty(noise, (forecast.distribution.entropy() - noise).clamp(min=0))


class Functions:
    """Random functions whose mean is the forecast's, and whose variance is its lack of knowledge.

    Each is a Gaussian blend of the members, plus a smooth random field in u as far as a row may
    have no parent. All noise is drawn once, so any rows can be asked for in any blocks.
    """

    def __init__(
        self, count: int, members: int, u_size: int, outputs: int, generator: torch.Generator
    ) -> None:
        self.frequencies = torch.randn(u_size, WAVES, generator=generator) * 2
        self.field = torch.randn(count, 2 * WAVES, outputs, generator=generator) / WAVES**0.5
        self.blend = torch.randn(count, members, generator=generator)

    def __call__(self, forecast: Forecast, u: Tensor) -> Tensor:
        """``(count, N, outputs)``."""
        mean = forecast.distribution.mean.reshape(len(u), -1)
        apart = forecast.members.mean.reshape(len(u), -1, mean.shape[1]) - mean[:, None]
        apart = apart * (forecast.log_weights[..., None] / 2).exp()
        unknown = split_variance(forecast).knowledge.view_as(mean) - apart.square().sum(1)
        angles = u @ self.frequencies.to(u)
        field = torch.cat([angles.cos(), angles.sin()], -1) @ self.field.to(u)
        blend = torch.einsum("cs,nst->cnt", self.blend[:, : apart.shape[1]].to(u), apart)
        return mean + blend + field * unknown.clamp(min=0).sqrt()
