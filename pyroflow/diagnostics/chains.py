"""An MCMC run as a program, whose guide gives the run's draws."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch
from pyro.distributions import Delta
from pyro.infer import MCMC, config_enumerate

from pyroflow.core import private
from pyroflow.core.rows import Rows, row_counts
from pyroflow.programs.heldout import HeldOut
from pyroflow.programs.layout import Layout, quietly
from pyroflow.programs.likelihood import predictor
from pyroflow.programs.predictive import Sampler, Sites
from pyroflow.programs.program import arguments
from pyroflow.programs.readings import Site
from pyroflow.programs.sites import has_data


class ChainProgram:
    """The run's model for other ``data``, or with ``None``, for the run's own.

    The run's arguments are kept, unless ``data`` replaces them.
    """

    def __init__(self, run: MCMC, data: Rows | None) -> None:
        self.samples = _samples(run)
        if (model := getattr(run.kernel, "model", None)) is None:
            raise ValueError("This MCMC was given a potential, and has no model to predict with.")
        self.count = len(next(iter(self.samples.values())))
        self.turns: Iterator[int] = iter(())
        # Hamiltonian Monte Carlo sums out every discrete site.
        run_args, run_kwargs = private.arguments_of_run(run)
        self.model = own = config_enumerate(partial(model, *run_args, **run_kwargs))
        with quietly(), pyro.poutine.trace(param_only=True) as params:
            self.sites = Layout.traced(own, ()).sites
        latents = {
            n: s for n, s in self.sites.items() if not (s["is_observed"] or n in self.samples)
        }
        for name, site in latents.items():
            if not site["fn"].has_enumerate_support:
                raise ValueError(f"The run kept no draws of {name!r}. Run it without save_params.")
        # Leaving a row out is only simulated rightly if the chain holds all that was fitted to it.
        self.is_complete = not (latents or params.trace.nodes)
        if data is not None:
            self.model = config_enumerate(self._with_other_arguments(run, model, data))

    def _with_other_arguments(self, run: MCMC, model: Any, data: Rows) -> Any:
        args, kwargs = arguments(data)
        parameters = inspect.signature(model).parameters.values()
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        run_args, run_kwargs = private.arguments_of_run(run)
        own = dict(enumerate(run_args)) | run_kwargs  # by position, where there is no name
        own = {names[key] if key in range(len(names)) else key: value for key, value in own.items()}
        replaced = {*names[: len(args)], *range(len(args)), *kwargs}
        rows = {*row_counts([own[key] for key in own.keys() & replaced]).values()}
        kept = {key: value for key, value in own.items() if key not in replaced}
        for key, value in kept.items():
            if any(has_data(site) and site["value"] is value for site in self.sites.values()):
                kept[key] = None if rows & {*row_counts(value).values()} else value
            elif rows & {*row_counts(value).values()}:
                raise ValueError(
                    f"The run's argument {key!r} has an entry for each of its own rows. Pass it "
                    "in X too, for the new ones."
                )
        last = [kept.pop(key) for key in [*kept] if isinstance(key, int)]
        return lambda *args, **kwargs: model(*args, *last, **kept, **kwargs)

    def guide(self, *args: Any, **kwargs: Any) -> None:
        turn = next(self.turns, None)
        turn = int(torch.randint(self.count, ())) if turn is None else turn
        for name, values in self.samples.items():
            pyro.sample(name, Delta(values[turn], event_dim=self.sites[name]["fn"].event_dim))

    def in_order(self, held_out: HeldOut, groups: set[str], rows: Any = None) -> dict[str, Sites]:
        """``groups`` for each of the run's draws, with the chains one after another."""
        sampler = Sampler(held_out, groups, are_new=True)
        self.turns = iter(range(self.count))
        return sampler.sample(self.count, rows)


def own_groups(run: MCMC, groups: set[str], num_prior: int) -> dict[str, Sites]:
    """Those of ``groups`` that a run has for its own data."""
    samples, found = _samples(run), {}
    if "divergences" in (private.diagnostics_of_run(run)[0] or {}):
        diverging = np.zeros((run.num_chains, run.num_samples), bool)
        for chain, report in enumerate(private.diagnostics_of_run(run)):
            diverging[chain, report["divergences"]] = True
        found["sample_stats"] = {"diverging": Site(diverging.ravel(), [])}
    if getattr(run.kernel, "model", None) is None:  # it was given a potential
        dims = {n: [f"{n}_dim_{k}" for k in range(v.dim() - 1)] for n, v in samples.items()}
        return found | {
            "posterior": {n: Site(v.numpy(force=True), dims[n]) for n, v in samples.items()}
        }
    program = ChainProgram(run, None)
    held_out = predictor(program, (), False, plate=())
    prior = {name for name in groups if name.startswith("prior")}
    unavailable = {"predictions"} if program.is_complete else {"predictions", "log_likelihood"}
    found |= program.in_order(held_out, groups - prior - unavailable)
    return found | (Sampler(held_out, prior).sample(num_prior) if prior else {})


def _samples(run: MCMC) -> dict[str, torch.Tensor]:
    if getattr(run, "_samples", None) is None:
        raise ValueError("The MCMC has not been run. Call its run() first.")
    return run.get_samples()
