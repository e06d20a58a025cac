"""The update rules of ``fit``: for networks, for posteriors, and for stacks of hidden layers."""

import math
from typing import Any

import torch
from torch import Tensor

from pyroflow.core import private

# An odd quintic that, applied five times, takes singular values from 0.003..1 to about 1.
_QUINTIC = 3.4445, -4.775, 2.0315
_MOMENTUM = 0.95
_ADAM_STEP = 0.2  # the typical size of Adam's steps, which lets both use one learning rate


def orthogonalise(matrices: Tensor) -> Tensor:
    """Newton-Schulz iteration: bring the singular values of ``(count, rows, columns)`` near 1.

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


class Adam:
    """torch's Adam, with a state that exists before the first step, for a checkpoint to fill."""

    square_decay = 0.99

    def __init__(self) -> None:
        self.state: dict[Tensor, list[Tensor]] = {}
        self.optimizer: Any = None

    def add(self, weight: Tensor) -> None:
        own = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        own["step"] = weight.new_zeros((), dtype=torch.float32)
        # The fused kernel takes real numbers, and walks through memory with no regard to strides.
        fused = weight.is_floating_point() and weight.stride() == own["exp_avg"].stride()
        if self.optimizer is None:
            groups: Any = [{"params": [], "fused": each} for each in (False, True)]
            self.optimizer = torch.optim.Adam(groups, betas=(0.9, self.square_decay), foreach=False)
        self.optimizer.param_groups[fused]["params"].append(weight)
        self.optimizer.state[weight], self.state[weight] = own, [*own.values()]

    def step(self, gradients: dict[Tensor, Tensor], rate: float, done: float) -> None:
        for weight, gradient in gradients.items():
            is_alike = gradient.layout == torch.strided and gradient.stride() == weight.stride()
            weight.grad = gradient if is_alike else torch.zeros_like(weight).add_(gradient)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        try:
            self.optimizer.step()
        finally:
            for weight in gradients:
                weight.grad = None


class VariationalAdam(Adam):
    """A posterior's mean may have to travel much further than any weight of a network."""

    square_decay = 0.95  # the first gradients can be huge, and must soon be forgotten

    def step(self, gradients: dict[Tensor, Tensor], rate: float, done: float) -> None:
        before = {weight: weight.clone() for weight in gradients if done < 0.5}
        super().step(gradients, 10 * rate, done)
        # At first the steps grow with the parameter, so that it can reach any magnitude.
        for weight, old in before.items():
            growth = old.abs().clamp(min=1) ** min(1, 2 - 4 * done)
            weight.copy_(old.lerp(weight, growth.to(old.dtype)))


class Muon:
    """Momentum with orthogonalised steps. torch's own takes single matrices only."""

    def __init__(self) -> None:
        self.state: dict[Tensor, list[Tensor]] = {}

    def add(self, weight: Tensor) -> None:
        self.state[weight] = [torch.zeros_like(weight)]

    def step(self, gradients: dict[Tensor, Tensor], rate: float, done: float) -> None:
        for shape in {weight.shape for weight in gradients}:  # layers of one shape share the work
            alike = [weight for weight in gradients if weight.shape == shape]
            own, momenta = [gradients[w] for w in alike], [self.state[w][0] for w in alike]
            private.lerp_each_(momenta, own, 1 - _MOMENTUM)
            steps = orthogonalise(torch.cat(private.lerp_each(own, momenta, _MOMENTUM)))
            size = rate * _ADAM_STEP * math.sqrt(max(shape[1:]))
            private.sub_each_(alike, steps.chunk(len(alike)), alpha=size)
