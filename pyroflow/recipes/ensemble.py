"""A residual FNP fitted with no tuning: the engine of the FNP estimators."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pyroflow.nn.images import ConvEncoder
from pyroflow.nn.members import PeriodicMLP
from pyroflow.nn.support import Support
from pyroflow.processes.residual.calibration import Trial, stopping_loss
from pyroflow.processes.residual.classes import Classes
from pyroflow.processes.residual.numeric import Numbers
from pyroflow.processes.residual.program import ResidualFNP
from pyroflow.recipes.holdout import Split
from pyroflow.training.fit import fit
from pyroflow.training.progress import History

MAX_REFERENCES = 20_000
MAX_REFERENCE_ENTRIES = 2**24
MAX_REFIT_ROWS = 5000  # past this, a tenth more rows is not worth a second run
MAX_HELD_OUT_ROWS = 10_000
MAX_FOLD_ROWS = 2000
FOLD_STEPS = 1000  # what further folds may cost in all
ATOM_SHARE, ATOM_BLUR = 0.05, 0.15
FOCUS = 2.0  # a smooth density needs noise over only part of a cell, and would be widened by more
CLASS_STRENGTH = 0.2  # of the prior: a label holds less evidence than a number does
CHECKS = 100


class Fitted(NamedTuple):
    """A program with its references' positions, and those that never saw their fold's rows."""

    program: ResidualFNP
    references: Tensor
    history: History
    held_out_novelty: Tensor
    runs: list[ResidualFNP]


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
    options: dict[str, Any]  # more for fit

    @classmethod
    def of(
        cls, rows: int, images: bool, steps: int | None, warm: bool, options: dict[str, Any]
    ) -> "Plan":
        batch_size = 128 if rows < 2000 or images else 256 if rows < 20_000 else 512
        if steps is None:
            steps = round(min(max(1200, 38 * rows**0.5), 30_000)) // (3 if images else 1)
            steps //= 4 if warm else 1
        rate = (5e-3 if images else 1.5e-2 if rows < 20_000 else 6e-3) / (2 if warm else 1)
        return cls(steps, math.ceil(rows / batch_size), rate, options)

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
        most_periodic = 8 if classes and rows < 2000 else 64  # few labels cannot pay for more
        encoder = PeriodicMLP(
            x.shape[1],
            (width,) * 3,
            members=members,
            periodic=continuous if len(continuous) <= most_periodic else (),
            waves=4 if rows < 2000 or len(continuous) > 16 else 8,
            strength=CLASS_STRENGTH if classes else 1.0,
            max_frequency=min(max(6.0, 6 * (rows / 1000) ** 0.8), 40.0),
        )
        head = {"context": width, "members": members}
    targets = data.y[data.positions]
    outcome = (
        Classes(classes, **head)
        if classes
        else Numbers(y.shape[1:], skewed=_is_skewed(targets), **head)
    )
    return ResidualFNP(encoder, outcome, x, num_data=rows)


def _is_skewed(y: Tensor) -> bool:
    """Whether a target's mean lies well to one side of its median, outliers aside."""
    ranked = y.sort(0).values
    ranked = ranked[len(y) // 100 : len(y) - len(y) // 100]
    return bool(((ranked.mean(0) - ranked[len(ranked) // 2]).abs() > 0.2 * ranked.std(0)).any())


def latents(y: Tensor, like: Tensor, support: Support) -> Tensor:
    """What a program trains on in place of ``y``, if the training targets are ``like``.

    Values that many rows share and the support does not know of are blurred: a spike there would
    outweigh all else.
    """
    found = support.dequantise(y, torch.rand_like(y).clamp(min=1e-12), FOCUS)[0]
    blurs = ATOM_BLUR * (like - like.median(0).values).abs().mean(0)
    is_plain = ~support.is_mass(y)
    for place, known in enumerate(like.T):
        values, counts = known.unique(return_counts=True)
        shared = torch.isin(y[:, place], values[counts > max(2, ATOM_SHARE * len(known))])
        shared &= is_plain[:, place]
        found[shared, place] += blurs[place] * torch.randn(int(shared.sum()))
    return found


def _for_scoring(held_out: Examples) -> tuple[Tensor, Tensor, Tensor]:
    """A few heavy rows must not set the width alone. Classes' weights say what to predict."""
    stride = math.ceil(len(held_out.positions) / MAX_HELD_OUT_ROWS)
    x, y, weight = held_out.at(held_out.positions[::stride]).load()
    return x, y, (weight / weight.median()).clamp(max=1) if y.is_floating_point() else weight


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
    starts: Sequence[ResidualFNP],
    data: Examples,
    folds: Sequence[Split],
    given: Examples | None,
    plan: Plan,
) -> Fitted:
    """Train one program to find when to stop, more to calibrate, and one on all rows.

    Args:
        starts: The weights that each fold begins with; they stay as they are.
        data: All training rows.
        folds: The first decides when to stop. The rest are run as far as they are cheap.
        given: Rows to hold out in place of the first fold's.
        plan: The schedule of every run.
    """

    def begin(start: ResidualFNP) -> ResidualFNP:
        _observe(fnp := copy.deepcopy(start), data)
        return fnp

    kept, held_out = data.at(folds[0].kept), _for_scoring(given or data.at(folds[0].held))
    first, (x, y, weight) = begin(starts[0]), held_out

    @torch.no_grad()
    def loss(epoch: int) -> float:
        own = first.encode(x)[0]
        return stopping_loss(first.outcome, own, y.to(own.device), weight.to(own.device))

    history = _run(first, kept, plan, validation=loss, patience=CHECKS // 4)

    def retrace(start: ResidualFNP, rows: Examples) -> ResidualFNP:
        _run(fnp := begin(start), rows, plan, stop_after=history.best_epoch)
        return fnp

    def trial(fnp: ResidualFNP, rows: Examples, held_out: Any) -> Trial:
        fnp = copy.deepcopy(fnp)
        _adopt_references(fnp, rows)
        return fnp.trial(*held_out)

    runs, trials = [first], [trial(first, kept, held_out)]
    # A fifth of few rows sets the width badly, and flatters the epoch that it chose.
    affordable = FOLD_STEPS // (history.best_epoch * plan.steps_per_epoch)
    for start, fold in [*zip(starts, folds, strict=True)][1 : 1 + affordable]:
        runs.append(retrace(start, data.at(fold.kept)))
        trials.append(trial(runs[-1], data.at(fold.kept), _for_scoring(data.at(fold.held))))
    rows, unused = len(data.positions), len(folds[0].held)
    again = unused and (rows <= MAX_REFIT_ROWS or unused > rows / 6)
    final = retrace(starts[0], data) if again else copy.deepcopy(first)
    final.calibration.fit(final.outcome, trials)
    novelty = torch.cat([each.graph.novelty for each in trials])
    return Fitted(final, _adopt_references(final, data), history, novelty, runs)


def _adopt_references(fnp: ResidualFNP, data: Examples) -> Tensor:
    """Make the rows references, or a random part of very many; return their positions."""
    entries = fnp.reference.rows[0].numel() + fnp.outcome.members * (fnp.outcome.classes or 0)
    count = max(100, min(MAX_REFERENCES, MAX_REFERENCE_ENTRIES // entries))
    chosen = data.positions[torch.randperm(len(data.positions))[:count]].sort().values
    fnp.set_reference(*data.at(chosen).load())
    return chosen


def _run(fnp: ResidualFNP, data: Examples, plan: Plan, **stopping: Any) -> History:
    fnp.num_data = rows = len(data.positions)
    fnp.set_reference(*data.at(data.positions[:2]).load())  # training reads only that it has labels
    loader: Any = DataLoader(
        data.positions.numpy(),  # type: ignore[arg-type]
        batch_size=max(rows // plan.steps_per_epoch, 2),
        shuffle=True,
        drop_last=True,
        collate_fn=lambda positions: data.at(positions).load(),
    )
    history = fit(
        fnp.train(),
        loader,
        epochs=plan.epochs,
        learning_rate=plan.learning_rate,
        validate_every=max(1, plan.epochs // CHECKS),
        **stopping,
        **plan.options,
    )
    fnp.cpu()
    return history
