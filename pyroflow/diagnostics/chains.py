"""An MCMC run's draws, and what its model makes of each."""

from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.infer import MCMC

from pyroflow.inference.predictive import Redraw, Site, check_entries, dim_names, has_data, unmasked
from pyroflow.rows import Rows, as_tensors
from pyroflow.training.layout import sample_sites
from pyroflow.training.programs import arguments


@torch.no_grad()
def chain_groups(run: MCMC, data: Rows, num_prior: int) -> dict[str, dict[str, Site]]:
    """ArviZ's groups, with the chains one after another. ``data`` replaces the run's arguments."""
    if getattr(run, "_samples", None) is None:
        raise ValueError("The MCMC has not been run. Call its run() first.")
    samples = {name: part.flatten(0, 1) for name, part in run.get_samples(None, True).items()}
    count = len(next(iter(samples.values())))
    groups = {"sample_stats": _divergences(run, count)}
    if (model := getattr(run.kernel, "model", None)) is None:  # it was given a potential
        dims = {n: [f"{n}_dim_{k}" for k in range(v.dim() - 1)] for n, v in samples.items()}
        return groups | {"posterior": {n: Site(v.numpy(), dims[n]) for n, v in samples.items()}}
    args, kwargs = (run._args, run._kwargs) if data is None else arguments(as_tensors("X", data))

    def sites(function: Any, draw: int | None) -> dict[str, Any]:
        given = {} if draw is None else {name: part[draw] for name, part in samples.items()}
        with poutine.block():
            found = poutine.trace(poutine.condition(function, given))
            return sample_sites(found.get_trace(*args, **kwargs))

    with poutine.block():
        example = poutine.trace(model).get_trace(*args, **kwargs)
    every = sample_sites(example)
    observed = [name for name, site in every.items() if has_data(site)]
    derived = [name for name, site in every.items() if site["infer"].get("_deterministic")]
    latents = [name for name, site in every.items() if not site["is_observed"]]
    check_entries(sum(site["value"].numel() for site in every.values()), 2 * (count + num_prior))
    redrawn = Redraw(has_data)(model)

    def stacked(names: list[str], runs: list[dict[str, Any]]) -> dict[str, Site]:
        return {n: _site(every[n], [found[n] for found in runs], n in observed) for n in names}

    def values(found: dict[str, Any]) -> dict[str, Any]:
        return {name: site["value"] for name, site in found.items()}

    prior = [values(sites(redrawn, None)) for _ in range(num_prior)]
    fitted = [_with_log_probs(sites(model, draw), observed) for draw in range(count)]
    groups["prior"], groups["prior_predictive"] = (stacked(n, prior) for n in (latents, observed))
    groups["posterior"] = stacked([*samples, *derived], fitted)
    groups["posterior_predictive"] = stacked(
        observed, [values(sites(redrawn, d)) for d in range(count)]
    )
    # Leaving a row out is only simulated rightly if the chain holds all that was fitted to it.
    if data is None and not example.param_nodes and set(latents) <= set(samples):
        groups["log_likelihood"] = stacked(observed, fitted)
    return groups


def _with_log_probs(found: dict[str, Any], observed: list[str]) -> dict[str, Any]:
    """Each site's value, and for observed ones their log density."""
    result = {name: site["value"] for name, site in found.items()}
    for name in observed:
        site = found[name]
        log_prob = site["fn"].log_prob(site["value"])
        result[name] = log_prob if site["mask"] is None else log_prob.where(site["mask"], 0)
    return result


def _site(example: Any, values: list[torch.Tensor], observed: bool) -> Site:
    draws = torch.stack(values).numpy(force=True)
    shape = torch.broadcast_shapes(example["fn"].shape(), example["value"].shape)
    data = unmasked(example, example["value"].expand(shape)).numpy(force=True) if observed else None
    return Site(draws, dim_names(example, len(shape))[: draws.ndim - 1], data)


def _divergences(run: MCMC, count: int) -> dict[str, Site]:
    if "divergences" not in (run._diagnostics[0] or {}):
        return {}
    diverging = np.zeros((run.num_chains, count // run.num_chains), bool)
    for chain, report in enumerate(run._diagnostics):
        diverging[chain, report["divergences"]] = True
    return {"diverging": Site(diverging.ravel(), [])}
