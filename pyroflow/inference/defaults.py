"""A residual FNP fitted with no tuning: the engine of the FNP estimators."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pyroflow.nn.images import ConvEncoder
from pyroflow.nn.members import PeriodicMLP
from pyroflow.processes.residual.calibration import Trial, stopping_loss
from pyroflow.processes.residual.classes import Classes
from pyroflow.processes.residual.numeric import Numbers
from pyroflow.processes.residual.program import ResidualFNP
from pyroflow.training.fit import History, fit

MAX_REFERENCES = 20_000
MAX_REFERENCE_ENTRIES = 2**24
MAX_PERIODIC_COLUMNS = 64
MAX_REFIT_ROWS = 5000  # past this, a tenth more rows is not worth a second run
MAX_FOLD_ROWS = 2000
FOLD_STEPS = 1000  # what further folds may cost in all
CHECKS = 100


class Split(NamedTuple):
    """Of rows to train on and rows held out: their positions, or their keys."""

    kept: Tensor
    held: Tensor


class Fitted(NamedTuple):
    """A program with its references' positions, and one that never saw the held-out rows."""

    program: ResidualFNP
    references: Tensor
    history: History
    held_out_novelty: Tensor
    first_run: ResidualFNP


class Examples(NamedTuple):
    """The rows at ``positions`` of x, y and weight. ``x`` may convert rows on demand."""

    x: Any
    y: Tensor
    weight: Tensor
    positions: Tensor

    def at(self, positions: Any) -> "Examples":
        return self._replace(positions=torch.as_tensor(positions))

    def load(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.x[self.positions], self.y[self.positions], self.weight[self.positions]


@dataclass(frozen=True)
class Plan:
    """How long and how fast to train. An epoch has the same steps whatever rows join later."""

    steps: int
    steps_per_epoch: int
    learning_rate: float
    progress: bool

    @classmethod
    def of(cls, rows: int, images: bool, steps: int | None, warm: bool, progress: bool) -> "Plan":
        batch_size = 128 if rows < 2000 or images else 256 if rows < 20_000 else 512
        if steps is None:
            steps = round(min(max(1200, 38 * rows**0.5), 30_000)) // (3 if images else 1)
            steps //= 4 if warm else 1
        rate = (5e-3 if images else 1.5e-2 if rows < 20_000 else 6e-3) / (2 if warm else 1)
        return cls(steps, math.ceil(rows / batch_size), rate, progress)

    @property
    def epochs(self) -> int:
        return math.ceil(self.steps / self.steps_per_epoch)


def build(data: Examples, classes: int | None, continuous: Sequence[int]) -> ResidualFNP:
    """Networks sized for ``data``."""
    rows, (x, y, _) = len(data.positions), data.at(data.positions[:2]).load()
    encoder: torch.nn.Module
    head: dict[str, Any]
    if x.dim() == 4:
        encoder, head = ConvEncoder(x.shape[1:]), {"context": 128, "members": 4, "hidden": (64,)}
    else:
        members, width = (8, 48) if rows < 20_000 else (4, 128)
        encoder = PeriodicMLP(
            x.shape[1],
            (width,) * 3,
            members=members,
            periodic=continuous if len(continuous) <= MAX_PERIODIC_COLUMNS else (),
            waves=4 if rows < 2000 or len(continuous) > 16 else 8,
            max_frequency=min(max(6.0, 6 * (rows / 1000) ** 0.8), 40.0),
        )
        head = {"context": width, "members": members}
    outcome = Classes(classes, **head) if classes else Numbers(y.shape[1:], **head)
    return ResidualFNP(encoder, outcome, x, num_data=rows)


def _observe(fnp: ResidualFNP, data: Examples) -> None:
    """Set the marginal of y, which rows with no parent get."""
    weight, y = data.weight[data.positions].double(), data.y[data.positions]
    if (weight != weight[0]).any():  # repeat rows in proportion
        count = max(len(y), 100_000)
        marks = (torch.arange(count) + 0.5) / count * weight.sum()
        y = y[torch.searchsorted(weight.cumsum(0)[:-1].contiguous(), marks)]
    fnp.outcome.moments.count.zero_()
    fnp.outcome.observe(y)


def train(
    start: ResidualFNP, data: Examples, folds: Sequence[Split], given: Examples | None, plan: Plan
) -> Fitted:
    """Train copies of ``start``: one to find when to stop, more to calibrate, one on all rows.

    Args:
        start: The weights that every run begins with.
        data: All training rows.
        folds: The first decides when to stop. The rest are run as far as they are cheap.
        given: Rows to hold out in place of the first fold's.
        plan: The schedule of every run.
    """
    _observe(start, data)
    kept, held_out = data.at(folds[0].kept), (given or data.at(folds[0].held)).load()
    first, (x, y, weight) = copy.deepcopy(start), held_out

    @torch.no_grad()
    def loss(epoch: int) -> float:
        return stopping_loss(first.outcome, first.encode(x)[0], y, weight)

    history = _run(first, kept, plan, loss, patience=CHECKS // 4)

    def retrace(rows: Examples) -> ResidualFNP:
        fnp = copy.deepcopy(start)
        _run(fnp, rows, plan, lambda epoch: abs(epoch - history.best_epoch), patience=1)
        return fnp

    def trial(fnp: ResidualFNP, rows: Examples, held_out: Any) -> Trial:
        fnp = copy.deepcopy(fnp)
        _adopt_references(fnp, rows)
        return fnp.trial(*held_out)

    trials = [trial(first, kept, held_out)]
    # A fifth of few rows sets the width badly, and flatters the epoch that it chose.
    for fold in folds[1 : 1 + FOLD_STEPS // (history.best_epoch * plan.steps_per_epoch)]:
        rows = data.at(fold.kept)
        trials.append(trial(retrace(rows), rows, data.at(fold.held).load()))
    again = given is None and len(data.positions) <= MAX_REFIT_ROWS
    final = retrace(data) if again else copy.deepcopy(first)
    final.calibration.fit(final.outcome, trials)
    novelty = torch.cat([each.graph.novelty for each in trials])
    return Fitted(final, _adopt_references(final, data), history, novelty, first)


def _adopt_references(fnp: ResidualFNP, data: Examples) -> Tensor:
    """Make the rows references, or a random part of very many; return their positions."""
    entries = fnp.reference.rows[0].numel() + fnp.outcome.members * (fnp.outcome.classes or 0)
    count = max(100, min(MAX_REFERENCES, MAX_REFERENCE_ENTRIES // entries))
    chosen = data.positions[torch.randperm(len(data.positions))[:count]].sort().values
    fnp.set_reference(*data.at(chosen).load())
    return chosen


def _run(
    fnp: ResidualFNP, data: Examples, plan: Plan, loss: Callable[[int], float], patience: int
) -> History:
    fnp.num_data = rows = len(data.positions)
    fnp.set_reference(*data.at(data.positions[:2]).load())  # training reads only that it has labels
    loader: Any = DataLoader(
        data.positions.numpy(),  # type: ignore[arg-type]
        batch_size=max(rows // plan.steps_per_epoch, 2),
        shuffle=True,
        drop_last=True,
        collate_fn=lambda positions: data.at(positions).load(),
    )
    return fit(
        fnp.train(),
        loader,
        validation=loss,
        epochs=plan.epochs,
        learning_rate=plan.learning_rate,
        validate_every=max(1, plan.epochs // CHECKS),
        patience=patience,
        progress=plan.progress,
    )
