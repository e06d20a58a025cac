"""Programs and MCMC runs as subjects of the diagnostics."""

import copy
import inspect
from collections.abc import Collection
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pyroflow.core.rows import Rows, map_rows, take_rows
from pyroflow.diagnostics.chains import ChainProgram, own_groups
from pyroflow.diagnostics.subject import (
    WEIGHED_ROWS,
    Masses,
    Subject,
    among,
    by_content,
    keys_of,
    moments_of,
)
from pyroflow.flows.distribution import FlowDistribution
from pyroflow.flows.matching import innermost
from pyroflow.processes.fpvae import FPVAE
from pyroflow.processes.observations import Observations
from pyroflow.processes.process import Connectivity, ReferenceProcess
from pyroflow.processes.residual.program import ResidualFNP
from pyroflow.processes.residual.student import StudentMixture
from pyroflow.programs.autoguides import with_training_plates
from pyroflow.programs.feeding import Batches
from pyroflow.programs.heldout import BLOCK_ROWS
from pyroflow.programs.likelihood import predictor
from pyroflow.programs.predictive import Sampler, Sites
from pyroflow.programs.program import Program, arguments
from pyroflow.programs.sites import has_data


class ProgramSubject(Subject):
    kept: Tensor | None = None  # the rows to look at, if the program needs all of them in a call

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if unknown := self.options.keys() - {"parallel", "plate"}:
            raise TypeError(f"A program takes no {sorted(unknown)}. Pass all its data as X.")
        data = self.X if self.y is None else (self.X, self.y)
        self.program = self._program(data)
        if isinstance(data, DataLoader):
            parts = Batches("X", data, Program.of(self.program)).in_order()
            data = map_rows(lambda *each: torch.cat(each), *parts)
        self._use(data)
        process = getattr(self.fitted, "process", self.fitted)
        self.process: Any = process if isinstance(process, ReferenceProcess | ResidualFNP) else None

    def _program(self, data: Rows) -> Any:
        return self.fitted

    def _use(self, data: Rows) -> None:
        options = (self.options.get(name) for name in ("parallel", "plate"))
        self.held_out = held_out = predictor(self.program, data, *options)
        self.rows, self.row_plates = (
            held_out.rows_in(held_out.batches.data),
            held_out.layout.row_plates,
        )

    def some(self, most: int) -> Self:
        part, batches, layout = copy.copy(self), self.held_out.batches, self.held_out.layout
        if not any(layout.plates[name].dim for name in self.row_plates):
            return self
        rows = self.held_out.rows_in(batches.data)
        if batches.are_rows and batches.rows == rows:
            keys = torch.cat([*map(keys_of, batches.in_order(BLOCK_ROWS))]).numpy()
        else:
            keys = np.arange(rows)
        chosen = torch.as_tensor(by_content(keys, most))
        part.index = (
            self.index[chosen.numpy()]
            if self.index is not None and len(self.index) == rows
            else None
        )
        if self.held_out.minibatch_layout is None:
            part.kept, part.rows = chosen, len(chosen)
        else:
            part._use(take_rows(batches.data, chosen))
        return part

    def log_density(self, num_samples: int) -> np.ndarray:
        scores, self.rise = self.held_out.log_likelihood(num_samples)
        return scores.cpu().double()[slice(None) if self.kept is None else self.kept].numpy()

    def masses(self) -> Masses | None:
        """Known if the data's families are stock ones, and all or none of them are discrete."""
        sites = (site for site in self.held_out.layout.sites.values() if has_data(site))
        discrete = {_is_discrete(innermost(site["fn"])) for site in sites}
        return Masses(*[*discrete] * 2) if discrete in ({True}, {False}) else None

    def targets(self) -> Sites:
        return ProgramSubject.groups(self, {"predictions"}, 1).get("predictions", {})

    def groups(self, names: Collection[str], num_samples: int) -> dict[str, Sites]:
        return Sampler(self.held_out, {*names} - {"log_likelihood"}).sample(num_samples, self.kept)

    def labels(self) -> dict[str, Any]:
        labels, table = super().labels(), self.X if self.y is None else self.y
        if isinstance(table, pd.DataFrame):
            for name, site in self.held_out.layout.sites.items():
                if site["is_observed"] and site["value"].shape[1:] == table.shape[1:]:
                    others = {*self.held_out.layout.plate_dims(site)} - {*self.row_plates}
                    labels[others.pop() if others else f"{name}_dim_0"] = table.columns
        return labels

    def unguided(self) -> list[str]:
        layout, guided = self.held_out.layout, self.held_out.guide_layout.sites
        latents = (name for name, site in layout.sites.items() if not site["is_observed"])
        return [n for n in latents if n not in guided and not layout.row_plate(layout.sites[n])]

    def log_weights(self, num_samples: int) -> Tensor | None:
        held_out = self.held_out
        if held_out.noisy or not held_out.has_sampled_latents:
            return None
        some = self.some(WEIGHED_ROWS)
        weights = some.held_out.log_weights(some.held_out.batches.first(), num_samples, some.kept)
        return weights.T.cpu()

    def own_latents(self, posterior: Sites) -> Any:
        if isinstance(self.process, ReferenceProcess) and not isinstance(self.process, FPVAE):
            loc, log_scale = self.process.encode(self._inputs()).z.cpu().chunk(2, -1)
            return loc.numpy(), (2 * log_scale).exp().numpy(), np.inf
        guided = self.held_out.guide_layout.sites
        return moments_of(
            [s for n, s in posterior.items() if n in guided and not guided[n]["is_observed"]]
        )

    def connectivity(self) -> Connectivity | None:
        if self.process is None or (
            isinstance(self.process, FPVAE) and self.process.calibration.done
        ):
            return None
        return self.process.connectivity(self._inputs())

    def among_references(self) -> Tensor | None:
        return None if self.process is None else among(self._inputs(), self.process.reference.rows)

    def flows(self) -> list[FlowDistribution]:
        inner = (innermost(site["fn"]) for site in self.held_out.layout.sites.values())
        return [d for d in inner if isinstance(d, FlowDistribution)]

    def _inputs(self) -> Any:
        args, kwargs = arguments(self.held_out.batches.first())
        if isinstance(self.process, FPVAE):
            return Observations(*args, **kwargs).packed
        return args[0] if args else kwargs["x"]


def _is_discrete(distribution: Any) -> bool | None:
    """A user's own family, or one that wraps another, may have masses among its densities."""
    if isinstance(distribution, FlowDistribution | StudentMixture):
        return False
    if not type(distribution).__module__.startswith(("torch.", "pyro.")):
        return None
    if distribution.support.is_discrete:
        return True
    parts = (part for name, part in vars(distribution).items() if not name.startswith("_"))
    return None if any(hasattr(part, "log_prob") for part in parts) else False


class ChainSubject(ProgramSubject):
    """An MCMC run and new rows. Each of the run's draws gives one of every group."""

    def _program(self, data: Rows) -> ChainProgram:
        self.chains = self.fitted.num_chains
        return ChainProgram(self.fitted, data)

    def draws(self, num_samples: int) -> int:
        return self.program.count

    def groups(self, names: Collection[str], num_samples: int) -> dict[str, Sites]:
        of_rows = {"posterior_predictive", "predictions"} & {*names}
        own = own_groups(self.fitted, {"posterior", "prior"} & {*names}, num_samples)
        return own | self.program.in_order(self.held_out, of_rows, self.kept)


class ChainAlone(Subject):
    """An MCMC run, with its own data."""

    def groups(self, names: Collection[str], num_samples: int) -> dict[str, Sites]:
        self.chains = self.fitted.num_chains
        return own_groups(self.fitted, {*names}, num_samples)


class GuideAlone(Subject):
    """A program with no data, of which only the guide can run."""

    def groups(self, names: Collection[str], num_samples: int) -> dict[str, Sites]:
        guide, remedy = Program.of(self.fitted).guide, "Pass the data as X."
        parameters = inspect.signature(guide).parameters.values()
        nothing = [None for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
        try:
            with with_training_plates(guide):
                held_out = predictor((guide, guide), nothing, self.options.get("parallel"), ())
        except Exception as error:
            raise TypeError(
                f"X is None, but the guide does not run without data. {remedy}"
            ) from error
        groups = Sampler(held_out, {"posterior"}).sample(num_samples)
        if not groups:
            raise TypeError(f"X is None, and the guide has no site to show without it. {remedy}")
        return groups
