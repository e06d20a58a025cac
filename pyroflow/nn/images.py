"""An encoder for images."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyroflow.core.checks import check_count, check_trailing

_SMALLEST_GRID = 8
_MAX_CHANNELS = 128


class ConvEncoder(nn.Module):
    """Convolutions that halve standardised images until they are small: ``(rows, C, H, W)`` in.

    Args:
        shape: The channels, height and width of one image.
        outputs: The number of features.
        jitter: In training, images move at random by up to this share of their size.

    >>> ConvEncoder((1, 28, 28))(torch.zeros(5, 1, 28, 28)).shape
    torch.Size([5, 128])
    """

    def __init__(self, shape: Sequence[int], outputs: int = 128, jitter: float = 0.04) -> None:
        super().__init__()
        if len(shape) != 3:
            raise ValueError(f"shape is {shape}. Pass (channels, height, width).")
        self.shape = tuple(check_count("A size in shape", size) for size in shape)
        self.outputs, self.jitter = outputs, jitter
        self.shifts = [round(jitter * size) for size in self.shape[1:]]
        channels, grid = 16, self.shape[1:]
        self.stages = nn.ModuleList([_convolution(self.shape[0], channels)])
        while len(self.stages) == 1 or max(grid) > _SMALLEST_GRID:
            halve = max(grid) > _SMALLEST_GRID
            grid = tuple((size + 1) // 2 if halve else size for size in grid)
            before, channels = channels, min(2 * channels, _MAX_CHANNELS)
            self.stages.append(
                nn.Sequential(
                    nn.MaxPool2d(2, ceil_mode=True) if halve else nn.Identity(),
                    _convolution(before, channels),
                    _convolution(channels, channels),
                )
            )
        self.last = nn.Sequential(
            nn.Flatten(),
            nn.Linear(channels * grid[0] * grid[1], outputs, bias=False),
            nn.BatchNorm1d(outputs),
            nn.SiLU(),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = check_trailing("The network's input", x, self.shape).to(next(self.parameters()).dtype)
        h = (self._jittered(x) if self.training else x).to(memory_format=torch.channels_last)
        for stage in self.stages:
            h = stage(h)
        # Unnormalised, the weak features of a strange image would lie near all others.
        features = self.last(h)
        return nn.functional.normalize(features) * features.shape[1] ** 0.5 / 2

    def _jittered(self, x: Tensor) -> Tensor:
        for dim, shift in zip((2, 3), self.shifts, strict=True):
            moves = torch.randint(-shift, shift + 1, (len(x), 1), device=x.device)
            source = (torch.arange(x.shape[dim], device=x.device) + moves).clamp(
                0, x.shape[dim] - 1
            )
            x = x.take_along_dim(source[:, None].unsqueeze(5 - dim), dim)
        return x


def laid_out_for(encoder: nn.Module, x: Any) -> Any:
    """Images with their channels last in memory, where pooling is several times as fast.

    Only for torch's own layers: a user's ``view`` would fail on them.
    """
    if not (isinstance(x, Tensor) and x.dim() == 4):
        return x
    stock = all(type(layer).__module__.startswith("torch.nn.") for layer in encoder.modules())
    return x.to(memory_format=torch.channels_last) if stock else x


def _convolution(inputs: int, outputs: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
