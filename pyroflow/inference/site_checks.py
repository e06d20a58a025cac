"""What the sites of one simulation say about a model."""

import itertools
from typing import Any

import numpy as np
import pyro
import torch
from pyro.distributions import Unit
from torch import Tensor

from pyroflow.core.rows import as_tensors


def check_sites(
    sites: dict[str, Any], latents: list[str], observed: list[str], free: list[str]
) -> None:
    """Raise unless simulations of these ``sites`` can teach a flow the posterior."""
    if not observed or not set(observed) <= set(sites):
        raise ValueError(
            f"observed is {observed}, and the model has sites {list(sites)}. Pass example data "
            "for it to observe, or name the sites in observed=."
        )
    if not latents or not set(latents) <= set(free):
        raise ValueError(f"latents is {latents}. Name some of the unobserved sites: {free}.")
    for name, site in sites.items():
        masked = site["mask"] is not None or hasattr(site["fn"], "_mask")
        reweighted = (masked or (torch.as_tensor(site["scale"]) != 1).any()) and not site[
            "infer"
        ].get("_deterministic")
        if reweighted or isinstance(site["fn"], Unit):
            raise ValueError(
                f"Site {name!r} is a factor, or is masked, scaled or subsampled, so simulating the "
                "model would not follow its density. Write it as a plain sample site."
            )
        if (given := site["infer"].get("obs")) is not None:
            as_observation(name, given, site["value"])
        if name in latents and getattr(site["fn"].support, "is_discrete", False):
            raise ValueError(
                f"Site {name!r} is discrete, which a flow cannot be. Leave it out of latents=, "
                "and it is integrated out."
            )


def as_observation(name: str, value: Any, simulated: Tensor) -> Tensor:
    """``value`` with the shape, dtype and device that the site has when it is ``simulated``."""
    value = cast_like(repr(name), value, simulated)
    # Leading 1s are the one difference that broadcasting neither repeats nor reorders.
    if _trailing(value) != _trailing(simulated):
        raise ValueError(
            f"Site {name!r} is observed with shape {tuple(value.shape)}, but simulates shape "
            f"{tuple(simulated.shape)}. Pass that shape, or put the site in a pyro.plate over "
            "its items."
        )
    return value.reshape(simulated.shape)


def cast_like(name: str, value: Any, like: Tensor) -> Tensor:
    """A tensor, array, list or number in the dtype and on the device of ``like``; never rounded."""
    if not isinstance(value, Tensor):
        array = np.asanyarray(value, None if hasattr(value, "__array__") else object)
        value = as_tensors(name, array, torch.float64)
    cast = value.to(like.dtype)
    if not like.is_floating_point() and (cast != value).any():
        cast = value.to(torch.get_default_dtype())
    return cast.to(like.device)


def _trailing(value: Tensor) -> list[int]:
    return list(itertools.dropwhile(lambda size: size == 1, value.shape))


@pyro.validation_enabled(False)
def are_exchangeable(sites: dict[str, Any], latents: list[str], observed: list[str]) -> bool:
    """Whether the one observed site is a plate of items with the same distribution."""
    site = sites[observed[0]]
    plates = {frame.name for frame in site["cond_indep_stack"] if frame.vectorized}
    shared = {frame.name for name in latents for frame in sites[name]["cond_indep_stack"]}
    distribution = site["fn"]
    several = bool(plates) and distribution.batch_shape.numel() > 1
    if len(observed) > 1 or not several or plates & shared or site["is_observed"]:
        return False
    for item in site["value"].reshape(-1, *distribution.event_shape)[:2]:
        try:
            log_prob = distribution.log_prob(item.expand(distribution.shape())).flatten()
        except NotImplementedError:
            return False
        if not log_prob.allclose(log_prob[0], rtol=1e-5, atol=1e-6, equal_nan=True):
            return False
    return True


@pyro.validation_enabled(False)
def log_density(site: Any) -> Tensor:
    """The site's log density, or zeros if it can only be sampled."""
    try:
        return site["fn"].log_prob(site["value"])
    except NotImplementedError:
        return torch.zeros(site["fn"].batch_shape)
