"""Per-column units, so that networks see values near 0 and 1 whatever the data's scale."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from pyroflow.core import private

SETTLED_ROWS = 10_000
MAX_ROWS = 20_000  # that robust units are taken from
MIN_TAIL_GAIN = 0.05  # nats a row


class KeepsOnHost(nn.Module):
    """The buffer ``on_host`` never moves: Python reads it in each step, which would stall a GPU."""

    on_host: ClassVar[str]

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        kept = private.buffers_of(self)[self.on_host]
        super()._apply(*args, **kwargs)
        private.buffers_of(self)[self.on_host] = kept
        return self


class Standardizer(KeepsOnHost):
    """Subtract each column's mean and divide by its standard deviation.

    It is the identity until it has observed rows, and stops changing after 10,000 of them.
    A constant column is only shifted.

    Args:
        *shape: The shape of one row. Along a size of 1, all entries share their units.
        only: Which entries to standardise; all by default.

    >>> units = Standardizer(2).observe(torch.tensor([[0.0, 5.0], [200.0, 5.0]]))
    >>> units(torch.tensor([300.0, 5.0]))
    tensor([2., 0.])
    """

    on_host = "count"
    loc: Tensor
    spread: Tensor
    count: Tensor
    only: Tensor | None

    def __init__(self, *shape: int, only: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("loc", torch.zeros(shape))
        self.register_buffer("spread", torch.zeros(shape))
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("only", only, persistent=False)

    @classmethod
    def fixed(cls, loc: Tensor, spread: Tensor) -> Self:
        """With these units, in their dtype."""
        units = cls(*loc.shape).to(loc)
        units.loc.copy_(loc)
        units.spread.copy_(spread)
        units.settle()
        return units

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.loc.shape)

    @property
    def scale(self) -> Tensor:
        return torch.where(self.spread > 0, self.spread, 1.0)

    @property
    def settled(self) -> bool:
        return bool(self.count >= SETTLED_ROWS)

    def settle(self) -> None:
        """Keep the present units from now on."""
        self.count.clamp_(min=SETTLED_ROWS)

    @torch.no_grad()
    def observe(self, values: Tensor) -> Self:
        """Pool the moments of ``values``, of shape ``(..., *shape)``, with those seen so far."""
        if self.settled or not values.numel():
            return self
        rows = values.to(self.loc).reshape(-1, *values.shape[values.dim() - self.loc.dim() :])
        shared = [0] + [axis + 1 for axis, size in enumerate(self.loc.shape) if size == 1]
        spread, loc = (part[0] for part in torch.std_mean(rows, shared, correction=0, keepdim=True))
        if self.only is not None:
            spread, loc = spread * self.only, loc * self.only
        self.count += len(rows)
        new = len(rows) / self.count.to(self.loc)
        within = torch.hypot((1 - new).sqrt() * self.spread, new.sqrt() * spread)
        self.spread.copy_(torch.hypot(within, (new * (1 - new)).sqrt() * (loc - self.loc)))
        self.loc.lerp_(loc, new)
        return self

    def forward(self, values: Tensor) -> Tensor:
        return (values.to(self.loc.dtype) - self.loc) / self.scale

    def inverse(self, standardized: Tensor) -> Tensor:
        """Back to the data's units."""
        return self.loc + standardized * self.scale


class RobustStandardizer(Standardizer):
    """Units from quantiles, with the tails of the ``heavy`` columns drawn in by asinh."""

    heavy: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__(*shape)
        self.register_buffer("heavy", torch.zeros(shape, dtype=torch.bool))

    @classmethod
    def of(cls, rows: Tensor, compress: bool | None = None) -> Self:
        """For ``(n, D)``, in float64.

        Args:
            rows: In random order, if they are many.
            compress: Whether every column is compressed, or none. The default picks the columns
                that then look clearly more Gaussian.
        """
        rows = rows[:MAX_ROWS].double()
        low, centre, high = rows.quantile(rows.new_tensor([0.16, 0.5, 0.84]), dim=0)
        width = torch.where(high > low, high - low, rows.std(0).nan_to_num())
        units = cls.fixed(centre, width.where(width > 0, centre.abs() + (centre == 0)) / 2)
        units.heavy = (width > 0) & (compress is not False)
        if compress is None:
            plain, compressed = (rows - centre) / units.scale, units(rows)
            stretch = log_stretch(compressed, units.heavy).mean(0)
            gain = (plain.std(0) / compressed.std(0)).log() - stretch
            units.heavy &= ~(gain <= MIN_TAIL_GAIN)  # NaN means an overflow
        return units

    def forward(self, values: Tensor) -> Tensor:
        return compress(super().forward(values), self.heavy)

    def inverse(self, standardized: Tensor) -> Tensor:
        return super().inverse(expand(standardized, self.heavy))

    def log_slope(self, standardized: Tensor) -> Tensor:
        """The log derivative of :meth:`inverse`, entry by entry."""
        return self.scale.log() + log_stretch(standardized, self.heavy)


def compress(z: Tensor, heavy: Tensor) -> Tensor:
    """Draw in the tails of the ``heavy`` columns of standardised values, by asinh."""
    return torch.where(heavy, 2 * (z / 2).asinh(), z)


def expand(compressed: Tensor, heavy: Tensor) -> Tensor:
    """The inverse of :func:`compress`."""
    return torch.where(heavy, 2 * (compressed * heavy / 2).sinh(), compressed)


def log_stretch(compressed: Tensor, heavy: Tensor) -> Tensor:
    """The log derivative of :func:`expand`."""
    return (compressed * heavy / 2).cosh().log()
