"""The batches and steps of a run."""

import math
from dataclasses import dataclass
from operator import length_hint
from typing import NamedTuple

from pyroflow.core.checks import check_count
from pyroflow.core.rows import Rows, dimension_sizes, row_counts
from pyroflow.programs.autoguides import check_can_subsample
from pyroflow.programs.feeding import Batches
from pyroflow.programs.layout import Layout, PlateNames, quietly
from pyroflow.programs.minibatches import NeedsAllRows, minibatch_layout
from pyroflow.programs.program import Program
from pyroflow.training.progress import Progress

DEFAULT_BATCH_SIZE = 128


@dataclass(frozen=True)
class Schedule:
    """The course of a run.

    Attributes:
        steps: In an epoch; 0 for a stream of unknown length.
        scaled: Whether each loss stands for all the rows.
        whole: Whether every step, in every process, is given all the rows.
        epochs: Those over which the learning rate falls.
        last_epoch: The one after which the run ends at the latest.
    """

    steps: int
    scaled: bool
    whole: bool
    epochs: int
    last_epoch: int
    validate_every: int
    patience: int

    def done(self, progress: Progress) -> float:
        """The share of the learning rate's course that is over."""
        within = min(1, progress.batches / self.steps) if self.steps else 0
        return (progress.epoch - 1 + within) / self.epochs

    def validates(self, progress: Progress) -> bool:
        return progress.epoch % self.validate_every == 0 or progress.epoch == self.last_epoch

    def is_over(self, progress: Progress) -> bool:
        return progress.epoch > self.last_epoch or progress.checks_since_best >= self.patience


class Epoch(NamedTuple):
    """The layouts of a step's model and guide, and the first attributes of a :class:`Schedule`."""

    layouts: list[Layout]
    steps: int
    scaled: bool
    whole: bool


def plan_epoch(
    program: Program, batches: Batches, batch_size: int | None, plate: PlateNames
) -> Epoch:
    """Minibatches where they leave the posterior as it is, and otherwise all the rows."""
    rows, loader = batches.rows, batches.loader
    if batch_size is not None:
        check_count("batch_size", batch_size)
        if loader is not None:
            raise ValueError(f"batch_size is {batch_size}, but a DataLoader has its own. Drop it.")
    size = batch_size or DEFAULT_BATCH_SIZE
    steps = length_hint(loader) if loader is not None else math.ceil((rows or 0) / size)
    if steps == 1 and not batches.sharded:
        return _on_all_rows(program, batches, plate)
    try:
        layout, scaled = minibatch_layout(program, batches, size, plate)
    except NeedsAllRows as reason:
        obstacle = reason
    else:
        if scaled and rows is not None:
            _check_sizes(layout, rows, {rows})
        return Epoch(_with_guide(program, layout, batches.first(size)), steps, scaled, False)
    if batch_size is None and loader is None:
        return _on_all_rows(program, batches, plate)
    if (error := obstacle.__cause__) is None:
        raise ValueError(
            f"Minibatches would give a wrong posterior: {obstacle}. Or pass tensors and leave out "
            "batch_size, to train on all rows at once."
        )
    error.add_note(
        "This came from a call on one batch. A program that needs the whole data set can be "
        "fitted with batch_size set to the number of rows, or left out."
    )
    raise error


def _on_all_rows(program: Program, batches: Batches, plate: PlateNames) -> Epoch:
    """A program that subsamples takes as many steps for an epoch as it needs to see every row."""
    layout = Layout.of(program.model, data := batches.first(), plate)
    if lengths := {*row_counts(data).values()}:
        # A plate that subsamples may index any dimension of the data.
        subsamples = any(layout.plates[name].subsamples for name in layout.row_plates)
        rows = batches.rows or max(lengths)
        _check_sizes(layout, rows, dimension_sizes(data) if subsamples else {rows, *lengths})
    layouts = _with_guide(program, layout, data)
    plates = (plate for each in layouts for plate in each.plates.values() if plate.subsamples)
    passes = (math.ceil(plate.full_size / plate.size) for plate in plates)
    return Epoch(layouts, max(passes, default=1), True, True)


def _with_guide(program: Program, model: Layout, batch: Rows) -> list[Layout]:
    if not model.has_latents:
        return [model]
    with quietly():
        guide = Layout.traced(program.guide, batch)
    check_can_subsample(program.guide)
    return [model, guide]


def _check_sizes(layout: Layout, rows: int, allowed: set[int]) -> None:
    for name in layout.row_plates:
        plate = layout.plates[name]
        if (plate.is_given or plate.subsamples) and plate.full_size not in allowed:
            raise ValueError(
                f"Plate {name!r} stands for {plate.full_size} rows, but data has {rows}. Set its "
                f"size (an FNP's or FP-VAE's num_data) to {rows}."
            )
