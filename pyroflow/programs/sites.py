"""What a trace says of its sample sites."""

from typing import Any

import torch
from pyro.distributions import Delta, Unit
from pyro.poutine import Trace
from pyro.poutine.util import site_is_subsample

from pyroflow.flows.matching import innermost


def sample_sites(found: Trace) -> dict[str, Any]:
    """The random variables of a trace, by name."""
    return {
        name: site
        for name, site in found.nodes.items()
        if site["type"] == "sample" and not site_is_subsample(site)
    }


def is_data(site: Any) -> bool:
    """Whether ``site`` is an observation or a factor, and not a ``pyro.deterministic``."""
    return site["is_observed"] and not site["infer"].get("_deterministic")


def is_derived(site: Any) -> bool:
    """Whether ``site`` follows from others: it is deterministic, or has been reparametrised."""
    return site["is_observed"] and isinstance(innermost(site["fn"]), Delta)


def has_data(site: Any) -> bool:
    """Whether ``site`` observes values, unlike a factor or a derived site."""
    return site["is_observed"] and not isinstance(site["fn"], Unit) and not is_derived(site)


def is_enumerated(site: Any) -> bool:
    return not site["is_observed"] and site["infer"].get("enumerate") == "parallel"


def batch_shape(site: Any) -> torch.Size:
    """The shape of the site's log density."""
    value, distribution = site["value"], site["fn"]
    own = value.shape[: max(0, value.dim() - distribution.event_dim)]
    return torch.broadcast_shapes(own, distribution.batch_shape)


def plate_dims(site: Any) -> dict[str, int | None]:
    """The plates around ``site`` and their dimensions; ``None`` for one that is looped over."""
    return {frame.name: frame.dim for frame in site["cond_indep_stack"]}
