"""Momentum with orthogonalised steps (Muon), for stacks of hidden layers' weights."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

# An odd quintic that, applied five times, takes singular values from 0.003..1 to about 1.
_QUINTIC = 3.4445, -4.775, 2.0315
_MOMENTUM = 0.95
_ADAM_STEP = 0.2  # the typical size of Adam's steps, which lets both use one learning rate


def orthogonalise(matrices: Tensor) -> Tensor:
    """Keep the singular vectors of ``(count, rows, columns)``; bring the values near 1.

    >>> values = torch.linalg.svdvals(orthogonalise(torch.randn(2, 9, 4)))
    >>> bool(((values - 1).abs() < 0.35).all())
    True
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    linear, cubic, quintic = _QUINTIC
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-20)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear
        )
    return x


class Muon:
    """torch's own Muon takes single matrices only, and needs version 2.9."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self.momentum = {weight: torch.zeros_like(weight) for weight in weights}

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Update the weights and use up their gradients."""
        for weight, momentum in self.momentum.items():
            if (gradient := weight.grad) is not None:
                ahead = gradient.lerp(momentum.lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
                size = learning_rate * _ADAM_STEP * math.sqrt(max(weight.shape[1:]))
                weight.sub_(orthogonalise(ahead), alpha=size)
                weight.grad = None
