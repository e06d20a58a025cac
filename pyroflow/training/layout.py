"""Which of a model's plates and sites belong to the rows of its data."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from pyroflow.flows.distribution import FlowDistribution
from pyroflow.flows.matching import innermost, with_flow_as
from pyroflow.modes import evaluating_all, forked
from pyroflow.rows import Rows, count_rows, take_rows
from pyroflow.store import forget
from pyroflow.training.programs import trace


@dataclass(frozen=True)
class Layout:
    """Found by running the model on two rows and on three: what grows belongs to the rows.

    Comparing a plate's size with the batch's would go wrong whenever another plate had as many.
    """

    row_plates: dict[str, int | None]  # each one's declared size; None if that follows the batch
    sites: dict[str, Any]  # on two rows
    unplated: list[str]  # observed sites that grow with the rows, outside any plate over them

    @classmethod
    def of(cls, model: Callable[..., Any], batch: Rows) -> "Layout":
        two, three = few_row_traces(model, batch)
        frames, others = (_frames(sample_sites(found)) for found in (two, three))
        row_plates = {
            name: frame.full_size if frame.full_size == others[name].full_size else None
            for name, frame in frames.items()
            if name in others and (frame.size, others[name].size) == (2, 3)
        }
        sites = sample_sites(two)
        unplated = [
            name
            for name, site in sample_sites(three).items()
            if is_data(site)
            and not any(frame.name in row_plates for frame in site["cond_indep_stack"])
            and (name not in sites or site["value"].shape != sites[name]["value"].shape)
        ]
        return cls(row_plates, sites, unplated)

    def row_dim(self, site: Any) -> int | None:
        """The batch dimension of ``site`` that runs over the rows, if it has one."""
        return next((f.dim for f in site["cond_indep_stack"] if f.name in self.row_plates), None)

    @property
    def depth(self) -> int:
        """How many batch dimensions the model's plates take."""
        return max((-frame.dim for frame in _frames(self.sites).values()), default=0)

    @property
    def has_latents(self) -> bool:
        return any(not site["is_observed"] for site in self.sites.values())

    def entries(self, rows: int, names: Iterable[str] | None = None) -> int:
        """The number of values in one trace on so many rows, at these sites or all."""
        return sum(
            site["value"].numel() * (2 if self.row_dim(site) is None else rows) // 2
            for site in map(self.sites.__getitem__, self.sites if names is None else names)
        )

    def check_rows_are_plated(self) -> None:
        """Raise unless every observation of the data can be told apart by row."""
        observed = (is_data(site) and self.row_dim(site) for site in self.sites.values())
        if self.unplated or not any(observed):
            fault = f"observes {self.unplated} outside" if self.unplated else "observes nothing in"
            raise ValueError(
                f"The model {fault} a plate over the rows of the data. Pass the targets too, and "
                'observe them inside pyro.plate("data", len(x)).'
            )


def few_row_traces(function: Callable[..., Any], batch: Rows) -> list[Trace]:
    """Traces on two rows and on three, which leave no mark on weights, store or generators."""
    # The third row repeats the first, so that a plate over the groups seen does not grow too.
    rows = min(2, count_rows("data", batch))
    with quietly(), _FlowsUnsolved():
        try:
            return [trace(function, take_rows(batch, torch.arange(n) % rows)) for n in (2, 3)]
        except Exception as error:
            error.add_note(
                "This came from running the program on a few rows, to find its plate over them. "
                "Pass all that has rows as data, and leave subsampling to the caller: no "
                "subsample_size. A program that only runs on the whole data set can be fitted "
                "with batch_size set to the number of rows, and no validation."
            )
            raise


@contextmanager
def quietly() -> Iterator[None]:
    """Run a program only to look at it."""
    store = pyro.get_param_store()
    before = set(store)
    with forked(), torch.no_grad(), poutine.block(), evaluating_all():
        try:
            yield
        finally:
            forget(set(store) - before)


def sample_sites(found: Trace) -> dict[str, Any]:
    """The random variables of a trace, by name."""
    return {
        name: site
        for name, site in found.nodes.items()
        if site["type"] == "sample" and not site_is_subsample(site)
    }


def is_data(site: Any) -> bool:
    """Whether ``site`` is an observation, and not a ``pyro.deterministic``."""
    return site["is_observed"] and not site["infer"].get("_deterministic")


def _frames(sites: dict[str, Any]) -> dict[str, Any]:
    stacks = (site["cond_indep_stack"] for site in sites.values())
    return {frame.name: frame for stack in stacks for frame in stack if frame.vectorized}


class _Unsolved(FlowDistribution):
    def rsample(self, sample_shape: Any = ()) -> torch.Tensor:
        return self._to_points(self._noise(sample_shape), 1.0)


class _FlowsUnsolved(Messenger):
    """Only shapes matter here, so a latent flow takes a draw of its source."""

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is None and isinstance(innermost(msg["fn"]), FlowDistribution):
            msg["value"] = with_flow_as(_Unsolved, msg["fn"]).sample()
