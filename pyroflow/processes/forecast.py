"""From a row's possible parents to its predictive distribution."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyroflow.processes import graphs, neighbours
from pyroflow.processes.outcomes import Evidence, Outcome

PRIOR_PARENTS = 8.0  # imagined parents whose residual is 0


class Graph(NamedTuple):
    """Each row's K nearest references. All but the references' own ``messages`` are ``(N, K)``."""

    indices: Tensor
    log_probs: Tensor
    distances: Tensor
    weights: Tensor | float = 1.0
    messages: Tensor | None = None


class Settings(NamedTuple):
    """What held-out rows decide: the members' weights, the say of close parents, the width."""

    log_shares: Tensor
    close: Tensor
    outcome: Tensor


class Forecast(NamedTuple):
    """A mixture for each row: of S members, and of the marginal of y if it has no parent.

    Attributes:
        log_weights: ``(N, S)``. Each row's weights sum to its chance of having a parent.
        parameters: The members', ``(N, S, P)``.
        log_orphan: The log probability of no parent, ``(N,)``.
    """

    outcome: Outcome
    log_weights: Tensor
    parameters: Tensor
    log_orphan: Tensor

    @property
    def members(self) -> Any:
        """The members' distributions, with batch shape ``(N, S)``."""
        return self.outcome.distribution(self.parameters)

    @property
    def distribution(self) -> Any:
        marginal = self.outcome.marginal().detach().expand(len(self.parameters), 1, -1)
        return self.outcome.mixture(
            torch.cat([self.log_weights, self.log_orphan[:, None]], 1),
            torch.cat([self.parameters, marginal], 1),
        )

    @staticmethod
    def average(forecasts: Sequence["Forecast"]) -> "Forecast":
        """The equal mixture of several forecasts for the same rows."""
        outcomes, log_weights, parameters, log_orphans = zip(*forecasts, strict=True)
        log_count = math.log(len(forecasts))
        return Forecast(
            outcomes[0],
            torch.cat(log_weights, 1) - log_count,
            torch.cat(parameters, 1),
            torch.stack(log_orphans).logsumexp(0) - log_count,
        )


def hear(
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


def forecast(outcome: Outcome, own: Tensor, graph: Graph, settings: Settings) -> Forecast:
    """The chance of no parent is exact. Given any, the edges enter by their means."""
    log_orphan = log_no_parent(graph.log_probs)
    log_known = (-log_orphan.expm1()).clamp(min=1e-30).log()[:, None]
    edges = (graph.log_probs - log_known).exp()
    parameters = hear(outcome, own, graph, edges, settings)
    return Forecast(outcome, log_known + settings.log_shares, parameters, log_orphan)
