"""Replicates of the observed data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.distributions import Unit
from pyro.poutine.uncondition_messenger import UnconditionMessenger
from torch import Tensor

from pyroflow.checks import check_count
from pyroflow.inference.likelihood import predictor
from pyroflow.rows import Rows
from pyroflow.training.heldout import BLOCK_ROWS
from pyroflow.training.layout import is_data


class Replicates(NamedTuple):
    """One site's observations ``(rows, ...)`` and predictive draws ``(draws, rows, ...)``."""

    observed: Tensor
    draws: Tensor


def replicate(
    program: Any, data: Rows, num_samples: int, parallel: bool | None
) -> dict[str, Replicates]:
    """Redraw every site that observes the rows of ``data``, with global sites from the guide.

    A row's own latents come from the prior, not the guide: that has seen the row, and a check of
    its reconstructions could hardly fail.
    """
    check_count("num_samples", num_samples)
    held_out = predictor(program, data, parallel)
    layout, program = held_out.layout, held_out.program
    names = [
        name
        for name, site in layout.sites.items()
        if is_data(site) and layout.row_dim(site) and not isinstance(site["fn"], Unit)
    ]

    batches = list(held_out.batches.in_order(BLOCK_ROWS))

    def draw(first: Rows, draws: int) -> list[dict[str, Replicates]]:
        guide = held_out.trace(program.guide, first, draws)  # one set of global sites for all rows
        held_out.forget_rows(guide, sites=True)
        model = poutine.replay(Redraw(lambda site: site["name"] in names)(program.model), guide)
        traces = (held_out.trace(model, batch, draws) for batch in batches)
        return [{name: by_row(found.nodes[name], draws) for name in names} for found in traces]

    def by_row(site: Any, draws: int) -> Replicates:
        example = layout.sites[site["name"]]["fn"]
        shape = site["fn"].shape()[-len(example.shape()) :]
        rows_at = layout.row_dim(site) - example.event_dim
        observed = site["infer"]["obs"].expand(shape)
        if isinstance(mask := site["mask"], Tensor):  # a masked entry is only a placeholder
            observed = observed.where(mask[(..., *[None] * example.event_dim)], torch.nan)
        return Replicates(
            observed.movedim(rows_at, 0),
            site["value"].reshape(draws, *shape).movedim(rows_at, 1),
        )

    groups = held_out.over_draws(draw, batches[0], num_samples)
    return {
        name: Replicates(
            torch.cat([block[name].observed for block in groups[0]]),
            torch.cat([torch.cat([block[name].draws for block in group], 1) for group in groups]),
        )
        for name in names
    }


class Redraw(UnconditionMessenger):
    """``poutine.uncondition``, for only the observed sites that ``which`` picks."""

    def __init__(self, which: Callable[[Any], bool]) -> None:
        super().__init__()
        self.which = which

    def _pyro_sample(self, msg: Any) -> None:
        if self.which(msg):
            super()._pyro_sample(msg)
