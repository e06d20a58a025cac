"""Paths from noise at t = 0 to data at t = 1."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyroflow.core.checks import check_positive
from pyroflow.geometry.manifold import Euclidean, Manifold


class Path:
    r"""Base of the paths :math:`x_t = a(t) x_1 + b(t) x_0`. Write :meth:`weights`.

    On a curved space the point is :math:`a(t)` of the way along a geodesic, which needs
    :math:`a + b = 1`.

    >>> class Quadratic(Path):
    ...     def weights(self, t):
    ...         return t**2, 1 - t**2
    >>> flow = pf.Flow(2, path=Quadratic())
    """

    def weights(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """:math:`a(t)` and :math:`b(t)`, entry by entry; their derivatives come from autograd."""
        raise NotImplementedError

    def point(
        self, space: Manifold, noise: Tensor, data: Tensor, t: Tensor
    ) -> tuple[Tensor, Tensor]:
        """:math:`x_t`, and the velocity that a flow is trained to match there."""
        (a, b), (a_rate, b_rate) = torch.autograd.functional.jvp(
            self.weights, t, torch.ones_like(t)
        )
        if isinstance(space, Euclidean):
            return a * data + b * noise, a_rate * data + b_rate * noise
        x, velocity = space.geodesic(noise, data, a)
        return x, a_rate * velocity

    def check(self, space: Manifold) -> None:
        """Raise unless this path leads from noise to data in ``space``."""
        a, b = self.weights(torch.linspace(0, 1, 33))
        ends = [round(value.item(), 4) for value in (a[0], b[0], a[-1], b[-1])]
        if ends[:3] != [0, 1, 1] or not 0 <= ends[3] < 1:
            raise ValueError(
                f"path has weights {tuple(ends[:2])} at t = 0 and {tuple(ends[2:])} at t = 1. "
                "Return those of (data, noise), going from (0, 1) to (1, 0) or a small floor."
            )
        if not isinstance(space, Euclidean) and (a + b - 1).abs().max() > 1e-5:
            raise ValueError(
                f"path is {self!r}, which adds points, but those of {space!r} cannot be added. "
                "Use a path whose two weights sum to 1, such as the default."
            )


@dataclass(frozen=True)
class LinearPath(Path):
    """The straight line. With a ``noise_floor``, it ends at the data plus that much noise."""

    noise_floor: float = 0.0

    def __post_init__(self) -> None:
        if check_positive("noise_floor", self.noise_floor, or_zero=True) >= 1:
            raise ValueError(f"noise_floor is {self.noise_floor}. Pass a number below 1.")

    def weights(self, t: Tensor) -> tuple[Tensor, Tensor]:
        return t, 1 - (1 - self.noise_floor) * t


@dataclass(frozen=True)
class TrigonometricPath(Path):
    """A quarter circle, which keeps the variance of standardised data at 1."""

    def weights(self, t: Tensor) -> tuple[Tensor, Tensor]:
        return torch.sin(math.pi / 2 * t), torch.cos(math.pi / 2 * t)
