"""Importance weights of held-out rows, which validation and ``log_likelihood`` both use."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.distributions.util import scale_and_mask
from pyro.infer.autoguide import AutoMessenger
from pyro.poutine import Trace
from torch import Tensor

from pyroflow.flows.distribution import FlowDistribution
from pyroflow.flows.matching import MatchedFlow, innermost
from pyroflow.modes import evaluating_all, forked, predicting
from pyroflow.rows import Rows, blocks, count_rows
from pyroflow.training.feeding import Batches
from pyroflow.training.layout import Layout, sample_sites
from pyroflow.training.programs import Program, trace

BLOCK_ROWS = 512
BLOCK_ENTRIES = 2**21


class Estimate(NamedTuple):
    """Each row's score, and how much their mean rose between half of the draws and all."""

    scores: Tensor
    rise: float


class HeldOut:
    """A program as a predictor of the rows in ``batches``."""

    def __init__(self, program: Program, batches: Batches) -> None:
        self.batches = batches
        with predicting(), forked():  # a shuffling loader draws from the generator
            self.layout = Layout.of(program.model, next(batches.in_order(3)))
        self.layout.check_rows_are_plated()
        self.program = program
        if isinstance(program.guide, AutoMessenger) and not program.guide.amortized_plates:
            sites = self.layout.sites.items()
            if local := [n for n, s in sites if self.layout.row_dim(s) and not s["is_observed"]]:
                raise ValueError(
                    f"The guide's {local} belong to the training rows. To score others, use an "
                    "AutoNormal, or give this guide amortized_plates."
                )
        inner = [innermost(site["fn"]) for site in self.layout.sites.values()]
        self.noisy = any(
            isinstance(d, MatchedFlow) or d.flow.trace == "stochastic"
            for d in inner
            if isinstance(d, FlowDistribution)
        )

    def log_likelihood(self, num_samples: int) -> Estimate:
        """Each row's log mean weight; with noisy densities, its mean log weight: a bound."""
        if not (self.layout.has_latents or self.noisy):
            num_samples = 1
        scores, rises = [], []
        for batch in self.batches.in_order(BLOCK_ROWS):
            weights = self.log_weights(batch, num_samples)
            halves = weights[: (num_samples + 1) // 2], weights[num_samples // 2 :]
            scores.append(self._pool(weights))
            rises.append(scores[-1] - (self._pool(halves[0]) + self._pool(halves[1])) / 2)
        return Estimate(torch.cat(scores), torch.cat(rises).nanmean().item())

    def log_weights(self, batch: Rows, num_samples: int) -> Tensor:
        """``(num_samples, rows)``."""
        return torch.cat(self.over_draws(self._log_weights, batch, num_samples))

    def _pool(self, weights: Tensor) -> Tensor:
        return weights.mean(0) if self.noisy else weights.logsumexp(0) - math.log(len(weights))

    def over_draws(self, work: Callable[[Rows, int], Any], batch: Rows, total: int) -> list[Any]:
        """``work(batch, draws)`` in prediction mode, for as many draws at once as memory allows."""
        entries = self.layout.entries(count_rows("data", batch))
        size = max(1, BLOCK_ENTRIES // entries) if self.program.parallel else 1
        with torch.no_grad(), poutine.block(), predicting(), evaluating_all():
            return [work(batch, len(range(total)[part])) for part in blocks(total, size)]

    def trace(self, function: Callable[..., Any], batch: Rows, draws: int) -> Trace:
        """A trace with ``draws`` to the left of the model's own plates."""
        if self.program.parallel:
            function = pyro.plate("draws", draws, dim=-self.layout.depth - 1)(function)
        return trace(function, batch)

    def forget_rows(self, guide: Trace, *, sites: bool) -> None:
        """Take the guide's own batch out of its trace, and if asked, its sites for the rows."""
        local = [n for n, site in sample_sites(guide).items() if self.layout.row_dim(site)]
        for name in {*self.layout.row_plates, *(local if sites else ())} & set(guide.nodes):
            guide.remove_node(name)

    def _log_weights(self, batch: Rows, draws: int) -> Tensor:
        """``(draws, rows)``. Global sites come from the guide, as the posterior, with no weight."""
        guide = self.trace(self.program.guide, batch, draws)
        # An autoguide's values belong to the training rows; the prior proposes in their place.
        local = [site for site in sample_sites(guide).values() if self.layout.row_dim(site)]
        self.forget_rows(guide, sites=any(isinstance(site["fn"], Delta) for site in local))
        model = self.trace(poutine.replay(self.program.model, guide), batch, draws)
        joint = [s for n, s in sample_sites(model).items() if s["is_observed"] or n in guide]
        proposal = [site for site in sample_sites(guide).values() if not _is_models(site, model)]
        weights = self._by_row(joint, draws) - self._by_row(proposal, draws)
        if weights.shape[1] != (rows := count_rows("data", batch)):
            raise ValueError(
                f"The model scored {weights.shape[1]} of the {rows} rows that it was given. "
                "Take subsample_size out of its plate."
            )
        return weights

    def _by_row(self, sites: list[Any], draws: int) -> Any:
        total: Any = 0.0
        for site in sites:
            if (dim := self.layout.row_dim(site)) is None:
                continue
            log_prob = scale_and_mask(site["fn"].log_prob(site["value"]), mask=site["mask"])
            shape = torch.broadcast_shapes(log_prob.shape, site["fn"].batch_shape)
            if len(shape) > self.layout.depth + self.program.parallel:
                raise ValueError(
                    f"Site {site['name']!r} has log densities of shape {tuple(shape)}, with more "
                    "dimensions than plates. Check its value's shape, or use .to_event(1)."
                )
            log_prob = log_prob.expand(shape).movedim(dim, -1)
            total = total + log_prob.reshape(draws, -1, shape[dim]).sum(1)
        return total


def _is_models(site: Any, model: Trace) -> bool:
    """A messenger guide's trace holds the model's observations too."""
    return site["is_observed"] and site["name"] in model
