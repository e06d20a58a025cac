"""The two networks of an autoencoder, dense or convolutional."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, silu

from pyroflow.core.checks import check_count, check_trailing
from pyroflow.nn.heads import event_shape

_SMALLEST_GRID = 8
_NARROW = 128


class Encoder(nn.Module):
    """Standardised rows ``(rows, *shape)``, and any covariates, to features ``(rows, hidden)``.

    A NaN is a gap: the network is told that the entry is unknown.

    Args:
        shape: The size or shape of one row.
        context: The number of covariates.
        hidden: The width of the residual dense layers.
        depth: Their number.
        convolutional: Start with convolutions; ``shape`` is then (channels, height, width).

    >>> Encoder((1, 9, 12), context=2, convolutional=True)(
    ...     torch.zeros(5, 1, 9, 12), torch.zeros(5, 2)
    ... ).shape
    torch.Size([5, 256])
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        context: int = 0,
        *,
        hidden: int = 256,
        depth: int = 3,
        convolutional: bool = False,
    ) -> None:
        super().__init__()
        self.shape, self.context = event_shape(shape), context
        self.hidden, self.depth, self.convolutional = hidden, depth, convolutional
        self.residual = _Residual(hidden, depth)
        self.first: nn.Module
        self.of_gaps = self.of_context = None
        if convolutional:
            channels, grid = _pyramid(self.shape)
            self.first = nn.Sequential()
            for pair in itertools.pairwise([2 * self.shape[0], *channels]):
                self.first.extend([nn.Conv2d(*pair, 3, stride=2, padding=1), nn.SiLU()])
            self.first.extend([nn.Flatten(), nn.Linear(channels[-1] * math.prod(grid), hidden)])
            _keep_variance(self.first)
        else:
            self.first = nn.Linear(math.prod(self.shape), hidden)
            self.of_gaps = nn.Linear(math.prod(self.shape), hidden, bias=False)
        if check_count("context", context, 0):
            self.of_context = nn.Linear(context, hidden, bias=False)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        x = check_trailing("The network's input", x, self.shape).to(next(self.parameters()).dtype)
        if self.of_gaps is None:
            h = self.first(torch.cat([x.nan_to_num(), x.isnan()], 1))
        else:
            x = x.flatten(1)
            holed = _with_gaps(x)
            h = self.first(x.nan_to_num()).index_add(0, holed, self.of_gaps(x[holed].isnan().to(x)))
        if (context is None) != (self.of_context is None):
            raise ValueError("Build the Encoder with context set to the number of covariates.")
        return self.residual(h if self.of_context is None else h + self.of_context(context))


def _with_gaps(x: Tensor) -> Tensor:
    """The rows that have a gap, and enough others that their number seldom changes."""
    if x.shape[1] <= _NARROW or not x.is_cpu:  # counting would cost more than it saves
        return torch.arange(len(x), device=x.device)
    holed = x.sum(1).isnan().to(x)
    return holed.topk(min(len(x), 64 * int((holed.sum() / 64).ceil()))).indices


class Decoder(nn.Module):
    """``(..., inputs)`` to ``(..., outputs)``, for the ``network`` of a head.

    Args:
        inputs: The size of the head's context.
        shape: The size or shape of the output, which is returned flat. A ``NormalHead`` takes
            twice as many channels or entries as its values have.
        hidden: The width of the residual dense layers.
        depth: Their number.
        convolutional: End with convolutions; ``shape`` is then (channels, height, width).

    Attributes:
        bias: Added to the output. A fit is quicker if it starts at the data's mean.

    >>> Decoder(4, (2, 9, 12), convolutional=True)(torch.zeros(7, 5, 4)).shape
    torch.Size([7, 5, 216])
    """

    def __init__(
        self,
        inputs: int,
        shape: int | Sequence[int],
        *,
        hidden: int = 256,
        depth: int = 3,
        convolutional: bool = False,
    ) -> None:
        super().__init__()
        self.inputs, self.shape = inputs, event_shape(shape)
        self.hidden, self.depth, self.convolutional = hidden, depth, convolutional
        self.residual = _Residual(hidden, depth)
        self.first = nn.Linear(check_count("inputs", inputs), hidden)
        self.bias = nn.Parameter(torch.zeros(math.prod(self.shape)))
        self.last: nn.Module
        if convolutional:
            channels, grid = _pyramid(self.shape)
            self.last = nn.Sequential(
                nn.Linear(hidden, channels[-1] * math.prod(grid)), nn.Unflatten(1, (-1, *grid))
            )
            widths = [*reversed(channels), self.shape[0]]
            for before, after in itertools.pairwise(widths):
                doubling = nn.Conv2d(before, 4 * after, 3, padding=1), nn.PixelShuffle(2)
                self.last.extend([nn.SiLU(), *doubling])
            _keep_variance(self.last[:-2])
        else:
            self.last = nn.Linear(hidden, len(self.bias), bias=False)

    def forward(self, context: Tensor) -> Tensor:
        outputs = self.last(self.residual(self.first(context.reshape(-1, context.shape[-1]))))
        if outputs.dim() == 4:
            outputs = outputs[..., : self.shape[1], : self.shape[2]]
        return outputs.reshape(*context.shape[:-1], len(self.bias)) + self.bias


class _Residual(nn.Module):
    def __init__(self, hidden: int, depth: int) -> None:
        super().__init__()
        check_count("hidden", hidden)
        count = check_count("depth", depth) - 1
        self.layers = nn.ModuleList(nn.Linear(hidden, hidden) for _ in range(count))

    def forward(self, h: Tensor) -> Tensor:
        h = silu(h)
        for layer in self.layers:
            h = h + silu(layer(layer_norm(h, h.shape[-1:])))
        return h


def _pyramid(shape: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """The channels after each halving of an image, and the size that is left."""
    if len(shape) != 3:
        raise ValueError(f"shape is {shape}. For convolutions, pass (channels, height, width).")
    halvings = max(1, math.ceil(math.log2(max(shape[1:]) / _SMALLEST_GRID)))
    channels = [min(16 * 2**level, 128) for level in range(halvings)]
    return channels, [math.ceil(size / 2**halvings) for size in shape[1:]]


def _keep_variance(network: nn.Module) -> None:
    """torch's default shrinks the signal at each layer, which leaves the latents unused."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
