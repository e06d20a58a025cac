"""Whether a program may be called on a part of its rows."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from pyro.infer.autoguide import AutoCallable, AutoGuideList

from pyroflow.core.modes import is_predicting
from pyroflow.core.rows import Rows, count_rows
from pyroflow.processes.referencing import ReferenceModel
from pyroflow.programs.autoguides import autoguides_in, creates_plates
from pyroflow.programs.exchangeability import order_dependent_sites, traced_with_weights
from pyroflow.programs.feeding import Batches
from pyroflow.programs.layout import (
    Layout,
    PlateNames,
    growing_plates,
    quietly,
    traced_twice,
)
from pyroflow.programs.program import Program, modules_of
from pyroflow.programs.sites import is_data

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
            fewer, layout = traced_twice(program.model, batch, reach=True)
        layout = _with_row_plates(fewer, layout, plate)
        scaled = _is_scaled(fewer, layout)
        _check_autoguides(program.guide, layout, batch)
        functions = [program.model]
        if layout.has_latents and not autoguides_in(program.guide):
            functions.append(program.guide)
            if not _is_told_its_rows(layout):
                with _on_a_batch():  # it fails if it has a parameter for each row
                    _check_none_subsamples(traced_twice(program.guide, batch, reach=True)[1])
        # With subsample=, or with a DataLoader, the user has said that rows can be taken apart.
        is_vouched_for = batches.loader is not None or _is_told_its_rows(layout)
        for function in functions:
            must_try = function is program.model and not is_vouched_for
            if must_try or _may_have_row_weights(function, layout, batch):
                _check_exchangeable(function, layout, batch)
    return layout, scaled


@contextmanager
def _on_a_batch() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise NeedsAllRows("the program does not run on a part of the rows") from error


def _is_told_its_rows(layout: Layout) -> bool:
    return all(layout.plates[name].is_given for name in layout.row_plates)


def _with_row_plates(fewer: Layout, layout: Layout, plate: PlateNames) -> Layout:
    plates = dict(layout.plates)
    for name in (growing := growing_plates(fewer, layout)):
        # With subsample_size=len(x), the caller supplies the batch and the plate only scales it.
        if (own := plates[name]).subsamples and own.full_size == fewer.plates[name].full_size:
            plates[name] = own._replace(subsamples=False, given=torch.arange(own.size))
    layout = replace(layout, plates=plates).over(growing)
    _check_none_subsamples(layout)
    if plate is not None and set(layout.over(plate).row_plates) != set(layout.row_plates):
        raise NeedsAllRows(f"plate {plate!r} is not the one that follows the rows. Drop plate")
    if not layout.row_plates or any(
        name not in fewer.sites or site["value"].shape != fewer.sites[name]["value"].shape
        for name, site in layout.sites.items()
        if is_data(site) and not layout.row_plate(site)
    ):
        raise NeedsAllRows("no plate that follows the rows holds all that is observed. Add one")
    return layout


def _is_scaled(fewer: Layout, layout: Layout) -> bool:
    def weight(of: Layout, site: Any, plate: str) -> float:
        return float(torch.as_tensor(site["scale"]).double().sum()) * of.plates[plate].size

    def stands_for_all(plate: str) -> bool:
        if layout.plates[plate].full_size == fewer.plates[plate].full_size:
            return True
        inside = [n for n, site in layout.sites.items() if layout.row_plate(site) == plate]
        pairs = (
            [weight(of, of.sites[n], plate) for of in (fewer, layout)]
            for n in inside
            if n in fewer.sites
        )
        return all(math.isclose(*pair, rel_tol=1e-5) for pair in pairs)  # by poutine.scale

    sized = [*map(stands_for_all, layout.row_plates)]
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


def _check_autoguides(guide: Any, layout: Layout, batch: Rows) -> None:
    """They are not run here, since the first call fixes their shapes."""
    given = [layout.plates[name].given for name in layout.row_plates]
    # The layout's last row repeats its first. Indices that come with the data do so too.
    if creates_plates(guide) and all(i is not None and bool((i[0] == i[-1]).all()) for i in given):
        return
    for part in autoguides_in(guide):
        if isinstance(part, AutoGuideList | AutoCallable):
            continue
        sites = Layout.traced(part.model, batch).sites.items()
        local = [n for n, s in sites if not s["is_observed"] and layout.row_plate(s)]
        if local and not (is_predicting() and vars(part).get("amortized_plates")):
            raise NeedsAllRows(
                f"the autoguide has parameters for each row at {local}, and cannot tell which rows "
                "a batch holds. Pass the rows' indices as data, and give it create_plates"
            )


def _may_have_row_weights(function: Any, layout: Layout, batch: Rows) -> bool:
    plate = layout.plates[layout.row_plates[0]]
    if plate.full_size == plate.size:
        return False
    with _on_a_batch():
        weights = traced_with_weights(function, batch)[1]
    ours = {
        w
        for m in modules_of([function])
        for part in m.modules()
        if isinstance(part, ReferenceModel)
        for w in part.parameters()
    }
    return any(plate.full_size in weight.shape for weight in weights if weight not in ours)


def _check_exchangeable(function: Any, layout: Layout, batch: Rows) -> None:
    with _on_a_batch():
        sites = order_dependent_sites(
            function, layout, batch, count_rows("data", batch), halved=True
        )
    if sites:
        raise NeedsAllRows(
            f"a row's density at {sites} depends on other rows, or on its place among them. Pass "
            "lags, times and the rows' indices as data"
        )
