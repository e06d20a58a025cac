"""The effect handler that trains a model's flows without solving their ODEs."""

import copy
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, ParamSpec, TypeVar

import torch
from pyro.distributions.torch_distribution import ExpandedDistribution, MaskedDistribution
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Independent, TransformedDistribution

from pyroflow.flows import dynamics
from pyroflow.flows.flow import FlowDistribution

P = ParamSpec("P")
T = TypeVar("T")

# These are linear in their base's log density, so an unbiased bound on it stays one.
_WRAPPERS = (Independent, MaskedDistribution, ExpandedDistribution, TransformedDistribution)

# These exponentiate log densities, which turns the estimate's noise into a reward.
_NEED_EXACT_DENSITIES = (
    "pyro.infer.importance",
    "pyro.infer.mcmc",
    "pyro.infer.predictive",
    "pyro.infer.renyi_elbo",
    "pyro.infer.resampler",
    "pyro.infer.rws",
    "pyro.infer.smcfilter",
    "pyro.infer.trace_tail_adaptive_elbo",
    "pyro.infer.tracetmc_elbo",
)


def matching(model: Callable[P, T]) -> Callable[P, T]:
    """Score the flow sites of ``model`` by flow matching, with no ODE solve.

    Each site's log density becomes an unbiased estimate of a lower bound on it, so the loss of an
    ELBO stays a bound. The site may be observed or latent, and so may its context. The estimate
    is noisy, and raises under importance weighting, enumeration and MCMC: give those the model
    itself.

    >>> flow = pf.Flow(features=2)
    >>> def model(x):
    ...     with pyro.plate("data", len(x)):
    ...         pyro.sample("x", flow(), obs=x)
    >>> adam, elbo = pyro.optim.Adam({"lr": 1e-3}), pyro.infer.Trace_ELBO()
    >>> svi = pyro.infer.SVI(matching(model), lambda x: None, adam, elbo)
    >>> loss = svi.step(torch.randn(100, 2))
    """
    return _Matching()(model)


class MatchedFlow(FlowDistribution):
    """A flow's distribution, with the matching bound in the place of its log density."""

    def log_prob(self, value: Tensor) -> Tensor:
        _check_caller()
        bound = partial(dynamics.matching_bound, self.flow.field)
        return self._in_data_units(bound, value, sys.maxsize)


class ExactDensities(Messenger):
    """Undo :func:`matching` in the program that runs inside."""

    def _pyro_sample(self, msg: Any) -> None:
        msg["fn"] = _with_flow_as(FlowDistribution, msg["fn"])


def innermost(distribution: Any) -> Any:
    """The distribution under any masks, transforms and reshaping."""
    while isinstance(distribution, _WRAPPERS):
        distribution = distribution.base_dist
    return distribution


class _Matching(Messenger):
    def __enter__(self) -> Any:
        self.summed_out: dict[int, str] = {}
        return super().__enter__()

    def _pyro_sample(self, msg: Any) -> None:
        self.model_infer = msg["infer"]  # replay replaces it at a site that the guide has
        msg["fn"] = _with_flow_as(MatchedFlow, msg["fn"])

    def _pyro_post_sample(self, msg: Any) -> None:
        # Only now have the outer handlers set the site's value and mask.
        if "_enumerate_dim" in msg["infer"] and msg["infer"] is self.model_infer:
            self.summed_out[msg["infer"]["_enumerate_dim"]] = msg["name"]
        if not isinstance(innermost(msg["fn"]), MatchedFlow):
            return
        for dim, name in self.summed_out.items():
            if len(shape := msg["fn"].batch_shape) >= -dim and shape[dim] > 1:
                raise RuntimeError(
                    f"The flow at {msg['name']!r} depends on {name!r}, which is summed out, and a "
                    "sum of noisy estimates is no bound. Enumerate it in the guide, or leave out "
                    "pf.matching."
                )
        if torch.is_grad_enabled():
            _learn_units(msg)


def _with_flow_as(kind: type[FlowDistribution], distribution: Any) -> Any:
    if not isinstance(innermost(distribution), FlowDistribution):
        return distribution
    if isinstance(distribution, FlowDistribution):
        return kind(distribution.flow, distribution.context).expand(distribution.batch_shape)
    wrapper = copy.copy(distribution)
    wrapper.base_dist = _with_flow_as(kind, distribution.base_dist)
    return wrapper


def _learn_units(site: Any) -> None:
    """Show the flow's standardizers what is data at this site: unmasked, and with no gradient."""
    distribution, value = site["fn"], site["value"]
    matched = innermost(distribution)
    flow, context = matched.flow, matched.context
    # A latent moves as it trains, so its first values say nothing of its scale.
    if not site["is_observed"] or value.requires_grad:
        flow.units.settle()
    if context is not None and context.requires_grad:
        flow.context_units.settle()
    settled = flow.units.settled and (context is None or flow.context_units.settled)
    if settled or not any(weight.requires_grad for weight in flow.parameters()):
        return
    mask = torch.as_tensor(True if site["mask"] is None else site["mask"], device=value.device)
    while distribution is not matched:
        if isinstance(distribution, MaskedDistribution):
            mask = mask & distribution._mask
        for transform in reversed(getattr(distribution, "transforms", ())):
            value = transform.inv(value)
        inner = distribution.base_dist
        mask = mask[(..., *[None] * (len(distribution.event_shape) - len(inner.event_shape)))]
        distribution = inner
    value = matched._broadcast(value)
    mask = mask.expand(value.shape[:-1])
    flow.units.observe(value[mask])
    if context is not None:
        flow.context_units.observe(context.expand(*mask.shape, -1)[mask])


def _check_caller() -> None:
    # Pyro's objectives all trace a model in the same way; only the call stack tells them apart.
    frame = inspect.currentframe()
    while frame is not None:
        if (caller := frame.f_globals.get("__name__", "")).startswith(_NEED_EXACT_DENSITIES):
            raise RuntimeError(
                f"pf.matching gives a noisy bound, which is sound in an ELBO but not in {caller}. "
                "Pass the model without pf.matching to use the flow's exact density."
            )
        if frame.f_code.co_name == "compute_score_parts":
            raise RuntimeError(
                "pf.matching cannot score a guide, which needs its exact density. Wrap the model "
                "only."
            )
        frame = frame.f_back
