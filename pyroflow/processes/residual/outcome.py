"""A likelihood of the residual FNP: what a reference tells its children, and what they make of it.

Tensors run over rows, then members, then a member's parameters: ``(..., N, M, P)``.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pyro.distributions as dist
from torch import Tensor, nn

from pyroflow.core.checks import check_count
from pyroflow.nn.members import MemberMLP
from pyroflow.nn.standardizer import Standardizer


class Evidence(NamedTuple):
    """A row's parents: their pooled ``messages``, and how close they lie ``(N,)``."""

    z: Tensor
    closeness: Tensor


class Outcome(nn.Module):
    """A likelihood for each of ``members`` networks, on ``context`` features."""

    moments: Standardizer  # of y, or of its classes as 0/1 columns
    shape: tuple[int, ...] = ()
    classes: int | None = None
    num_settings = 0  # calibrated on held-out rows; 0 is neutral, and the first widens

    def __init__(self, context: int, outputs: int, members: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.context, self.members = check_count("context", context), members
        self.hidden = tuple(hidden)
        self.network = MemberMLP(members, context, outputs, hidden)

    def forward(self, features: Tensor) -> Tensor:
        """Each member's own parameters for rows with ``features``, before it hears the parents."""
        return self.network(features).transpose(0, 1)

    def observe(self, y: Tensor) -> None:
        """Learn the marginal of y."""
        raise NotImplementedError

    def marginal_buffers(self) -> list[Tensor]:
        """Those that :meth:`observe` writes to."""
        return [*self.moments.buffers()]

    def messages(self, own: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    def combine(
        self, own: Tensor, parents: Evidence | None, settings: Tensor | None, shares: Tensor
    ) -> Tensor:
        """The parameters once the parents are heard. Members have weights ``shares``."""
        raise NotImplementedError

    def marginal(self) -> Tensor:
        """``(P,)``: the parameters of the marginal of y."""
        raise NotImplementedError

    def no_parent_fallback(self, parameters: Tensor, shares: Tensor, trust: Tensor) -> Tensor:
        """``(..., N, P)`` for rows with no parent, where the members keep ``trust`` ``(N,)``."""
        return self.marginal().expand(*parameters.shape[:-2], -1)

    def distribution(self, parameters: Tensor) -> Any:
        raise NotImplementedError

    def mixture(self, log_weights: Tensor, parameters: Tensor) -> Any:
        """One distribution for each row, from ``(N, S)`` and ``(N, S, P)``."""
        weights = dist.Categorical(logits=log_weights, validate_args=False)
        return dist.MixtureSameFamily(weights, self.distribution(parameters), validate_args=False)

    def bias(self, predicted: Any, y: Tensor, weight: Tensor) -> Tensor | float:
        """Added to the loss of calibration."""
        return 0.0

    def penalty(self, own: Tensor, y: Tensor, weight: Tensor, num_data: int) -> Tensor:
        """Added to the loss of all ``num_data`` rows, as estimated from a batch."""
        return self.network.penalty()
