"""A manifold as the support of a site, so that NUTS and autoguides can reach it."""

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints, transform_to

from pyroflow.geometry.manifold import Manifold


class OnManifold(constraints.Constraint):
    def __init__(self, space: Manifold) -> None:
        self.space, self.event_dim = space, len(space.shape)

    def check(self, value: Tensor) -> Tensor:
        return self.space.contains(value.flatten(-self.event_dim))

    def __repr__(self) -> str:
        return repr(self.space)


class _Chart(Transform):
    bijective = True
    domain = constraints.real_vector

    def __init__(self, support: OnManifold) -> None:
        super().__init__()
        self.codomain, self.space = support, support.space

    def _call(self, x: Tensor) -> Tensor:
        return self.space.from_chart(x)[0].unflatten(-1, self.space.shape)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.space.to_chart(y.flatten(-len(self.space.shape)))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.space.from_chart(x)[1]

    def forward_shape(self, shape: torch.Size) -> torch.Size:
        return shape[:-1] + self.space.shape

    def inverse_shape(self, shape: torch.Size) -> torch.Size:
        return shape[: -len(self.space.shape)] + torch.Size([self.space.dimension])


biject_to.register(OnManifold, _Chart)
transform_to.register(OnManifold, _Chart)
