"""Several spaces side by side."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyroflow.core.checks import check_count, check_trailing
from pyroflow.geometry.compact import Rotations
from pyroflow.geometry.manifold import Euclidean, Manifold


class Product(Manifold):
    """One point of each factor, flattened and joined; with ``copies``, that many rows of them.

    Densities are against the product of the factors' measures.

    >>> space = Product(pf.Torus(2), pf.Euclidean(1), copies=4)
    >>> angles, lengths = space.split(pf.Flow(space)().sample((5,)))
    >>> angles.shape, lengths.shape
    (torch.Size([5, 4, 2]), torch.Size([5, 4, 1]))
    """

    def __init__(self, *factors: Manifold, copies: int | None = None) -> None:
        if not factors or not all(isinstance(factor, Manifold) for factor in factors):
            raise TypeError(f"factors is {factors!r}. Pass manifolds, such as pf.Euclidean(3).")
        self.factors = factors
        self.copies = 1 if copies is None else check_count("copies", copies)
        width = sum(factor.size for factor in factors)
        self.shape = (width,) if copies is None else (copies, width)
        self.dimension = self.copies * sum(factor.dimension for factor in factors)
        self.num_inputs = self.copies * sum(factor.num_inputs for factor in factors)
        self.num_fields = self.copies * sum(factor.num_fields for factor in factors)
        self.rule = "joined from " + "; and ".join(factor.rule for factor in factors)

    def derived_arguments(self) -> dict[str, Any]:
        return {"copies": self.copies if len(self.shape) > 1 else None}

    def join(self, *parts: Tensor) -> Tensor:
        """Points from one tensor per factor, each in that factor's own shape."""
        if len(parts) != len(self.factors):
            raise ValueError(f"Got {len(parts)} parts. Pass one for each of {self.factors}.")
        flat = []
        for factor, part in zip(self.factors, parts, strict=True):
            check_trailing(f"The part for {factor}", part, self.shape[:-1] + factor.shape)
            flat.append(part.reshape(*part.shape[: part.dim() - len(factor.shape)], factor.size))
        return torch.cat(flat, -1)

    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        """The inverse of :meth:`join`."""
        parts = check_trailing("x", x, self.shape).split([f.size for f in self.factors], -1)
        pairs = zip(self.factors, parts, strict=True)
        return tuple(part.reshape((*part.shape[:-1], *factor.shape)) for factor, part in pairs)

    def noise(self, batch_shape: tuple[int, ...], **options: Any) -> Tensor:
        return _flat([f.noise((*batch_shape, self.copies), **options) for f in self.factors])

    def noise_log_prob(self, x: Tensor) -> Tensor:
        return torch.cat([f.noise_log_prob(part) for f, part in self._each(x)], -1).sum(-1)

    def contains(self, x: Tensor) -> Tensor:
        return torch.cat([f.contains(part) for f, part in self._each(x)], -1).all(-1)

    def project(self, x: Tensor) -> Tensor:
        return _flat([f.project(part) for f, part in self._each(x)])

    def geodesic(self, start: Tensor, end: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        ends = self._split(end, "size")
        paths = [f.geodesic(a, b, share.unsqueeze(-1)) for f, a, b in self._each(start, ends)]
        return _flat([x for x, _ in paths]), _flat([velocity for _, velocity in paths])

    def from_chart(self, free: Tensor) -> tuple[Tensor, Tensor]:
        parts = zip(self.factors, self._split(free, "dimension"), strict=True)
        points, log_volumes = zip(*(f.from_chart(part) for f, part in parts), strict=True)
        return _flat(list(points)), torch.cat(log_volumes, -1).sum(-1)

    def to_chart(self, x: Tensor) -> Tensor:
        return _flat([f.to_chart(part) for f, part in self._each(x)])

    def mirror(self, noise: Tensor, data: Tensor) -> Tensor:
        return _flat([f.mirror(*pair) for f, *pair in self._each(noise, self._split(data, "size"))])

    def inputs(self, x: Tensor) -> Tensor:
        return _flat([f.inputs(part) for f, part in self._each(x)])

    def velocity(self, x: Tensor, weights: Tensor) -> Tensor:
        parts = self._each(x, self._split(weights, "num_fields"))
        return _flat([f.velocity(*pair) for f, *pair in parts])

    def spreading(self, x: Tensor, weights: Tensor) -> Tensor:
        parts = self._each(x, self._split(weights, "num_fields"))
        return torch.cat([f.spreading(*pair) for f, *pair in parts], -1).sum(-1)

    def directions(self, x: Tensor) -> Tensor:
        edges = [0, *itertools.accumulate(factor.num_inputs for factor in self.factors)]
        rows = [
            pad(f.directions(part), (before, edges[-1] - upto))
            for f, part, (before, upto) in self._each(x, list(itertools.pairwise(edges)))
        ]
        same_copy = torch.eye(self.copies, dtype=x.dtype, device=x.device)[:, None, :, None]
        return (torch.cat(rows, -2).unsqueeze(-2) * same_copy).flatten(-2).flatten(-3, -2)

    def flat_coordinates(self) -> Tensor:
        return torch.cat([factor.flat_coordinates() for factor in self.factors]).repeat(self.copies)

    def _split(self, x: Tensor, size: str) -> tuple[Tensor, ...]:
        sizes = [getattr(factor, size) for factor in self.factors]
        return x.unflatten(-1, (self.copies, sum(sizes))).split(sizes, -1)

    def _each(self, x: Tensor, *others: Any) -> Iterator[Any]:
        return zip(self.factors, self._split(x, "size"), *others, strict=True)

    def __repr__(self) -> str:
        copies = f", copies={self.copies}" if len(self.shape) > 1 else ""
        return f"Product({', '.join(map(repr, self.factors))}{copies})"


class RigidFrames(Product):
    """``count`` pairs of a rotation and a translation, as in a protein backbone: ``(count, 12)``.

    >>> frames = RigidFrames(8)
    >>> frames.join(torch.eye(3).expand(8, 3, 3), torch.zeros(8, 3)).shape
    torch.Size([8, 12])
    """

    def __init__(self, count: int) -> None:
        super().__init__(Rotations(), Euclidean(3), copies=check_count("count", count))

    def derived_arguments(self) -> dict[str, Any]:
        return {"count": self.copies}


def _flat(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, -1).flatten(-2)
