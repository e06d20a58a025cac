"""Plain networks that serve as encoders and inside conditionals."""

import itertools
from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from pyroflow.core.checks import check_count, check_trailing


class MLP(nn.Module):
    """Dense layers with SiLU between them: ``(..., inputs)`` to ``(..., outputs)``.

    A second argument, such as covariates, is joined to the first and counts among the inputs.

    >>> MLP(3, 2, hidden=(16, 16))(torch.zeros(5, 3)).shape
    torch.Size([5, 2])
    """

    def __init__(self, inputs: int, outputs: int, hidden: Sequence[int] = (128,)) -> None:
        super().__init__()
        if not isinstance(hidden, Sequence):
            raise TypeError(f"hidden is {hidden!r}. Pass one width per layer, such as (128, 128).")
        widths = [
            check_count("inputs", inputs),
            *(check_count("A width in hidden", width) for width in hidden),
            check_count("outputs", outputs),
        ]
        self.inputs, self.outputs, self.hidden = inputs, outputs, tuple(hidden)
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(widths))

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        x = x if context is None else torch.cat([x, context], -1)
        first, *rest = cast(Iterable[nn.Linear], self.layers)
        x = first(check_trailing("The network's input", x, (self.inputs,)).to(first.weight.dtype))
        for layer in rest:
            x = layer(nn.functional.silu(x))
        return x


class SetEncoder(nn.Module):
    """A summary of items that ignores their order: ``(n, items, inputs)`` to ``(n, 64)``.

    It pools learned and linear features by their mean and log variance, so the sufficient
    statistics of Normal items are within easy reach.
    """

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.learned, self.linear = MLP(inputs, 16, (64, 64)), MLP(inputs, 16, ())

    def forward(self, items: Tensor) -> Tensor:
        features = torch.cat([self.learned(items), self.linear(items)], -1)
        mean = features.mean(-2, keepdim=True)
        variance = (features - mean).square().mean(-2)
        return torch.cat([mean.squeeze(-2), 1 + (variance + 1e-6).log() / 4], -1)
