"""Whether a model or guide treats each row alike, wherever it stands and whatever is beside it."""

from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor
from torch.nn.parameter import is_lazy

from pyroflow.core.checks import trusting
from pyroflow.core.modes import forked, watching
from pyroflow.core.pending import Pending
from pyroflow.core.rows import Rows, map_rows
from pyroflow.core.store import snapshot
from pyroflow.flows.distribution import FlowDistribution
from pyroflow.flows.matching import innermost, with_flow_as
from pyroflow.programs.layout import Layout, Unsolved, quietly
from pyroflow.programs.program import modules_of
from pyroflow.programs.sites import has_data


def order_dependent_sites(
    function: Callable[..., Any], layout: Layout, batch: Rows, rows: int, *, halved: bool
) -> list[str]:
    """The sites whose densities change when the first ``rows`` are shuffled, and perhaps halved.

    A site with noise or a state of its own changes anyway, and so shows nothing.
    """

    def densities(order: Tensor, data: Rows) -> dict[str, Tensor]:
        given = {name: moved(site, order) for name, site in latents.items()}
        sites = Layout.traced(poutine.condition(function, given), data).sites
        return {
            name: _cheap_log_prob(site).movedim(dim, 0)[: len(order)]
            for name, site in sites.items()
            if (dim := layout.row_dim(site)) and (has_data(site) or name in latents)
        }

    def moved(site: Any, order: Tensor) -> Tensor:
        if (dim := layout.row_dim(site)) is None:
            return site["value"]
        axis = dim - site["fn"].event_dim
        return reordered(site["value"].movedim(axis, 0), order).movedim(0, axis)

    def reordered(part: Tensor, order: Tensor) -> Tensor:
        if len(part) < rows:  # it does not run over the rows
            return part
        return torch.cat([part[order], part[rows:]])

    with quietly(), forked(0), pyro.validation_enabled(False), trusting():
        sites, weights = traced_with_weights(function, batch)
        latents = {name: site for name, site in sites.items() if not site["is_observed"]}
        same, order = torch.arange(rows), torch.randperm(rows)[: -(-rows // (1 + halved))]
        # Weights that start at 0, or all alike, would hide what they multiply or index.
        flat = (w for w in weights if w.numel() and (w == w.flatten()[0]).all())
        with Pending({w: w + 0.3 + 0.3 * torch.rand_like(w) for w in flat}).applied():
            first, again = densities(same, batch), densities(same, batch)
            shuffled = densities(order, map_rows(lambda part: reordered(part, order), batch))
    return [
        name
        for name, changed in shuffled.items()
        if name in first
        and first[name].allclose(again[name], 0, 0, equal_nan=True)
        and not first[name][order].allclose(changed, 1e-3, 1e-3, equal_nan=True)
    ]


def traced_with_weights(
    function: Callable[..., Any], batch: Rows
) -> tuple[dict[str, Any], list[Tensor]]:
    """Its sites, and its unconstrained weights."""
    called = dict.fromkeys(modules_of([function]))
    with poutine.trace(param_only=True) as params, watching(called.setdefault):
        sites = Layout.traced(function, batch).sites
    weights = [weight for name, weight in snapshot().items() if name in params.trace]
    weights += [weight for module in called for weight in module.parameters()]
    return sites, [weight for weight in dict.fromkeys(weights) if not is_lazy(weight)]


def _cheap_log_prob(site: Any) -> Tensor:
    is_flow = isinstance(innermost(site["fn"]), FlowDistribution)
    return (with_flow_as(Unsolved, site["fn"]) if is_flow else site["fn"]).log_prob(site["value"])
