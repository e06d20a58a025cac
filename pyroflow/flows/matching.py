"""The effect handler that trains a model's flows without solving their ODEs."""

import copy
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from pyro.distributions.torch_distribution import ExpandedDistribution, MaskedDistribution
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Independent, TransformedDistribution

from pyroflow.core.modes import is_predicting
from pyroflow.core.pending import Pending
from pyroflow.flows.distribution import FlowDistribution
from pyroflow.flows.flow import Flow
from pyroflow.flows.guards import is_scoring_guide, refuse_importance_weighting
from pyroflow.flows.objectives import matching_bound, negative_cfm_loss
from pyroflow.flows.units import learn_units

P = ParamSpec("P")
T = TypeVar("T")

# These are linear in their base's log density, so an unbiased bound on it stays one.
_WRAPPERS = (Independent, MaskedDistribution, ExpandedDistribution, TransformedDistribution)


def matching(model: Callable[P, T]) -> Callable[P, T]:
    """Score the flow sites of ``model`` by flow matching, with no ODE solve.

    Each site's log density becomes an unbiased estimate of a lower bound on it, so the loss of an
    ELBO stays a bound. The site may be observed or latent, and so may its context. The estimate
    is noisy, and raises under importance weighting, enumeration and MCMC: give those the model
    itself.

    A flow with another path, coupling, source or space has no such bound. Its site is scored by
    the plain CFM loss, so the loss is no ELBO, and the site must be observed with data as context.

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
    """A flow's distribution, with its training objective in the place of its log density."""

    # Its units count this step's rows already. A first step in raw units would give gradients so
    # large that Adam would barely move for thousands more.
    pending = Pending()

    def log_prob(self, value: Tensor) -> Tensor:
        refuse_importance_weighting("pf.matching", "Pass the model without pf.matching.")
        if is_scoring_guide():
            raise RuntimeError(
                "pf.matching cannot score a guide, which needs its exact density. Wrap the model "
                "only."
            )
        with self.pending.applied():
            objective = self._objective(value)
        self.pending.write_on_backward(objective)
        return objective

    def _objective(self, value: Tensor) -> Tensor:
        flow, y = self.flow, self._to_state("value", value, 1.0)
        batch_shape, rows = y.shape[:-1], y.reshape(-1, y.shape[-1])
        if not len(rows):
            return y.new_zeros(batch_shape)
        contexts, index = self._contexts(batch_shape)
        context = None if contexts is None else contexts[index]
        if flow.has_bound:
            return matching_bound(flow, rows, context).view(batch_shape) - self._log_scale(1.0)
        return negative_cfm_loss(flow, rows, context).view(batch_shape)


class ExactDensities(Messenger):
    """Undo :func:`matching` in the program that runs inside, for the flows that ``which`` picks."""

    def __init__(self, which: Callable[[Flow], bool] = lambda flow: True) -> None:
        super().__init__()
        self.which = which

    def _pyro_sample(self, msg: Any) -> None:
        if isinstance(inner := innermost(msg["fn"]), MatchedFlow) and self.which(inner.flow):
            msg["fn"] = with_flow_as(FlowDistribution, msg["fn"])


def innermost(distribution: Any) -> Any:
    """The distribution under any masks, transforms and reshaping."""
    while isinstance(distribution, _WRAPPERS):
        distribution = distribution.base_dist
    return distribution


class _Matching(Messenger):
    def __enter__(self) -> Any:
        self.summed_out: dict[int, str] = {}
        self.latents: dict[str, bool] = {}  # whether what depends on each one carries a gradient
        self.pending = Pending()
        return super().__enter__()

    def _pyro_sample(self, msg: Any) -> None:
        self.model_infer = msg["infer"]  # replay replaces it at a site that the guide has
        inner = innermost(msg["fn"])
        if (
            isinstance(inner, FlowDistribution)
            and inner.time == 1
            and not inner.flow.distilled_steps
        ):
            msg["fn"] = with_flow_as(MatchedFlow, msg["fn"])

    def _pyro_post_sample(self, msg: Any) -> None:
        # Only now have the outer handlers set the site's value and mask.
        if "_enumerate_dim" in msg["infer"] and msg["infer"] is self.model_infer:
            self.summed_out[msg["infer"]["_enumerate_dim"]] = msg["name"]
        if isinstance(matched := innermost(msg["fn"]), MatchedFlow):
            self._check_not_summed_out(msg)
            if not matched.flow.has_bound:
                self._check_fits_data(msg, matched.context)
            if torch.is_grad_enabled():
                matched.pending = self.pending
                learn_units(msg, matched, self.pending)
        if not (msg["is_observed"] or site_is_subsample(msg)):
            self.latents[msg["name"]] = getattr(msg["value"], "requires_grad", False)

    def _check_fits_data(self, msg: Any, context: Tensor | None) -> None:
        if msg["is_observed"]:
            inputs = msg["value"], context
            learned = any(part is not None and part.requires_grad for part in inputs)
            suspects = [
                name
                for name, has_gradient in self.latents.items()
                if (learned if has_gradient else context is not None)
            ]
            fault = f"may depend on the latents {suspects}" if suspects else None
        else:
            fault = "is latent"
        if fault and torch.is_grad_enabled() and not is_predicting():
            raise RuntimeError(
                f"The flow at {msg['name']!r} {fault}, but with its path, coupling, source or "
                "space the matching loss is no bound, and would give a wrong posterior. Use the "
                "defaults of these, or leave out pf.matching to train through the solver."
            )

    def _check_not_summed_out(self, msg: Any) -> None:
        for dim, name in self.summed_out.items():
            if len(shape := msg["fn"].batch_shape) >= -dim and shape[dim] > 1:
                raise RuntimeError(
                    f"The flow at {msg['name']!r} depends on {name!r}, which is summed out, and a "
                    "sum of noisy estimates is no bound. Enumerate it in the guide, or leave out "
                    "pf.matching."
                )


def with_flow_as(kind: type[FlowDistribution], distribution: Any) -> Any:
    """A copy of ``distribution`` whose innermost one, a flow's, is of another class."""
    if isinstance(distribution, FlowDistribution):
        return kind(distribution.flow, distribution.context).expand(distribution.batch_shape)
    wrapper = copy.copy(distribution)
    wrapper.base_dist = with_flow_as(kind, distribution.base_dist)
    return wrapper
