"""A small convolutional network for flows over images."""

import torch
from torch import Tensor, nn
from torch.nn.functional import group_norm, interpolate, silu

from pyroflow.core.checks import check_count
from pyroflow.nn.fields import Field, clock
from pyroflow.nn.networks import MLP


class ConvField(Field):
    """A U-Net of three scales over images ``(channels, height, width)``.

    Time and context scale and shift every block, and the context is also drawn as a map at the
    coarsest scale, so that it can say where things are. Each channel has one set of units.

    Args:
        shape: The shape of one image.
        context: The size of the context; 0 for none.
        hidden: The channels at full resolution; the coarser scales have two and four times that.

    >>> flow = pf.Flow((1, 8, 8), 4, field=ConvField((1, 8, 8), 4))
    >>> flow(torch.zeros(2, 4)).sample().shape
    torch.Size([2, 1, 8, 8])
    """

    def __init__(self, shape: tuple[int, int, int], context: int = 0, *, hidden: int = 16) -> None:
        super().__init__()
        if not isinstance(shape, tuple) or len(shape) != 3:
            raise ValueError(f"shape is {shape!r}. Pass (channels, height, width).")
        channels, height, width = (check_count("A size in shape", size) for size in shape)
        self.shape, self.context, self.hidden = shape, context, hidden
        widths = [check_count("hidden", hidden) * factor for factor in (1, 2, 4)]
        self.enter = nn.ModuleList(
            nn.Conv2d(before, after, 3, 2 if scale else 1, 1)
            for scale, (before, after) in enumerate(zip([channels, *widths], widths, strict=False))
        )
        self.down = nn.ModuleList(_Block(size) for size in widths)
        self.up = nn.ModuleList(_Block(size) for size in reversed(widths))
        self.narrow = nn.ModuleList(nn.Conv2d(size, size // 2, 1) for size in widths[:0:-1])
        self.leave = nn.Conv2d(hidden, channels, 3, padding=1)
        self.position = nn.Parameter(torch.zeros(widths[-1], -(-height // 4), -(-width // 4)))
        self.sizes = [2 * size for size in (*widths, *reversed(widths))] + [channels]
        self.of_time = MLP(6, sum(self.sizes), (64,))
        total = sum(self.sizes) + self.position.numel()
        self.of_context = MLP(context, total, (128,)) if context else None
        self.skip = nn.Parameter(torch.zeros(()))
        for tensor in self.leave.parameters():
            nn.init.zeros_(tensor)

    def units_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[0], 1, 1)

    def embed(self, context: Tensor | None) -> Tensor | None:
        return None if self.of_context is None else self.of_context(context)

    def forward(self, x: Tensor, t: Tensor, embedding: Tensor | None) -> Tensor:
        modulation, layout = self.of_time(clock(t)), self.position
        if embedding is not None:
            modulation = modulation + embedding[:, : sum(self.sizes)]
            layout = layout + embedding[:, sum(self.sizes) :].unflatten(1, layout.shape)
        *films, gain = modulation[..., None, None].split(self.sizes, 1)
        h, skips = x, []
        for enter, block, film in zip(self.enter, self.down, films, strict=False):
            h = block(enter(h), film)
            skips.append(h)
        h = self.up[0](skips.pop() + layout, films[3])
        for narrow, block, film in zip(self.narrow, self.up[1:], films[4:], strict=True):
            finer = skips.pop()
            h = block(interpolate(narrow(h), finer.shape[-2:]) + finer, film)
        return self.leave(group_norm(h, 1)) + self.skip * gain * x


class _Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, h: Tensor, film: Tensor) -> Tensor:
        gain, shift = film.chunk(2, 1)
        inner = group_norm(self.first(silu(group_norm(h, 1))), 1)
        return h + self.second(silu(torch.addcmul(shift, inner, 1 + gain)))
