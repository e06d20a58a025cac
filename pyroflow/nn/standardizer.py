"""Per-column units, so that networks see values near 0 and 1 whatever the data's scale."""

import torch
from torch import Tensor

from pyroflow.module import Statistics

SETTLED_ROWS = 10_000


class Standardizer(Statistics):
    """Subtract each column's mean and divide by its standard deviation.

    It is the identity until it has observed rows, and stops changing after 10,000 of them.
    A constant column is only shifted.

    >>> units = Standardizer(2).observe(torch.tensor([[0.0, 5.0], [200.0, 5.0]]))
    >>> units(torch.tensor([300.0, 5.0]))
    tensor([2., 0.])
    """

    loc: Tensor
    spread: Tensor
    count: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("loc", torch.zeros(shape))
        self.register_buffer("spread", torch.zeros(shape))
        self.register_buffer("count", torch.zeros(()))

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
    def observe(self, values: Tensor) -> "Standardizer":
        """Pool the moments of ``values``, of shape ``(..., *shape)``, with those seen so far."""
        if self.settled or not values.numel():
            return self
        rows = values.to(self.loc).reshape(-1, *self.loc.shape)
        spread, loc = torch.std_mean(rows, dim=0, correction=0)
        self.count += len(rows)
        new = len(rows) / self.count
        within = torch.hypot((1 - new).sqrt() * self.spread, new.sqrt() * spread)
        self.spread.copy_(torch.hypot(within, (new * (1 - new)).sqrt() * (loc - self.loc)))
        self.loc.lerp_(loc, new)
        return self

    def forward(self, values: Tensor) -> Tensor:
        return (values.to(self.loc.dtype) - self.loc) / self.scale

    def inverse(self, standardized: Tensor) -> Tensor:
        """Back to the data's units."""
        return self.loc + standardized * self.scale
