"""Learning a flow's units from the sites that it is trained at."""

import math
from typing import Any

import torch
from pyro.distributions.torch_distribution import MaskedDistribution
from torch import Tensor

from pyroflow.core import private
from pyroflow.core.pending import Pending
from pyroflow.flows.flow import Flow


def learn_units(site: Any, matched: Any, pending: Pending) -> None:
    """Add to ``pending`` the units that the flow would have after training on this site."""
    flow = matched.flow
    every = (units for units in (flow.units, flow.context_units) if units is not None)
    buffers = [buffer for units in every if not units.settled for buffer in units.buffers()]
    if buffers and any(weight.requires_grad for weight in flow.parameters()):
        with pending.applied(buffers):
            _observe(site, matched)


def _observe(site: Any, matched: Any) -> None:
    """Show the flow's standardizers what is data at this site: unmasked, and with no gradient."""
    distribution, value = site["fn"], site["value"]
    flow, context, context_units = matched.flow, matched.context, matched.flow.context_units
    # A latent moves as it trains, so its first values say nothing of its scale.
    if not site["is_observed"] or value.requires_grad:
        flow.units.settle()
    if context_units is not None and context.requires_grad:
        context_units.settle()
    if all(units.settled for units in (flow.units, context_units) if units is not None):
        return
    mask = torch.as_tensor(True if site["mask"] is None else site["mask"], device=value.device)
    given = value
    while distribution is not matched:
        if isinstance(distribution, MaskedDistribution):
            mask = mask & private.mask_of(distribution)
        for transform in reversed(getattr(distribution, "transforms", ())):
            given, value = value, transform.inv(value)
        inner = distribution.base_dist
        mask = mask[(..., *[None] * (len(distribution.event_shape) - len(inner.event_shape)))]
        distribution = inner
    if flow.support is not None:
        _check_interior(site["name"], given, value, mask, flow)
    value = matched._broadcast("value", value)
    mask = mask.expand(value.shape[: value.dim() - matched.event_dim])
    flow.units.observe(value[mask])
    if context_units is not None:
        context_units.observe(context.expand(mask.shape + flow.context_shape)[mask])


def _check_interior(name: str, given: Tensor, free: Tensor, mask: Tensor, flow: Flow) -> None:
    """Transforms clamp a value on the boundary, which makes it a huge outlier."""
    if mask.dim():
        given = given[mask.expand(given.shape[: given.dim() - len(flow.shape)])]
    bounds = (getattr(flow.support, side, math.inf) for side in ("lower_bound", "upper_bound"))
    unmapped = given.isfinite().all() and not free.isfinite().all()
    if unmapped or any((given == bound).any() for bound in bounds):
        raise ValueError(
            f"Site {name!r} has values on or past the boundary of {flow.support}, where a flow has "
            "no density. Add noise to rounded values, or model the boundary's mass separately."
        )
