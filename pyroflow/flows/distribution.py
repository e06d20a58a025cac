"""The distribution that a flow returns."""

import copy
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self

import torch
from pyro.distributions import TorchDistribution, constraints
from pyro.distributions.util import broadcast_shape
from pyro.ops.provenance import get_provenance, track_provenance
from torch import Tensor

from pyroflow.core.checks import check_size, check_trailing, checks_values
from pyroflow.core.modes import evaluating, is_predicting
from pyroflow.core.rows import in_blocks
from pyroflow.flows import bound
from pyroflow.flows.guards import refuse_importance_weighting
from pyroflow.flows.sources import check_points
from pyroflow.geometry.manifold import Euclidean
from pyroflow.geometry.support import OnManifold

BLOCK_ROWS = 2048
MAX_DEVIATIONS = 1e16


class FlowDistribution(TorchDistribution):
    """A flow given its context. ``log_prob`` is the density of the ODE that ``sample`` solves.

    Points are in the source's units at t = 0 and in the data's at t = 1.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    has_rsample = True

    def __init__(self, flow: Any, context: Tensor | None, time: float = 1.0) -> None:
        self.flow, self.context, self.time = flow, context, time
        self._drawn: tuple[Tensor, Tensor] | None = None
        self._context_batch = torch.Size()
        if context is not None:
            dims = context.dim() - len(flow.context_shape or ())
            self._context_batch = torch.Size(context.shape[:dims])  # render_model gives a tuple
        super().__init__(self._context_batch, torch.Size(flow.space.shape), validate_args=False)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        if isinstance(self.flow.space, Euclidean):
            return constraints.independent(constraints.real, self.event_dim)
        return OnManifold(self.flow.space)

    def expand(self, batch_shape: Any, _instance: object = None) -> Self:
        new = copy.copy(self)
        new._batch_shape, new._drawn = torch.Size(batch_shape), None
        if broadcast_shape(self.batch_shape, new.batch_shape) != new.batch_shape:
            raise ValueError(f"Cannot expand batch shape {self.batch_shape} to {new.batch_shape}.")
        return new

    def at(self, t: float) -> "FlowDistribution":
        """The distribution of the flow's points at time ``t``."""
        return FlowDistribution(self.flow, self.context, self._time(t)).expand(self.batch_shape)

    def __call__(self, sample_shape: Any = ()) -> Tensor:
        # pyro.sample draws through this method. In a guide the draw's density is needed next.
        if not self.has_rsample:
            return self.sample(sample_shape)
        exact = self.flow.trace == "exact" and self.flow.why_no_density() is None
        if not (exact and torch.is_grad_enabled()) or is_predicting():
            return self.rsample(sample_shape)
        self._drawn = self.rsample_and_log_prob(sample_shape)
        return self._drawn[0]

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self._carry(self._noise(sample_shape), 0.0, self.time)

    def rsample_and_log_prob(self, sample_shape: Any = ()) -> tuple[Tensor, Tensor]:
        """Draws and their log densities, from one solve."""
        return self.decode_and_log_prob(self._to_points(self._noise(sample_shape), 0.0))

    def decode_and_log_prob(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """:meth:`decode`, and the log density of its result, from one solve."""
        y, log_prob = self._carry_density(self._to_state("noise", noise, 0.0), forward=True)
        return self._to_points(y, self.time), log_prob

    def log_prob(self, value: Tensor) -> Tensor:
        if self._drawn is not None and value is self._drawn[0]:
            return self._drawn[1]
        _, log_prob = self._carry_density(self._to_state("value", value, self.time), forward=False)
        # The solver drops the record from which pyro.render_model draws its arrows.
        return track_provenance(log_prob, get_provenance(self.context))

    def transport(self, x: Tensor, start: float, end: float) -> Tensor:
        """Where points that are at ``x`` at time ``start`` are at time ``end``."""
        start, end = self._time(start), self._time(end)
        return self._carry(self._to_state("x", x, start), start, end)

    def encode(self, x: Tensor) -> Tensor:
        """The source points that lead to ``x``."""
        return self.transport(x, self.time, 0.0)

    def decode(self, noise: Tensor) -> Tensor:
        """Where the source points ``noise`` lead."""
        return self._carry(self._to_state("noise", noise, 0.0), 0.0, self.time)

    def trajectory(self, times: Iterable[float], sample_shape: Any = ()) -> Tensor:
        """Draws followed through ``times``: ``(len(times), *sample_shape, *batch, *event)``."""
        points, now = [self._to_points(self._noise(sample_shape), 0.0)], 0.0
        for t in times:
            points.append(self.transport(points[-1], now, t))
            now = t
        return torch.stack(points)[1:]

    def variations(self, x: Tensor, t: float, sample_shape: Any = ()) -> Tensor:
        """Points like ``x``: back along the path to time ``t`` with fresh noise, then forward.

        At t = 1 they are ``x``, and at t = 0 they are new draws. (Back along the ODE itself, with
        :meth:`transport`, and forward again gives just ``x``.)
        """
        flow, t = self.flow, self._time(t)
        if flow.coupling is not None:
            raise ValueError(
                "This flow pairs its noise with the data, so it has not seen the points that fresh "
                "noise leads to. Use one with coupling=None for variations."
            )
        data = self._to_state("x", x, 1.0)
        data = data.expand(*sample_shape, *data.shape)
        noise = flow.source.sample(data.shape[:-1].numel()).view_as(data)
        time = data.new_full((*data.shape[:-1], 1), t)
        state = flow.path.point(flow.space, noise, data, time)[0]
        return self._carry(state / bound.spread(time) if flow.has_bound else state, t, 1.0)

    def _time(self, t: float) -> float:
        if not 0 <= (t := float(t)) <= 1:
            raise ValueError(f"t is {t}. Pass a time from 0 (the source) to 1 (the data).")
        if self.flow.distilled_steps:
            raise ValueError(
                "A distilled flow only leads from the source to the data. For other times and "
                "directions, use the flow that it was distilled from."
            )
        return t

    def _noise(self, sample_shape: Any) -> Tensor:
        batch_shape = torch.Size(sample_shape) + self.batch_shape
        check_size("The number of draws", max(1, math.prod(batch_shape)), self.flow.space.size)
        return self.flow.source.sample(batch_shape.numel()).view(*batch_shape, self.flow.space.size)

    def _carry(self, y: Tensor, start: float, end: float) -> Tensor:
        move = partial(self.flow.dynamics.transport, start=start, end=end)
        (y,) = self._solve(lambda *inputs: (move(*inputs),), y, self.flow.space.size // 64)
        return self._to_points(y, end)

    def _carry_density(self, y: Tensor, *, forward: bool) -> tuple[Tensor, Tensor]:
        """The state at the solve's other end, and the log density at this distribution's time."""
        flow = self.flow
        if (reason := flow.why_no_density()) is not None:
            raise NotImplementedError(f"This flow has no log_prob: {reason}.")
        if flow.trace == "stochastic":
            refuse_importance_weighting('trace="stochastic"', 'Use trace="exact" there.')
        density = partial(flow.dynamics.density, time=self.time, forward=forward)
        cost = 1 if flow.field.closed_form else flow.space.num_fields // 2
        y, log_prob = self._solve(density, y, cost)
        return y, log_prob - self._log_scale(self.time)

    def _solve(self, function: Callable[..., Any], y: Tensor, cost: int) -> list[Tensor]:
        """``function(y, embedding)`` on blocks of rows, which are smaller at a higher ``cost``."""
        batch_shape, rows = y.shape[:-1], y.reshape(-1, y.shape[-1])
        contexts, index = self._contexts(batch_shape)

        def solve(part: slice) -> Any:
            embedding = self.flow.embed(None) if contexts is None else None
            if contexts is not None and len(rows):
                embedding = self._embed_each_once(contexts, index[part])
            return function(rows[part], embedding)

        with evaluating(self.flow):  # dropout would give each evaluation another ODE
            joined = in_blocks(solve, len(rows), max(32, BLOCK_ROWS // max(1, cost)))
        return [result.reshape((*batch_shape, *result.shape[1:])) for result in joined]

    def _contexts(self, batch_shape: torch.Size) -> tuple[Tensor | None, Any]:
        """The contexts in one batch dimension, and which of them each row has."""
        if self.context is None:
            return None, None
        count = self._context_batch.numel()
        index = torch.arange(count, device=self.context.device).view(self._context_batch)
        contexts = self.context.reshape((count, *(self.flow.context_shape or ())))
        return contexts, index.expand(batch_shape).flatten()

    def _embed_each_once(self, contexts: Tensor, index: Tensor) -> Tensor | None:
        needed, inverse = index.unique(return_inverse=True)
        if (embedding := self.flow.embed(contexts[needed])) is None:
            return None
        if len(needed) == 1:
            return embedding.expand(len(index), *embedding.shape[1:])
        return embedding[inverse]

    def _units(self, t: float) -> tuple[Tensor, Tensor]:
        """The shift and scale of the state at time t, which give x_t the path's own moments."""
        flow = self.flow
        data, source = flow.units, flow.source.units
        if t in (0, 1):
            return (data.loc, data.scale) if t else (source.loc, source.scale)
        (a, _), (b, floor) = flow.path.weights(data.loc.new_tensor([t, 1.0]))
        b = b - t * floor
        scale = torch.hypot(a * data.scale, b * source.scale)
        return a * data.loc + b * source.loc, scale if flow.has_bound else scale / a.hypot(b)

    def _log_scale(self, t: float) -> Tensor:
        return self._units(t)[1].log().expand(self.event_shape).sum()

    def _broadcast(self, name: str, x: Tensor) -> Tensor:
        check_trailing(name, x, self.event_shape)
        check_points(name, x, self.flow.space)
        try:
            return x.expand(broadcast_shape(x.shape, self.shape()))
        except ValueError:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, but the flow's batch shape is "
                f"{tuple(self.batch_shape)}. Pass one value for each row of the context or plate."
            ) from None

    def _to_state(self, name: str, x: Tensor, t: float) -> Tensor:
        (loc, scale), x = self._units(t), self._broadcast(name, x)
        batch_shape = x.shape[: x.dim() - self.event_dim]
        y = ((x - loc) / scale).to(loc.dtype).reshape(*batch_shape, math.prod(self.event_shape))
        if checks_values() and (y.abs() > MAX_DEVIATIONS).any():
            raise ValueError(
                f"{name} lies over {MAX_DEVIATIONS:g} standard deviations from the flow's centre, "
                "where a solve overflows. Drop such rows, or check their units."
            )
        return self.flow.space.project(y)

    def _to_points(self, y: Tensor, t: float) -> Tensor:
        loc, scale = self._units(t)
        return loc + scale * y.reshape(y.shape[:-1] + self.event_shape)
