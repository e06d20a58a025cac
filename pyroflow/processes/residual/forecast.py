"""From a row's possible parents to its predictive distribution."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyroflow.processes import graphs, neighbours
from pyroflow.processes.residual.outcome import Evidence, Outcome

PRIOR_PARENTS = 8.0  # imagined parents whose residual is 0
_TRUST_LOG_PROB = -100.0  # of the nearest edge, where a third of a trend is left


class Graph(NamedTuple):
    """Each row's K nearest references. All but the references' own ``messages`` are ``(N, K)``."""

    indices: Tensor
    log_probs: Tensor
    distances: Tensor
    weights: Tensor | float = 1.0
    messages: Tensor | None = None

    @property
    def novelty(self) -> Tensor:
        return self.distances[:, :3].mean(-1)


class Settings(NamedTuple):
    """What held-out rows decide: the members' weights, the say of close parents, the width."""

    log_shares: Tensor
    close: Tensor
    outcome: Tensor


class Forecast(NamedTuple):
    """A mixture for each row: of S members if it has a parent, and of O fallbacks if it has none.

    Attributes:
        log_weights: The members', ``(N, S)``. They sum to the row's chance of having a parent.
        parameters: The members', ``(N, S, P)``.
        log_orphan: The fallbacks' weights, ``(N, O)``.
        fallback: Their parameters, ``(N, O, P)``.
    """

    outcome: Any
    log_weights: Tensor
    parameters: Tensor
    log_orphan: Tensor
    fallback: Tensor

    @property
    def members(self) -> Any:
        """The members' distributions, with batch shape ``(N, S)``."""
        return self.outcome.distribution(self.parameters)

    @property
    def distribution(self) -> Any:
        return self.outcome.mixture(
            torch.cat([self.log_weights, self.log_orphan], 1),
            torch.cat([self.parameters, self.fallback], 1),
        )

    def components(self, levels: Tensor) -> tuple[Any, Tensor]:
        """A random component of each row's mixture, ``(N, draws)``, and whether it is a fallback.

        The draws' uniform ``levels`` choose the member, so that all rows take the same.
        """

        def chosen(log_weights: Tensor, parameters: Tensor) -> Tensor:
            bounds = log_weights.softmax(1).cumsum(1)[:, None, :-1]
            index = (levels.to(bounds)[:, None] > bounds).sum(-1)
            return parameters.take_along_dim(index[..., None], 1)

        chance = self.log_orphan.exp().sum(1, keepdim=True)
        is_orphan = torch.rand_like(chance.expand(-1, len(levels))) < chance
        members, fallbacks = chosen(*self[1:3]), chosen(*self[3:])
        return self.outcome.distribution(fallbacks.where(is_orphan[..., None], members)), is_orphan

    @staticmethod
    def average(forecasts: Sequence["Forecast"]) -> "Forecast":
        """The equal mixture of several forecasts for the same rows."""
        if len(forecasts) == 1:
            return forecasts[0]
        outcomes, *parts = zip(*forecasts, strict=True)
        log_weights, parameters, log_orphan, fallback = (torch.cat(part, 1) for part in parts)
        share = -math.log(len(forecasts))
        return Forecast(outcomes[0], log_weights + share, parameters, log_orphan + share, fallback)


def apply_messages(
    outcome: Outcome, own: Tensor, graph: Graph, edges: Tensor, settings: Settings | None = None
) -> Tensor:
    """Each member's parameters given ``edges`` ``(..., N, K)``. Training has no ``settings``."""
    parents, weights = None, edges * graph.weights
    closeness = own.new_zeros(len(own))
    if settings is not None and outcome.num_settings:
        height, decay = settings.close
        extra = (3 + 2 * height - 2 * decay.exp() * graph.distances).exp()
        weights = weights * (1 + extra)
        closeness = (extra * graph.log_probs.exp()).mean(-1).log1p()
    if graph.messages is not None:
        weights = weights / (weights.sum(-1, keepdim=True) + PRIOR_PARENTS)
        parents = Evidence(neighbours.pool(graph.indices, weights, graph.messages), closeness)
    if settings is None:
        return outcome.combine(own, parents, None, own)
    return outcome.combine(own, parents, settings.outcome, settings.log_shares.exp())


def log_no_parent(log_probs: Tensor) -> Tensor:
    return graphs.log_complement(log_probs).sum(-1)


def no_parent_fallback(
    outcome: Outcome, parameters: Tensor, graph: Graph, settings: Settings
) -> Tensor:
    """``(..., N, 1, P)``: what a row gets if it has no parent."""
    trust = (-(graph.log_probs[:, 0] / _TRUST_LOG_PROB).square()).exp()
    return outcome.no_parent_fallback(parameters, settings.log_shares.exp(), trust).unsqueeze(-2)


def forecast(outcome: Outcome, own: Tensor, graph: Graph, settings: Settings) -> Forecast:
    """The chance of no parent is exact. Given any, the edges enter by their means."""
    log_orphan = log_no_parent(graph.log_probs)[:, None]
    log_known = (-log_orphan.expm1()).clamp(min=1e-30).log()
    parameters = apply_messages(outcome, own, graph, (graph.log_probs - log_known).exp(), settings)
    fallback = no_parent_fallback(outcome, own, graph, settings)
    return Forecast(outcome, log_known + settings.log_shares, parameters, log_orphan, fallback)
