"""Which of a model's plates runs over the rows of its data, read from a trace of its call."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyroflow.core.modes import evaluating_all, forked
from pyroflow.core.rows import Rows, count_rows, dimension_sizes, row_counts, take_rows
from pyroflow.core.store import forget
from pyroflow.flows.distribution import FlowDistribution
from pyroflow.flows.matching import innermost, with_flow_as
from pyroflow.programs.program import trace
from pyroflow.programs.sites import (
    batch_shape,
    has_data,
    is_data,
    is_derived,
    plate_dims,
    sample_sites,
)

DRAWS = "pyroflow_draws"  # the plate that holds draws side by side

PlateNames: TypeAlias = str | Sequence[str] | None


class Plate(NamedTuple):
    """A plate in one call.

    Attributes:
        dim: ``None`` if it is looped over.
        size: The number of its items in this call.
        full_size: The number that they stand for.
        subsamples: Whether it draws its own items, having a ``subsample_size``.
        given: What it is told that its items are, by ``subsample=``.
    """

    dim: int | None
    size: int
    full_size: int
    subsamples: bool
    given: Any

    @property
    def is_given(self) -> bool:
        return self.given is not None

    @property
    def length(self) -> int:
        """The number of its items in the call's data."""
        return self.full_size if self.subsamples else self.size


@dataclass(frozen=True)
class Layout:
    """The sites and plates of one call.

    Attributes:
        row_plates: The plates over the rows. The latents inside are each row's own.
        candidates: The plates that may be, where the call leaves a choice.
    """

    sites: dict[str, Any]
    plates: dict[str, Plate]
    row_plates: tuple[str, ...] = ()
    candidates: tuple[str, ...] = ()

    @classmethod
    def traced(cls, function: Callable[..., Any], batch: Rows, reach: bool = False) -> "Layout":
        """With no plate over the rows yet. Call it inside :func:`quietly`.

        A plate that subsamples takes the first rows, or with ``reach``, the last of its own size.
        """
        with _ForShapes(None if reach else min(row_counts(batch).values(), default=0)) as found:
            sites = sample_sites(trace(function, batch))
        plates = {}
        for site in sites.values():
            for name, dim, size, _, full_size in site["cond_indep_stack"]:
                if size < 0:  # a plate with no size takes that of its sites
                    size = full_size = (*[1] * -dim, *batch_shape(site))[dim]
                flags = name in found.subsampling, found.given.get(name)
                plates[name] = Plate(dim, int(size), int(full_size or size), *flags)
        return cls(sites, plates)

    @classmethod
    def of(cls, model: Callable[..., Any], batch: Rows, plate: PlateNames = None) -> "Layout":
        """Of the call on all of ``batch``. Its plate over the rows is as long as they are."""
        counts = row_counts(batch)
        try:
            with quietly():
                layout = cls.traced(model, batch)
        except Exception as error:
            if len(set(counts.values())) > 1:
                error.add_note(f"The numbers of rows differ, if that is the cause: {counts}.")
            raise
        if plate is not None:
            return layout.over(plate)
        plates, observing, sizes = layout.plates, layout.observing_plates, dimension_sizes(batch)
        names = [name for name, found in plates.items() if found.length in counts.values()]
        # Made for the training rows, a plate that subsamples may be longer than these.
        names += [n for n in observing if plates[n].subsamples and plates[n].length not in sizes]
        others = [n for n in observing if n not in names and plates[n].length in sizes]
        if len(names + others) > 1:
            with suppress(Exception), quietly():  # a model may only run on all of its data
                growing = growing_plates(*traced_twice(model, batch, reach=False))
                if {*growing} & {*observing} or (growing and not {*names} & {*observing}):
                    return layout.over(growing)
        names = [name for name in names + others if name in observing] or names or observing
        names = [name for name in names if layout.plates[name].dim] or names
        return layout.over(names) if len(names) == 1 else replace(layout, candidates=tuple(names))

    def over(self, plate: PlateNames) -> "Layout":
        names = (plate,) if isinstance(plate, str) else tuple(plate or ())
        if not set(names) <= set(self.plates):
            raise ValueError(f"plate is {plate!r}. Name one of the model's: {list(self.plates)}.")
        if len({self.plates[name].length for name in names}) > 1:
            raise ValueError(f"plate is {plate!r}, whose sizes differ. Name one of them.")
        return replace(self, row_plates=names, candidates=())

    def plate_dims(self, site: Any) -> dict[str, int | None]:
        """The model's plates around ``site``, which a guide may leave out or name otherwise."""
        dims = plate_dims(self.sites.get(site["name"], site))
        return {name: dim for name, dim in dims.items() if name != DRAWS}

    def row_plate(self, site: Any) -> str | None:
        """The plate over the rows that ``site`` lies in, if any."""
        inside = self.plate_dims(site)
        return next((name for name in self.row_plates if name in inside), None)

    def row_dim(self, site: Any) -> int | None:
        """The batch dimension of ``site`` that runs over the rows, if it has one."""
        return None if (name := self.row_plate(site)) is None else self.plates[name].dim

    @property
    def observing_plates(self) -> list[str]:
        observed = (site for site in self.sites.values() if is_data(site) and not is_derived(site))
        return [*dict.fromkeys(name for site in observed for name in plate_dims(site))]

    @property
    def depth(self) -> int:
        """How many batch dimensions the model takes."""
        loose = (site for site in self.sites.values() if has_data(site) and not plate_dims(site))
        dims = (-plate.dim for plate in self.plates.values() if plate.dim)
        return max((*dims, *(len(batch_shape(site)) for site in loose)), default=0)

    @property
    def has_latents(self) -> bool:
        return any(not site["is_observed"] for site in self.sites.values())

    def entries(self, rows: int, names: Iterable[str] | None = None) -> int:
        """The number of values in a call on so many rows, at these sites or all."""
        total = 0
        for site in map(self.sites.__getitem__, self.sites if names is None else names):
            name, size = self.row_plate(site), site["value"].numel()
            total += size * rows // self.plates[name].size if name and self.row_dim(site) else size
        return total


def traced_twice(
    function: Callable[..., Any], batch: Rows, *, reach: bool
) -> tuple[Layout, Layout]:
    """On one row less than ``batch`` has, and with the first row again in its place.

    That adds no group, so a plate over the groups that occur does not grow as well.
    """
    rows = max(1, count_rows("data", batch) - 1)
    fewer, more = (take_rows(batch, torch.arange(count) % rows) for count in (rows, rows + 1))
    return Layout.traced(function, fewer, reach), Layout.traced(function, more, reach)


def growing_plates(fewer: Layout, more: Layout) -> list[str]:
    """Those that gain an item with the added row."""
    return [
        name
        for name, plate in more.plates.items()
        if plate.dim
        and (before := fewer.plates.get(name))
        and 1 in (plate.size - before.size, plate.length - before.length)
    ]


@contextmanager
def quietly() -> Iterator[None]:
    """Run a program only to look at it, leaving no mark on weights, store or generators."""
    store = pyro.get_param_store()
    with forked(), torch.no_grad(), poutine.block(), evaluating_all():
        before = set(store)
        try:
            yield
        finally:
            forget(set(store) - before)


class Unsolved(FlowDistribution):
    """A flow's shapes, and a stand-in for its density that depends on the same values."""

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self._to_points(self._noise(sample_shape), 1.0)

    def log_prob(self, value: Tensor) -> Tensor:
        total = value.flatten(value.dim() - self.event_dim).sum(-1) if self.event_dim else value
        if self.context is None:
            return total
        return total + self.context.flatten(-len(self.flow.context_shape or ())).sum(-1)


class _ForShapes(Messenger):
    """Notes how plates get their items. Those that subsample stay within ``rows``, if given."""

    def __init__(self, rows: int | None) -> None:
        super().__init__()
        self.rows = rows
        self.subsampling: set[str] = set()
        self.given: dict[str, Any] = {}

    def _pyro_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg):
            if msg["value"] is None and isinstance(innermost(msg["fn"]), FlowDistribution):
                msg["value"] = with_flow_as(Unsolved, msg["fn"]).sample()
        elif msg["value"] is not None:
            self.given[msg["name"]] = msg["value"]
        elif (plate := msg["fn"]).subsample_size is not None:
            self.subsampling.add(msg["name"])
            indices = torch.arange(plate.subsample_size, device=plate.device)
            indices = -1 - indices if self.rows is None else indices
            msg["value"] = indices % min(plate.size, self.rows or plate.size)
