"""Whether a program may be called on a part of its rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoCallable, AutoGuide, AutoGuideList, AutoMessenger
from torch import Tensor
from torch.nn.parameter import is_lazy

from pyroflow.checks import trusting
from pyroflow.flows.distribution import FlowDistribution
from pyroflow.flows.matching import innermost, with_flow_as
from pyroflow.modes import forked, is_predicting
from pyroflow.pending import Pending
from pyroflow.rows import Rows, count_rows, take_rows
from pyroflow.store import snapshot
from pyroflow.training.feeding import Batches
from pyroflow.training.layout import (
    Layout,
    PlateNames,
    Unsolved,
    growing_plates,
    quietly,
    traced_twice,
)
from pyroflow.training.programs import Program, modules_of
from pyroflow.training.sites import has_data, is_data

TRIAL_ROWS = 128


class NeedsAllRows(Exception):
    """The program's result would change. The message gives the reason and a remedy."""


def minibatch_layout(
    program: Program, batches: Batches, size: int, plate: PlateNames
) -> tuple[Layout, bool]:
    """The layout of a call on one batch, and whether its plate stands for all the rows.

    Raises:
        NeedsAllRows: If calls on batches do not add up to the call on all the rows.
    """
    if not batches.are_rows:
        raise NeedsAllRows("the data's parts differ in length. Pass one entry for each row")
    batch = batches.first(min(size, TRIAL_ROWS))
    with quietly():
        with _on_a_batch():
            fewer, layout = traced_twice(program.model, batch)
        layout = layout.over(growing_plates(fewer, layout))
        _check_plates(fewer, layout, plate)
        scaled = _is_scaled(fewer, layout)
        _check_guide(program.guide, layout, batch)
    # With subsample=, or with a DataLoader, the user has said that rows can be taken apart.
    if batches.loader is None and not _is_told_its_rows(layout):
        _check_rows_are_independent(program, layout, batch)
    return layout, scaled


@contextmanager
def _on_a_batch() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise NeedsAllRows("the program does not run on a part of the rows") from error


def _is_told_its_rows(layout: Layout) -> bool:
    return all(layout.plates[name].is_given for name in layout.row_plates)


def _check_plates(fewer: Layout, layout: Layout, plate: PlateNames) -> None:
    _check_none_subsamples(layout)
    if plate is not None and set(layout.over(plate).row_plates) != set(layout.row_plates):
        raise NeedsAllRows(f"plate {plate!r} is not the one that follows the rows. Drop plate")
    if not layout.row_plates or any(
        name not in fewer.sites or site["value"].shape != fewer.sites[name]["value"].shape
        for name, site in layout.sites.items()
        if is_data(site) and not layout.row_plate(site)
    ):
        raise NeedsAllRows("no plate that follows the rows holds all that is observed. Add one")


def _is_scaled(fewer: Layout, layout: Layout) -> bool:
    sized = [layout.plates[n].full_size == fewer.plates[n].full_size for n in layout.row_plates]
    if all(sized) or (is_predicting() and _is_told_its_rows(layout)):  # predictions have no scale
        return True
    shared = [
        name
        for name, site in layout.sites.items()
        if not (layout.row_plate(site) or site["infer"].get("_deterministic"))
    ]
    if shared or any(sized):
        raise NeedsAllRows(
            f"the plate's size is the batch's, which underweights the data against {shared}. Give "
            'it the size of the data, as in pyro.plate("data", N, subsample=torch.arange(len(x)))'
        )
    return False


def _check_none_subsamples(layout: Layout) -> None:
    if names := [name for name, plate in layout.plates.items() if plate.subsamples]:
        raise NeedsAllRows(f"plate {names[0]!r} draws batches of its own. Set its subsample_size")


def _check_guide(guide: Any, layout: Layout, batch: Rows) -> None:
    """An autoguide is not run here, since its first call fixes its shapes."""
    automatic = [
        part
        for holder in modules_of([guide])
        for part in holder.modules()
        if isinstance(part, AutoGuide | AutoMessenger)
    ]
    if _is_told_its_rows(layout) and any(getattr(part, "create_plates", 0) for part in automatic):
        return
    for part in automatic:
        if isinstance(part, AutoGuideList | AutoCallable):
            continue
        sites = Layout.traced(part.model, batch).sites.items()
        amortized = getattr(part, "amortized_plates", ())
        local = [n for n, s in sites if not s["is_observed"] and layout.row_plate(s)]
        if local and not (is_predicting() and amortized):
            raise NeedsAllRows(
                f"the autoguide has parameters for each row at {local}, and cannot tell which rows "
                "a batch holds. Pass the rows' indices as data, and give it create_plates"
            )
    if layout.has_latents and not automatic and not _is_told_its_rows(layout):
        with _on_a_batch():  # it fails if it has a parameter for each row
            guided = traced_twice(guide, batch)[1]
        _check_none_subsamples(guided)


def _check_rows_are_independent(program: Program, layout: Layout, batch: Rows) -> None:
    """Replace every second row by the first, and see if the others notice, as in a series."""
    index = torch.arange(count_rows("data", batch))
    altered = take_rows(batch, index.where(index % 2 == 0, 0))

    def densities(data: Rows) -> dict[str, Tensor]:
        with forked(0):
            sites = Layout.traced(poutine.condition(program.model, latents), data).sites
        return {
            name: _cheap_log_prob(site).movedim(dim, 0)[::2]
            for name, site in sites.items()
            if (dim := layout.row_dim(site)) and (has_data(site) or name in latents)
        }

    with quietly(), pyro.validation_enabled(False), trusting(), _on_a_batch():
        with poutine.trace(param_only=True) as params:
            sites = Layout.traced(program.model, batch).sites
        latents = {name: site["value"] for name, site in sites.items() if not site["is_observed"]}
        stored = snapshot()
        weights = [stored[name] for name in params.trace.nodes if name in stored]
        weights += [w for module in modules_of(program.parts) for w in module.parameters()]
        # A weight that is still 0 would hide what it multiplies.
        with Pending({w: w + 0.5 for w in weights if not (is_lazy(w) or w.any())}).applied():
            first, again, changed = map(densities, (batch, batch, altered))
    if affected := [
        name
        for name, usual in first.items()
        if usual.allclose(again[name], 0, 0, True)  # or it has noise or a state of its own
        and not usual.allclose(changed[name], 1e-4, 1e-5, True)
    ]:
        raise NeedsAllRows(
            f"a row's density at {affected} depends on other rows. Pass lags and the like as data"
        )


def _cheap_log_prob(site: Any) -> Tensor:
    is_flow = isinstance(innermost(site["fn"]), FlowDistribution)
    return (with_flow_as(Unsolved, site["fn"]) if is_flow else site["fn"]).log_prob(site["value"])
