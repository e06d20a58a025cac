"""An MCMC run's draws, and what its model makes of each."""

import inspect
import itertools
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.infer import MCMC
from pyro.poutine import Trace
from pyro.poutine.indep_messenger import IndepMessenger

from pyroflow.inference.predictive import (
    Redraw,
    Site,
    check_entries,
    dim_names,
    has_data,
    is_derived,
    unmasked,
)
from pyroflow.rows import Rows
from pyroflow.training.layout import sample_sites
from pyroflow.training.programs import arguments


class ChainProgram:
    """An MCMC run as a program for new ``data``. Its guide gives the run's draws.

    Args:
        run: The finished run. Its keyword arguments are kept, unless ``data`` replaces them.
        data: The new rows.
        in_order: Go through the draws one after another, and not at random.
    """

    def __init__(self, run: MCMC, data: Rows, in_order: bool = False) -> None:
        self.samples = _samples(run)
        if (model := getattr(run.kernel, "model", None)) is None:
            raise ValueError("This MCMC was given a potential, and has no model to predict with.")
        self.count = len(next(iter(self.samples.values())))
        self.turns = itertools.count() if in_order else None
        self.sites = sample_sites(_example(run, self.samples))
        given = inspect.signature(model).bind_partial(*arguments(data)[0]).arguments
        self.model = partial(model, **{k: v for k, v in run._kwargs.items() if k not in given})

    def guide(self, *args: Any, **kwargs: Any) -> None:
        turn = int(torch.randint(self.count, ())) if self.turns is None else next(self.turns)
        for name, values in self.samples.items():
            site = self.sites[name]
            with ExitStack() as plates:  # so that the training rows' own latents are known as such
                for frame in (frame for frame in site["cond_indep_stack"] if frame.vectorized):
                    plates.enter_context(IndepMessenger(frame.name, frame.size, frame.dim))
                pyro.sample(name, Delta(values[turn], event_dim=site["fn"].event_dim))


@torch.no_grad()
def chain_groups(run: MCMC, num_prior: int) -> dict[str, dict[str, Site]]:
    """ArviZ's groups for the run's own data, with the chains one after another."""
    samples = _samples(run)
    count = len(next(iter(samples.values())))
    diverging = divergences(run)
    groups = {"sample_stats": {} if diverging is None else {"diverging": Site(diverging, [])}}
    if (model := getattr(run.kernel, "model", None)) is None:  # it was given a potential
        dims = {n: [f"{n}_dim_{k}" for k in range(v.dim() - 1)] for n, v in samples.items()}
        return groups | {"posterior": {n: Site(v.numpy(), dims[n]) for n, v in samples.items()}}
    every = sample_sites(example := _example(run, samples))
    observed = [name for name, site in every.items() if has_data(site)]
    latents = [name for name, site in every.items() if not site["is_observed"]]
    complete = set(latents) <= set(samples)  # or else discrete sites were summed out
    derived = [name for name, site in every.items() if is_derived(site)]
    check_entries(sum(site["value"].numel() for site in every.values()), 2 * (count + num_prior))

    def sites(function: Any, draw: int | None) -> dict[str, Any]:
        given = {} if draw is None else {name: part[draw] for name, part in samples.items()}
        with poutine.block():
            traced = poutine.trace(poutine.condition(function, given))
            return sample_sites(traced.get_trace(*run._args, **run._kwargs))

    def redrawn(draw: int | None) -> dict[str, Any]:
        found = sites(Redraw(lambda site: site["name"] in observed)(model), draw)
        return {name: site["value"] for name, site in found.items()}

    def stacked(names: list[str], runs: list[dict[str, Any]]) -> dict[str, Site]:
        return {n: _site(every[n], [found[n] for found in runs], n in observed) for n in names}

    prior = [redrawn(None) for _ in range(num_prior)]
    fitted = [_with_log_probs(sites(model, draw), observed) for draw in range(count)]
    groups["prior"] = stacked(latents + derived, prior)
    groups["prior_predictive"] = stacked(observed, prior)
    groups["posterior"] = stacked([*samples, *(derived if complete else ())], fitted)
    groups["posterior_predictive"] = stacked(observed, [*map(redrawn, range(count))])
    # Leaving a row out is only simulated rightly if the chain holds all that was fitted to it.
    if complete and not example.param_nodes:
        groups["log_likelihood"] = stacked(observed, fitted)
    return groups


def divergences(run: MCMC) -> np.ndarray | None:
    """Whether each draw diverged, if the kernel says."""
    if "divergences" not in (run._diagnostics[0] or {}):
        return None
    diverging = np.zeros((run.num_chains, run.num_samples), bool)
    for chain, report in enumerate(run._diagnostics):
        diverging[chain, report["divergences"]] = True
    return diverging.ravel()


def _samples(run: MCMC) -> dict[str, torch.Tensor]:
    if getattr(run, "_samples", None) is None:
        raise ValueError("The MCMC has not been run. Call its run() first.")
    return run.get_samples()


def _example(run: MCMC, samples: dict[str, torch.Tensor]) -> Trace:
    with poutine.block(), torch.no_grad():
        found = poutine.trace(run.kernel.model).get_trace(*run._args, **run._kwargs)
    for name, site in sample_sites(found).items():
        if not (site["is_observed"] or name in samples or site["fn"].has_enumerate_support):
            raise ValueError(f"The run kept no draws of {name!r}. Run it without save_params.")
    return found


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
