"""The few numbers of a residual FNP that held-out rows set."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pyroflow.processes.residual.forecast import Graph, Settings, forecast, log_no_parent
from pyroflow.processes.residual.outcome import Outcome

_STEPS = 80
_COVERED = 0.95  # the share of held-out rows that must be all but sure to have a parent
_SURE = -7.0


class Trial(NamedTuple):
    """Held-out rows: the members' own parameters, the graph before any widening, and the truth."""

    own: Tensor
    graph: Graph
    y: Tensor
    weight: Tensor


class Calibration(nn.Module):
    """``values`` have a standard Normal prior, and are 0 until calibrated."""

    values: Tensor
    reach: Tensor

    def __init__(self, outcome: Outcome) -> None:
        super().__init__()
        self.sizes = [outcome.members, 2, outcome.num_settings]
        self.register_buffer("values", torch.zeros(sum(self.sizes)))
        self.register_buffer("reach", torch.ones(()))

    def current(self) -> Settings:
        return self.read(self.values)

    def read(self, values: Tensor) -> Settings:
        logits, close, outcome = values.split(self.sizes)
        return Settings((1.5 * logits).log_softmax(0), close, outcome)

    def fit(self, outcome: Outcome, trials: Sequence[Trial]) -> None:
        """Widen the kernel if held-out rows lie apart, as new groups do; then fit the rest."""
        own, graph, y, weight = _pooled(trials)
        reaches = 1.25 ** torch.arange(32).to(own)
        short = sum(log_no_parent(graph.log_probs / reach) > _SURE for reach in reaches[:-1])
        nearly_all, most = reaches[short].quantile(own.new_tensor([_COVERED, 0.75]))
        reach = nearly_all.minimum(2 * most)  # a few outliers must not bring everything in reach
        self.reach.copy_(reach)
        if not outcome.num_settings:
            return
        graph = graph._replace(log_probs=graph.log_probs / reach)
        values = torch.zeros_like(self.values, requires_grad=True)
        optimizer = torch.optim.Adam([values], 0.1, betas=(0.8, 0.99))
        with torch.enable_grad():
            for _ in range(_STEPS):
                predicted = forecast(outcome, own, graph, self.read(values)).distribution
                loss = 0.5 * values.square().sum() - weight @ predicted.log_prob(y)
                (values.grad,) = torch.autograd.grad(
                    loss + outcome.bias(predicted, y, weight), values
                )
                optimizer.step()
        self.values.copy_(values.detach())


def _pooled(trials: Sequence[Trial]) -> Trial:
    if len(trials) == 1:
        return trials[0]
    own, graphs, y, weight = zip(*trials, strict=True)
    indices, *by_row, messages = zip(*graphs, strict=True)
    starts = itertools.accumulate(map(len, messages[:-1]), initial=0)
    shifted = [part + start for part, start in zip(indices, starts, strict=True)]
    width = min(part.shape[1] for part in shifted)
    joined = (torch.cat([part[:, :width] for part in parts]) for parts in (shifted, *by_row))
    graph = Graph(*joined)._replace(messages=torch.cat(messages))
    return Trial(torch.cat(own), graph, torch.cat(y), torch.cat(weight))


@torch.no_grad()
def stopping_loss(outcome: Outcome, own: Tensor, y: Tensor, weight: Tensor) -> float:
    """The members' held-out loss at the best of a few widths.

    Networks grow overconfident long before their means stop improving, and calibration mends that.
    """
    shares = own.new_full((outcome.members,), 1 / outcome.members)
    losses = []
    for wider in 0.0, 0.2, 0.4, 0.7:
        settings = nn.functional.pad(own.new_tensor([wider]), (0, outcome.num_settings - 1))
        parameters = outcome.combine(own, None, settings, shares)
        predicted = outcome.mixture(shares.log().expand(len(own), -1), parameters)
        losses.append(float(-weight @ predicted.log_prob(y) / weight.sum()))
    return min(losses)
