"""Whether a program can be trained in minibatches, and how many a run has."""

import math
from dataclasses import dataclass
from operator import length_hint

from pyro.infer.autoguide import AutoCallable, AutoGuide, AutoGuideList, AutoMessenger

from pyroflow.checks import check_count
from pyroflow.modes import forked
from pyroflow.rows import Rows
from pyroflow.training.feeding import Batches
from pyroflow.training.layout import Layout, few_row_traces, quietly, sample_sites
from pyroflow.training.programs import Program, trace

DEFAULT_BATCH_SIZE = 128


@dataclass(frozen=True)
class Schedule:
    """The course of a run.

    Attributes:
        steps: In an epoch; 0 for a stream of unknown length.
        scaled: Whether each loss stands for all the rows.
        shard: This process's rank, and the number of processes.
        copied: Whether every process has all of each batch.
    """

    steps: int
    scaled: bool
    epochs: int
    validate_every: int
    patience: int
    shard: tuple[int, int]
    copied: bool

    def done(self, epoch: int, batches: int) -> float:
        """The share of the run that is over."""
        return (epoch - 1 + (min(1, batches / self.steps) if self.steps else 0)) / self.epochs


def plan_epoch(program: Program, batches: Batches, batch_size: int | None) -> tuple[int, bool]:
    """The steps in an epoch (0 for a stream), and whether each loss stands for all the rows."""
    rows, loader = batches.rows, batches.loader
    if batch_size is not None:
        check_count("batch_size", batch_size)
        if loader is not None:
            raise ValueError(f"batch_size is {batch_size}, but a DataLoader has its own. Drop it.")
    size = batch_size or DEFAULT_BATCH_SIZE
    steps = length_hint(loader) if loader is not None else math.ceil((rows or 0) / size)
    whole = rows if steps == 1 and not batches.sharded else None
    with forked():
        if (batch := next(batches.in_order(whole or 3), None)) is None:
            raise ValueError("data has no rows. Pass at least one.")
    if whole:
        with quietly():
            sites = sample_sites(trace(program.model, batch)).values()
        for frame in (frame for site in sites for frame in site["cond_indep_stack"]):
            if frame.size == rows:
                _check_size(frame.name, frame.full_size, rows)
        return 1, True

    layout = Layout.of(program.model, batch)
    for name, declared in layout.row_plates.items():
        _check_size(name, declared, rows)
    if (obstacle := _obstacle(program, layout, batch)) is None:
        scaled = all(layout.row_plates.values())
        if layout.has_latents and not scaled:  # fails on a guide with a parameter for each row
            few_row_traces(program.guide, batch)
        return steps, scaled
    if batch_size is None and loader is None:
        return 1, True
    raise ValueError(
        f"Minibatches would give a wrong posterior: {obstacle}. Or pass tensors and leave out "
        "batch_size, to train on all rows at once."
    )


def _obstacle(program: Program, layout: Layout, batch: Rows) -> str | None:
    """Why minibatches will not do, and the remedy; None if they will."""
    if not layout.row_plates or layout.unplated:
        return "the model has no plate around all that it observes. Add one"
    if names := _row_latents_of_autoguide(program.guide, layout, batch):
        return (
            f"the autoguide has parameters for each row at {names}, and cannot tell which rows a "
            "batch holds. Pass the rows' indices as data, and give it create_plates"
        )
    outside = [
        name
        for name, site in layout.sites.items()
        if layout.row_dim(site) is None and not site["infer"].get("_deterministic")
    ]
    sized = layout.row_plates.values()
    if not all(sized) and (outside or any(sized)):
        return (
            f"the plate's size is the batch's, which underweights the data against {outside}. Give "
            'it the size of the data, as in pyro.plate("data", N, subsample=torch.arange(len(x)))'
        )
    return None


def _row_latents_of_autoguide(guide: object, layout: Layout, batch: Rows) -> list[str]:
    if not isinstance(guide, AutoGuide | AutoMessenger) or getattr(guide, "create_plates", None):
        return []
    parts = (part for part in guide.modules() if isinstance(part, AutoGuide | AutoMessenger))
    return [
        name
        for part in parts
        if not isinstance(part, AutoGuideList | AutoCallable)
        for name, site in sample_sites(few_row_traces(part.model, batch)[0]).items()
        if not site["is_observed"] and layout.row_dim(site)
    ]


def _check_size(plate: str, declared: int | None, rows: int | None) -> None:
    if declared is not None and rows is not None and declared != rows:
        raise ValueError(
            f"Plate {plate!r} stands for {declared} rows, but data has {rows}. Set its size (an "
            f"FNP's or FP-VAE's num_data) to {rows}."
        )
