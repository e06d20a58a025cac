"""The Flow module and the distribution that it returns."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import pyro
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from pyroflow.checks import check_count, check_finite, check_trailing
from pyroflow.flows import dynamics
from pyroflow.flows.solver import Solver
from pyroflow.module import Module, program_method
from pyroflow.nn.fields import DenseField, Field
from pyroflow.nn.standardizer import Standardizer
from pyroflow.rows import blocks

BLOCK_ROWS = 2048


class Flow(Module):
    """A continuous normalising flow, trained by conditional flow matching.

    Calling it gives a Pyro distribution over vectors, with ``sample``, ``rsample`` and an exact
    ``log_prob``. Wrap the model in :func:`~pyroflow.matching` to train with no ODE solve. A new
    flow is the standard Normal. It learns the units of observed data, and of a context that is
    data, from the first 10,000 rows that it is trained on.

    Args:
        features: The size of one value.
        context: The size of the context; 0 for none.
        hidden: The width of the default network, a :class:`~pyroflow.nn.DenseField`.
        field: Your own :class:`~pyroflow.nn.Field`, in place of the default.
        solver: How to integrate the ODE.
        name: Its name in Pyro's parameter store.

    >>> d = Flow(features=2, context=3)(torch.zeros(5, 3))
    >>> d.sample((7,)).shape, d.log_prob(torch.zeros(2)).shape
    (torch.Size([7, 5, 2]), torch.Size([5]))
    """

    def __init__(
        self,
        features: int,
        context: int = 0,
        *,
        hidden: int = 128,
        field: Field | None = None,
        solver: Solver = Solver(),
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.features = check_count("features", features)
        self.context = check_count("context", context, 0)
        if field is not None and not isinstance(field, Field):
            raise TypeError(f"field is a {type(field).__name__}. Subclass pyroflow.nn.Field.")
        if not isinstance(solver, Solver):
            raise TypeError(f"solver is {solver!r}. Pass a pyroflow.Solver.")
        self.field = DenseField(features, context, hidden) if field is None else field
        self.solver = solver
        self.units = Standardizer(features)
        self.context_units = Standardizer(context) if context else None

    def forward(self, context: Tensor | None = None) -> "FlowDistribution":
        """The distribution given ``context`` ``(..., C)``; its batch shape is ``(...)``."""
        if context is None and self.context:
            raise ValueError(f"context is None. Pass a tensor of shape (..., {self.context}).")
        if context is not None:
            if not self.context:
                raise ValueError(
                    "This flow has context=0 but was given one. Call flow(), or build it with "
                    "context set to the size of the last dimension."
                )
            check_finite("context", check_trailing("context", context, (self.context,)))
        return FlowDistribution(self, context)

    @program_method
    def model(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        """The rows of ``x`` as independent draws, so that ``pf.fit(flow, x)`` works."""
        if check_trailing("x", x, (self.features,)).dim() != 2:
            raise ValueError(f"x has shape {tuple(x.shape)}. Pass shape (rows, {self.features}).")
        with pyro.plate("data", len(x)):
            return pyro.sample("x", self(context), obs=x)

    def guide(self, x: Tensor, context: Tensor | None = None) -> None:
        """Empty: :meth:`model` has no latent site."""


class FlowDistribution(TorchDistribution):
    """A flow given its context. ``log_prob`` is the density of the ODE that ``sample`` solves."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, flow: Flow, context: Tensor | None) -> None:
        self.flow = flow
        self.context = context
        batch_shape = torch.Size() if context is None else context.shape[:-1]
        super().__init__(batch_shape, torch.Size([flow.features]), validate_args=False)

    def expand(self, batch_shape: Any, _instance: object = None) -> Self:
        new = copy.copy(self)
        new._batch_shape = torch.Size(batch_shape)
        if torch.broadcast_shapes(self.batch_shape, new.batch_shape) != new.batch_shape:
            raise ValueError(f"Cannot expand batch shape {self.batch_shape} to {new.batch_shape}.")
        return new

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        flow, like = self.flow, self.flow.units.loc
        noise = torch.randn(
            self._extended_shape(sample_shape), dtype=like.dtype, device=like.device
        )
        solve = partial(dynamics.transport, flow.field, flow.solver)
        return flow.units.inverse(self._by_rows(solve, noise, BLOCK_ROWS))

    def log_prob(self, value: Tensor) -> Tensor:
        solve = partial(dynamics.exact_log_prob, self.flow.field, self.flow.solver)
        return self._in_data_units(solve, value, BLOCK_ROWS)

    def _in_data_units(self, log_prob: Callable[..., Tensor], value: Tensor, block: int) -> Tensor:
        units = self.flow.units
        return (
            self._by_rows(log_prob, units(self._broadcast(value)), block) - units.scale.log().sum()
        )

    def _broadcast(self, value: Tensor) -> Tensor:
        check_finite("value", check_trailing("value", value, self.event_shape))
        try:
            return value.expand(torch.broadcast_shapes(value.shape, self.shape()))
        except RuntimeError:
            raise ValueError(
                f"value has shape {tuple(value.shape)}, but the flow's batch shape is "
                f"{tuple(self.batch_shape)}. Pass one value for each row of the context or plate."
            ) from None

    def _by_rows(self, function: Callable[..., Tensor], x: Tensor, block: int) -> Tensor:
        """Apply ``function(x, context)`` to blocks of rows, whatever the batch shape."""
        batch_shape, rows = x.shape[:-1], x.reshape(-1, x.shape[-1])
        context = None
        if self.context is not None and self.flow.context_units is not None:
            context = self.flow.context_units(self.context).expand(*batch_shape, -1)
            context = context.reshape(-1, self.flow.context)
        result = torch.cat(
            [
                function(rows[part], None if context is None else context[part])
                for part in blocks(len(rows), block)
            ]
        )
        return result.reshape((*batch_shape, *result.shape[1:]))
