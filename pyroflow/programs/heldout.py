"""A program as a predictor of given rows, and their importance weights."""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta
from torch import Tensor

from pyroflow.core.modes import TURN, evaluating_all, predicting
from pyroflow.core.rows import Rows, blocks, dimension_sizes, row_counts
from pyroflow.flows.distribution import FlowDistribution
from pyroflow.flows.matching import MatchedFlow, innermost
from pyroflow.programs.autoguides import check_can_subsample, with_training_plates
from pyroflow.programs.densities import RowDensities
from pyroflow.programs.exchangeability import order_dependent_sites
from pyroflow.programs.feeding import Batches, size_of
from pyroflow.programs.layout import DRAWS, Layout, PlateNames, quietly
from pyroflow.programs.minibatches import TRIAL_ROWS, NeedsAllRows, minibatch_layout
from pyroflow.programs.program import Program
from pyroflow.programs.sites import (
    batch_shape,
    has_data,
    is_data,
    is_enumerated,
    plate_dims,
    sample_sites,
)
from pyroflow.programs.sweeps import Sweep, length_in

BLOCK_ROWS = 512
BLOCK_ENTRIES = 2**21


class Estimate(NamedTuple):
    """Each row's score, and how much their mean rose between half of the draws and all."""

    scores: Tensor
    rise: float


class HeldOut:
    """A program as a predictor of the rows in ``batches``.

    Attributes:
        block: The most rows in a call; ``None`` if batches are passed as they are.
    """

    def __init__(self, program: Program, batches: Batches, plate: PlateNames = None) -> None:
        self.program, self.batches, self.plate = program, batches, plate
        is_large = batches.loader is not None or (batches.rows or 0) > BLOCK_ROWS
        if is_large and (layout := self.minibatch_layout) is not None:
            self.block: int | None = BLOCK_ROWS
        else:
            with predicting():
                self.block, layout = None, Layout.of(program.model, batches.first(), plate)
        self.layout = layout
        self._check_covers_rows()
        inner = [innermost(site["fn"]) for site in layout.sites.values()]
        self.noisy = any(
            isinstance(d, MatchedFlow) or d.flow.trace == "stochastic"
            for d in inner
            if isinstance(d, FlowDistribution)
        )

    @cached_property
    def minibatch_layout(self) -> Layout | None:
        """``None`` if the program cannot be called on some of the rows."""
        try:
            with predicting():
                return minibatch_layout(self.program, self.batches, BLOCK_ROWS, self.plate)[0]
        except NeedsAllRows:
            return None

    @cached_property
    def guide_layout(self) -> Layout:
        try:
            with predicting(), quietly(), with_training_plates(self.program.guide):
                layout = Layout.traced(self.program.guide, self.batches.first(self.block))
        except Exception as error:
            error.add_note(
                "This came from the guide. If its latents belong to the training rows, it cannot "
                "take others. An AutoNormal can, and so can a guide that is amortised."
            )
            raise
        check_can_subsample(self.program.guide)
        return layout

    @cached_property
    def is_amortized(self) -> bool:
        """Whether the guide has a density for each row's latents, which follows from that row."""
        layout, guide = self.layout, self.guide_layout
        local = [s for s in guide.sites.values() if layout.row_plate(s) and not s["is_observed"]]
        if not local or any(isinstance(site["fn"], Delta) for site in local):  # as an autoguide's
            return False
        dim, batch = layout.row_dim(local[0]), self.batches.first(self.block and TRIAL_ROWS)
        if dim is None or not row_counts(batch):
            return dim is None
        rows = min(batch_shape(local[0])[dim], self.rows_in(batch))
        with predicting(), suppress(Exception):  # shuffled, the data may make no sense
            return not order_dependent_sites(self.program.guide, layout, batch, rows, halved=False)
        return False

    def rows_in(self, batch: Rows) -> int:
        """The number of items of the plate over the rows, or else of the data's rows."""
        if self.block or self.batches.loader or not self.layout.row_plates:
            return size_of(batch)
        plate = self.layout.plates[self.layout.row_plates[0]]
        return length_in(batch, plate.full_size) if plate.subsamples else plate.size

    def check_can_score(self) -> None:
        """Raise unless each observation is known to belong to one row."""
        layout = self.layout
        if layout.candidates:
            raise ValueError(
                f"Any of the plates {list(layout.candidates)} may be the one over the rows. Name "
                "the one that is, with plate=."
            )
        observed = {name: site for name, site in layout.sites.items() if is_data(site)}
        inside = [s for s in observed.values() if layout.row_plate(s) or not layout.row_plates]
        if not inside or not (layout.row_plates or any(map(has_data, inside))):
            raise ValueError("The model observes nothing in these rows. Pass the targets too.")
        if layout.row_plates and self.plate is None:
            rows = (layout.plates[layout.row_plates[0]].length,)
            unplated = ((n, s) for n, s in observed.items() if has_data(s) and not plate_dims(s))
            if loose := [name for name, site in unplated if site["value"].shape[:1] == rows]:
                raise ValueError(
                    f"The model observes {loose} outside its plate over the rows. Move them "
                    f"inside, or score only what is there, with plate={layout.row_plates[0]!r}."
                )

    def log_likelihood(self, num_samples: int) -> Estimate:
        """Each row's log mean weight; with noisy densities, its mean log weight: a bound."""
        self.check_can_score()
        if not (self.has_sampled_latents or self.noisy):
            num_samples = 1
        add = torch.add if self.noisy else torch.logaddexp
        scores, rises = [], []
        with self.drawing(), with_training_plates(self.program.guide):
            for batch in self.batches.in_order(self.block):
                halves: dict[int, Tensor] = {}  # the summed weights of the even and the odd draws
                groups = (self._log_weights(batch, n) for n in self.groups(batch, num_samples))
                for draw, weights in enumerate(each for group in groups for each in group):
                    half = draw % 2
                    halves[half] = add(halves[half], weights) if half in halves else weights
                means = [
                    self._mean(total, len(range(num_samples)[half::2]))
                    for half, total in halves.items()
                ]
                scores.append(
                    self._mean(add(*halves.values()), num_samples) if num_samples > 1 else means[0]
                )
                rises.append(scores[-1] - sum(means) / len(means))
        return Estimate(torch.cat(scores), torch.cat(rises).nanmean().item())

    def log_weights(self, batch: Rows, num_samples: int, rows: Tensor | None = None) -> Tensor:
        """``(num_samples, rows)``, for all the rows or for these."""
        with self.drawing(), with_training_plates(self.program.guide):
            groups = (self._log_weights(batch, n) for n in self.groups(batch, num_samples))
            return torch.cat([weights if rows is None else weights[:, rows] for weights in groups])

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Prediction mode, out of the sight of the caller's handlers."""
        with TURN, torch.no_grad(), poutine.block(), predicting(), evaluating_all():
            yield

    def groups(self, batch: Rows, total: int) -> list[int]:
        """How many of ``total`` draws each run makes: as many as memory allows."""
        entries = max(1, self.layout.entries(self.rows_in(batch)))
        size = max(1, BLOCK_ENTRIES // entries) if self.program.parallel else 1
        return [len(range(total)[part]) for part in blocks(total, size)]

    def plated(self, function: Callable[..., Any], draws: int) -> Callable[..., Any]:
        """With ``draws`` to the left of the model's own plates."""
        if not self.program.parallel:
            return function
        return pyro.plate(DRAWS, draws, dim=-self.layout.depth - 1)(function)

    @property
    def first_free_dim(self) -> int:
        return -self.layout.depth - 1 - self.program.parallel

    def guide_sweep(
        self, batches: Sequence[Rows], *, by_row: bool, sampled: Container[str] = ()
    ) -> Sweep:
        """Over the rows, or else over whatever the guide's own plates hold."""
        if by_row:
            return Sweep(self.layout, batches)
        return Sweep(self.layout.over(()), batches[:1], sampled=sampled)

    @property
    def has_sampled_latents(self) -> bool:
        return any(
            not self._is_summed_out(site) or name in self.guide_layout.sites
            for name, site in self.layout.sites.items()
            if not site["is_observed"]
        )

    def _is_summed_out(self, site: Any) -> bool:
        return is_enumerated(site) and self.layout.row_plate(site) is not None

    def _mean(self, total: Tensor, count: int) -> Tensor:
        return total / count if self.noisy else total - math.log(count)

    def _log_weights(self, batch: Rows, draws: int) -> Tensor:
        """``(draws, rows)``. Global sites come from the guide, as the posterior, with no weight."""
        layout, proposes = self.layout, self.is_amortized
        guide = self.guide_sweep([batch], by_row=proposes, sampled=layout.row_plates)
        proposal = RowDensities(guide, draws, self.rows_in(batch), self.program.parallel)
        for found in guide.traces(guide(self.plated(self.program.guide, draws))):
            # A messenger guide's trace holds the model's observations too.
            own = [
                s
                for n, s in sample_sites(found).items()
                if not (s["is_observed"] and n in layout.sites)
            ]
            for site in own:
                if not site["is_observed"] and (proposes or not layout.row_plate(site)):
                    guide.join_value(site)
            if proposes:
                proposal.add(found, own)
        given = guide.values
        model = Sweep(layout, [batch], given)
        joint = RowDensities(model, draws, self.rows_in(batch), self.program.parallel)
        function = model(self.plated(self.program.model, draws))
        if any(map(is_enumerated, layout.sites.values())):
            sampled: Any = {"enumerate": None}  # a sum over a global site would join the rows
            only_rows = poutine.infer_config(
                config_fn=lambda s: {} if self._is_summed_out(s) else sampled
            )
            function = poutine.enum(only_rows(function), self.first_free_dim)
        for found in model.traces(function):
            sites = sample_sites(found).items()
            joint.add(
                found, [s for n, s in sites if s["is_observed"] or n in given or is_enumerated(s)]
            )
        return joint.total() - (proposal.total() if proposes else 0)

    def _check_covers_rows(self) -> None:
        if self.block or not self.layout.row_plates:
            return
        batch = self.batches.first()
        plate = self.layout.plates[name := self.layout.row_plates[0]]
        if plate.subsamples and plate.full_size not in dimension_sizes(batch):
            lengths = sorted({*row_counts(batch).values()})
            if len(lengths) > 1 or max(lengths, default=0) > max(plate.full_size, plate.size):
                raise ValueError(
                    f"Plate {name!r} has size {plate.full_size}, so it cannot reach all "
                    f"{' or '.join(map(str, lengths))} rows and no more. Give it the size of the "
                    "data that it is called with, as in len(x)."
                )
        if (
            plate.is_given
            and plate.size < plate.full_size
            and plate.size not in row_counts(batch).values()
        ):
            raise ValueError(
                f"The model picks {plate.size} rows for plate {name!r} by itself, so they cannot "
                "be put in their places. Let the plate pick them, with subsample_size."
            )
