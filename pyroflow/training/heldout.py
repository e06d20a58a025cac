"""Importance weights of held-out rows, which validation and ``log_likelihood`` both use."""

import math
from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.distributions.util import scale_and_mask
from pyro.poutine import Trace
from torch import Tensor

from pyroflow.flows.matching import MatchedFlow, innermost
from pyroflow.modes import evaluating, predicting
from pyroflow.rows import Rows, blocks, count_rows
from pyroflow.training.layout import Layout, sample_sites
from pyroflow.training.programs import Batches, Program, trace

BLOCK_ROWS = 512
BLOCK_ENTRIES = 2**21


class HeldOut:
    """A program as a predictor of the rows in ``batches``."""

    def __init__(self, program: Program, batches: Batches) -> None:
        self.batches = batches
        with predicting(), torch.random.fork_rng():  # a shuffling loader draws from the generator
            self.layout = Layout.of(program, next(batches.in_order(3)))
        self.layout.check_rows_are_plated()
        self.program = program
        self.modules = program.modules_with(self.layout.param_names)
        self.matched = any(
            isinstance(innermost(site["fn"]), MatchedFlow) for site in self.layout.sites.values()
        )

    def log_likelihood(self, num_samples: int) -> Tensor:
        """Each row's log mean weight; with matched flows, its mean log weight, which is a bound."""
        if not (self.layout.has_latents or self.matched):
            num_samples = 1
        scores = []
        for batch in self.batches.in_order(BLOCK_ROWS):
            weights = torch.cat(self.over_draws(self._log_weights, batch, num_samples))
            pooled = weights.logsumexp(0) - math.log(num_samples)
            scores.append(weights.mean(0) if self.matched else pooled)
        return torch.cat(scores)

    def over_draws(self, work: Callable[[Rows, int], Any], batch: Rows, total: int) -> list[Any]:
        """``work(batch, draws)`` in prediction mode, for as many draws at once as memory allows."""
        entries = self.layout.entries(count_rows("data", batch))
        size = max(1, BLOCK_ENTRIES // entries) if self.program.parallel else 1
        with torch.no_grad(), poutine.block(), predicting(), evaluating(*self.modules):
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
        return self._by_row(joint, draws) - self._by_row(list(sample_sites(guide).values()), draws)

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
