"""The objective that ``fit`` uses unless it is given another."""

from collections.abc import Callable
from typing import Any

import torch
from pyro.distributions.torch_distribution import MaskedDistribution
from pyro.distributions.util import is_identically_zero
from pyro.infer import ELBO, Trace_ELBO, TraceEnum_ELBO
from pyro.infer.util import torch_item
from pyro.poutine import Trace

from pyroflow.core import private
from pyroflow.programs.layout import Layout
from pyroflow.programs.sites import sample_sites


def default_elbo(layouts: list[Layout]) -> ELBO:
    """For the layouts of a model and its guide."""
    latents = (s for layout in layouts for s in layout.sites.values() if not s["is_observed"])
    if any(site["infer"].get("enumerate") for site in latents):
        depth = max(layout.depth for layout in layouts)
        return TraceEnum_ELBO(max_plate_nesting=depth, strict_enumeration_warning=False)
    return PathwiseELBO()


class PathwiseELBO(Trace_ELBO):
    """``Trace_ELBO``, which reads no value back from a tensor if all sites are reparameterised."""

    def differentiable_loss(
        self, model: Callable[..., Any], guide: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        ((of_model, of_guide),) = self._get_traces(model, guide, args, kwargs)
        parts = (site["score_parts"] for site in sample_sites(of_guide).values())
        if all(is_identically_zero(part.score_function) for part in parts):
            return _log_density(of_guide) - _log_density(of_model)
        loss, surrogate = self._differentiable_loss_particle(of_model, of_guide)
        return loss + (surrogate - torch_item(surrogate))


def _log_density(found: Trace) -> Any:
    terms = [
        site["log_prob_sum"]
        for site in sample_sites(found).values()
        if not (isinstance(site["fn"], MaskedDistribution) and private.mask_of(site["fn"]) is False)
    ]
    return sum(terms[1:], terms[0]) if terms else torch.zeros(())
