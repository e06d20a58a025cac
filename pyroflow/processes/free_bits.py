"""The multiplier on the KL terms of the ELBO."""

import torch
from torch import Tensor, nn

from pyroflow.core.checks import check_positive

_SMALLEST = 1e-8  # poutine.scale refuses 0


class KLWeight(nn.Module):
    """A weight that rises 10% a step while the KL is over ``free_bits``, and falls while under.

    It stays between 1e-8, where it starts, and 1. With ``free_bits=0`` it starts at 1 and
    changes only when it is set.
    """

    value: Tensor

    def __init__(self, free_bits: float) -> None:
        super().__init__()
        self.free_bits = check_positive("free_bits", free_bits, or_zero=True)
        self.register_buffer("value", torch.tensor(_SMALLEST if free_bits else 1.0))

    def current(self) -> Tensor:
        return self.value.clamp(min=_SMALLEST)

    @property
    def adapting(self) -> bool:
        return bool(self.free_bits) and torch.is_grad_enabled()

    def adapted(self, nats_per_dimension: Tensor) -> Tensor:
        """The weight that follows a step with this KL."""
        over, under = (
            nats_per_dimension > 1.05 * self.free_bits,
            nats_per_dimension < self.free_bits,
        )
        return (self.value * (1 + 0.1 * over - 0.1 * under)).clamp(_SMALLEST, 1.0)
