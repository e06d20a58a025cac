"""Spheres, tori and rotations. Each one's source is uniform."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot, pad

from pyroflow.core.checks import check_count
from pyroflow.geometry.manifold import TOLERANCE, Manifold


class _Compact(Manifold):
    log_volume: float

    def noise_log_prob(self, x: Tensor) -> Tensor:
        return x.new_full(x.shape[:-1], -self.log_volume)


class Sphere(_Compact):
    """Unit vectors of ``dimension + 1`` entries. Densities are per unit of area: 4 pi in all.

    >>> density = pf.Flow(Sphere())().log_prob(torch.tensor([0.0, 0.0, 1.0])).exp()
    >>> round(density.item() * 4 * math.pi, 4)
    1.0
    """

    def __init__(self, dimension: int = 2) -> None:
        self.dimension = check_count("dimension", dimension)
        self.num_inputs = self.num_fields = size = dimension + 1
        self.shape = (size,)
        self.log_volume = math.log(2) + size / 2 * math.log(math.pi) - math.lgamma(size / 2)
        self.rule = "unit vectors: divide each by its norm"

    def noise(self, batch_shape: tuple[int, ...], **options: Any) -> Tensor:
        return self.project(torch.randn((*batch_shape, self.size), **options))

    def contains(self, x: Tensor) -> Tensor:
        return (x.norm(dim=-1) - 1).abs() < TOLERANCE

    def project(self, x: Tensor) -> Tensor:
        return normalize(x, dim=-1)

    def geodesic(self, start: Tensor, end: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        away = self.velocity(end, start)
        # Between equal or opposite points every direction is as good, but 0 is none.
        any_way = self.velocity(end, one_hot(end.abs().argmin(-1), self.size).to(end))
        defined = away.detach().norm(dim=-1, keepdim=True) > 10 * torch.finfo(end.dtype).eps
        away = normalize(self.velocity(end, torch.where(defined, away, any_way)), dim=-1)
        angle = torch.atan2(_dot(start, away), _dot(start, end))
        left = (1 - share) * angle
        return left.cos() * end + left.sin() * away, angle * (left.sin() * end - left.cos() * away)

    def inputs(self, x: Tensor) -> Tensor:
        return self.project(x)

    def velocity(self, x: Tensor, weights: Tensor) -> Tensor:
        x = self.project(x)
        return weights - _dot(x, weights) * x

    def directions(self, x: Tensor) -> Tensor:
        return self.velocity(x.unsqueeze(-2), torch.eye(self.size, dtype=x.dtype, device=x.device))

    def spreading(self, x: Tensor, weights: Tensor) -> Tensor:
        return -self.dimension * _dot(self.project(x), weights)[..., 0]

    def from_chart(self, free: Tensor) -> tuple[Tensor, Tensor]:
        stretch = 2 / (1 + _dot(free, free))  # stereographic
        return torch.cat([stretch * free, stretch - 1], -1), self.dimension * stretch[..., 0].log()

    def to_chart(self, x: Tensor) -> Tensor:
        return x[..., :-1] / (1 + x[..., -1:])

    def __repr__(self) -> str:
        return f"Sphere({self.dimension})"


class Torus(_Compact):
    """``dimension`` angles in radians, drawn in [-pi, pi). Densities are per radian of each."""

    rule = "angles in radians, between -2 pi and 2 pi: convert degrees"

    def __init__(self, dimension: int = 2) -> None:
        self.dimension = self.num_fields = check_count("dimension", dimension)
        self.num_inputs, self.shape = 2 * dimension, (dimension,)
        self.log_volume = dimension * math.log(math.tau)

    def noise(self, batch_shape: tuple[int, ...], **options: Any) -> Tensor:
        return math.tau * torch.rand((*batch_shape, self.size), **options) - math.pi

    def contains(self, x: Tensor) -> Tensor:
        return (x.abs() < math.tau + TOLERANCE).all(-1)

    def project(self, x: Tensor) -> Tensor:
        return (x + math.pi) % math.tau - math.pi

    def geodesic(self, start: Tensor, end: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        turn = self.project(end - start)
        return self.project(start + share * turn), turn

    def inputs(self, x: Tensor) -> Tensor:
        return torch.cat([x.cos(), x.sin()], -1)

    def directions(self, x: Tensor) -> Tensor:
        return torch.cat([torch.diag_embed(-x.sin()), torch.diag_embed(x.cos())], -1)

    def from_chart(self, free: Tensor) -> tuple[Tensor, Tensor]:
        return 2 * free.atan(), (2 / (1 + free.square())).log().sum(-1)

    def to_chart(self, x: Tensor) -> Tensor:
        return (x / 2).tan()

    def __repr__(self) -> str:
        return f"Torus({self.dimension})"


class Rotations(_Compact):
    """3 x 3 rotation matrices. Densities are against Haar measure of total volume 8 pi^2.

    That is the volume when the distance between two rotations is the angle between them.
    """

    shape = (3, 3)
    dimension = num_fields = 3
    num_inputs = 9
    log_volume = math.log(8 * math.pi**2)
    rule = "orthogonal matrices of determinant 1: roma.special_procrustes finds the nearest"

    def noise(self, batch_shape: tuple[int, ...], **options: Any) -> Tensor:
        return _roma().unitquat_to_rotmat(Sphere(3).noise(batch_shape, **options)).flatten(-2)

    def contains(self, x: Tensor) -> Tensor:
        near = (self.project(x) - x).abs().amax(-1) < TOLERANCE
        return near & (_matrix(x).det() > 0.5)

    def project(self, x: Tensor) -> Tensor:
        return _roma().special_gramschmidt(_matrix(x), 1e-12).flatten(-2) if x.numel() else x

    def geodesic(self, start: Tensor, end: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        turn = _roma().rotmat_to_rotvec(_matrix(start).mT @ _matrix(end))
        x = (_matrix(start) @ _roma().rotvec_to_rotmat(share * turn)).flatten(-2)
        return x, self.velocity(x, turn)

    def velocity(self, x: Tensor, weights: Tensor) -> Tensor:
        # The weights are an angular velocity in the body's frame; such fields have no divergence.
        rows, turn = torch.broadcast_tensors(_matrix(x), weights.unsqueeze(-2))
        return torch.linalg.cross(rows, turn).flatten(-2)

    def directions(self, x: Tensor) -> Tensor:
        return self.velocity(x.unsqueeze(-2), torch.eye(3, dtype=x.dtype, device=x.device))

    def from_chart(self, free: Tensor) -> tuple[Tensor, Tensor]:
        quaternion = normalize(pad(free, (0, 1), value=1.0), dim=-1)  # Rodrigues' parameters
        log_volume = math.log(8) + 4 * quaternion[..., -1].log()
        return _roma().unitquat_to_rotmat(quaternion).flatten(-2), log_volume

    def to_chart(self, x: Tensor) -> Tensor:
        quaternion = _roma().rotmat_to_unitquat(_matrix(x))
        return quaternion[..., :3] / quaternion[..., 3:]

    def __repr__(self) -> str:
        return "Rotations()"


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _matrix(x: Tensor) -> Tensor:
    return x.unflatten(-1, (3, 3))


def _roma() -> Any:
    import roma  # it takes over a second

    return roma
