"""What a flow needs to know of a space, and the flat one."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from pyroflow.core.checks import check_count

TOLERANCE = 1e-3  # admits points that were stored with four decimals


class Manifold(ABC):
    r"""A space whose points are stored as ``shape``. The methods take them flat, ``(..., size)``.

    A network sees ``inputs(x)`` and returns the weights :math:`f_k` of some tangent fields
    :math:`X_k`. Then :math:`v = \sum_k f_k X_k`, and
    :math:`\operatorname{div} v = \sum_k \partial_{X_k} f_k + f_k \operatorname{div} X_k`.

    Attributes:
        shape: The shape of one point.
        dimension: Its degrees of freedom.
        num_inputs: The size of ``inputs(x)``.
        num_fields: The number of tangent fields.
        rule: What a point must be, for error messages.
    """

    shape: tuple[int, ...]
    dimension: int
    num_inputs: int
    num_fields: int
    rule: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @abstractmethod
    def noise(self, batch_shape: tuple[int, ...], **options: Any) -> Tensor:
        """Draws of the default source; ``options`` are ``dtype``, ``device`` and ``generator``."""

    @abstractmethod
    def noise_log_prob(self, x: Tensor) -> Tensor:
        """The default source's log density against the volume measure."""

    @abstractmethod
    def contains(self, x: Tensor) -> Tensor:
        """Whether each point is on the manifold, to within rounding."""

    @abstractmethod
    def project(self, x: Tensor) -> Tensor:
        """Put nearby points back on the manifold."""

    @abstractmethod
    def geodesic(self, start: Tensor, end: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        """The point that is ``share`` ``(..., 1)`` of the way, and its derivative in ``share``."""

    @abstractmethod
    def directions(self, x: Tensor) -> Tensor:
        """``(..., num_fields, num_inputs)``: the derivative of ``inputs`` along each field."""

    @abstractmethod
    def from_chart(self, free: Tensor) -> tuple[Tensor, Tensor]:
        """Map ``(..., dimension)`` one to one onto almost all points; also the log volume."""

    @abstractmethod
    def to_chart(self, x: Tensor) -> Tensor:
        """The inverse of :meth:`from_chart`."""

    def mirror(self, noise: Tensor, data: Tensor) -> Tensor:
        """A draw of the default source that is as likely as ``noise``, from the opposite side."""
        return self.geodesic(noise, data, data.new_full((*data.shape[:-1], 1), 2.0))[0]

    def inputs(self, x: Tensor) -> Tensor:
        """A smooth description of the point."""
        return x

    def velocity(self, x: Tensor, weights: Tensor) -> Tensor:
        """The rate of change of x under the weighted fields."""
        return weights

    def spreading(self, x: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of the fields' own divergences."""
        return x.new_zeros(x.shape[:-1])

    def flat_coordinates(self) -> Tensor:
        """``(size,)``: which coordinates may be shifted and scaled."""
        return torch.zeros(self.size, dtype=torch.bool)


class Euclidean(Manifold):
    """Real tensors of some shape, with Lebesgue measure and a standard Normal source."""

    rule = "finite numbers"

    def __init__(self, *shape: int) -> None:
        self.shape = tuple(check_count("features", size) for size in shape)
        self.dimension = self.num_inputs = self.num_fields = self.size

    def noise(self, batch_shape: tuple[int, ...], **options: Any) -> Tensor:
        return torch.randn((*batch_shape, self.size), **options)

    def noise_log_prob(self, x: Tensor) -> Tensor:
        return -0.5 * (x.square().sum(-1) + self.size * math.log(2 * math.pi))

    def contains(self, x: Tensor) -> Tensor:
        return x.isfinite().all(-1)

    def project(self, x: Tensor) -> Tensor:
        return x

    def geodesic(self, start: Tensor, end: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        return torch.lerp(start, end, share), end - start

    def directions(self, x: Tensor) -> Tensor:
        return torch.diag_embed(torch.ones_like(x))

    def from_chart(self, free: Tensor) -> tuple[Tensor, Tensor]:
        return free, free.new_zeros(free.shape[:-1])

    def to_chart(self, x: Tensor) -> Tensor:
        return x

    def mirror(self, noise: Tensor, data: Tensor) -> Tensor:
        return -noise

    def flat_coordinates(self) -> Tensor:
        return torch.ones(self.size, dtype=torch.bool)

    def __repr__(self) -> str:
        return f"Euclidean({', '.join(map(str, self.shape))})"
