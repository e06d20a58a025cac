"""The ODE that a network defines, on flat, standardised rows."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyroflow.flows import bound
from pyroflow.flows.solver import Solver
from pyroflow.flows.sources import Source
from pyroflow.geometry.manifold import Euclidean, Manifold
from pyroflow.nn.fields import Field


@dataclass(frozen=True)
class Dynamics:
    """A field on a space, and how to integrate it.

    Where the bound holds, the field only corrects the standard Normal's velocity, and the state
    is y = x / s(t), in which that velocity is zero: the solver is left with the correction alone.
    """

    field: Field
    space: Manifold
    source: Source
    solver: Solver
    has_bound: bool
    stochastic_trace: bool

    def output(self, x: Tensor, t: Tensor, embedding: Tensor | None) -> Tensor:
        """The network at k points for each row and time: ``(k, n, size)`` and ``(n, 1)``."""
        output = self.field.stacked(self._inputs(x), t, embedding)
        return self._flat(output.flatten(0, 1)).unflatten(0, x.shape[:2])

    def transport(self, y: Tensor, embedding: Tensor | None, start: float, end: float) -> Tensor:
        """Carry the state from one time to another."""

        def derivative(t: Tensor, y: Tensor) -> Tensor:
            spread, weight = self._form(t)
            output = self._flat(
                self.field(self._inputs(spread * y), t.expand(len(y), 1), embedding)
            )
            return self.space.velocity(y, output) * (weight / spread)

        return self.space.project(self.solver.integrate(derivative, y, start, end))

    def density(
        self, y: Tensor, embedding: Tensor | None, time: float, *, forward: bool
    ) -> tuple[Tensor, Tensor]:
        r"""Solve from 0 to ``time`` or back, for the final state and the log density at ``time``.

        .. math:: \log p_t(y_t) = \log p_0(y_0) - \int_0^t \operatorname{div} v \, dt
        """
        probe = None
        if self.stochastic_trace:  # one for the whole solve, or the ODE would not be smooth
            probe = y.new_empty(len(y), self.space.num_fields).bernoulli_() * 2 - 1
        flat = isinstance(self.space, Euclidean)

        def derivative(t: Tensor, state: Tensor) -> Tensor:
            spread, weight = self._form(t)
            y = state[:, :-1]
            x, t = self._inputs(spread * y), t.expand(len(y), 1)
            directions = None if flat else self.space.directions(y)
            if probe is None:
                output, trace = self.field.with_trace(x, t, embedding, directions)
            else:
                output, trace = self.field.with_probe(x, t, embedding, directions, probe)
            output = self._flat(output)
            divergence = trace if flat else trace + self.space.spreading(y, output)
            return weight * torch.cat(
                [self.space.velocity(y, output) / spread, divergence[:, None]], 1
            )

        def solve(solver: Solver) -> tuple[Tensor, Tensor]:
            span = (0.0, time) if forward else (time, 0.0)
            state = solver.integrate(derivative, torch.nn.functional.pad(y, (0, 1)), *span)
            end, integral = self.space.project(state[:, :-1]), state[:, -1]
            if forward:
                return end, self.source.log_prob(y) - integral
            return end, self.source.log_prob(end) + integral

        def joined(end: Tensor, log_prob: Tensor) -> Tensor:
            return torch.cat([self.space.inputs(end), log_prob[:, None]], 1)

        result = solve(self.solver)
        self.solver.check_converged(joined(*result), lambda solver: joined(*solve(solver)))
        return result

    def _form(self, t: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """The ratio of x to the state, and of the velocity to the network's output."""
        time: Any = t.item() if t.is_cpu else t  # arithmetic on a float is far quicker
        return (bound.spread(time), (1 - time) * bound.gain(time)) if self.has_bound else (1.0, 1.0)

    def _inputs(self, x: Tensor) -> Tensor:
        if isinstance(self.space, Euclidean):
            return x.reshape(x.shape[:-1] + self.space.shape)
        return self.space.inputs(x)

    def _flat(self, output: Tensor) -> Tensor:
        shape = self.space.shape if isinstance(self.space, Euclidean) else (self.space.num_fields,)
        if output.shape[1:] != shape:
            raise ValueError(
                f"field returned shape {tuple(output.shape)}. It must return (rows, *{shape})."
            )
        return output.reshape(len(output), self.space.num_fields)
