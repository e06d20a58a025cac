"""A residual FNP fitted with no tuning: the engine of the FNP estimators."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pyroflow.nn.images import ConvEncoder
from pyroflow.nn.members import PeriodicMLP
from pyroflow.processes.calibration import stopping_loss
from pyroflow.processes.outcomes import Classes, Numbers
from pyroflow.processes.residual import ResidualFNP
from pyroflow.training.fit import History, fit

MAX_REFERENCES = 20_000
MAX_REFERENCE_ENTRIES = 2**24
MAX_PERIODIC_COLUMNS = 64
MAX_REFIT_ROWS = 5000  # past this, a tenth more rows is not worth a second run
CHECKS = 25


class Examples(NamedTuple):
    """The rows at ``positions`` of x, y and weight. ``x`` may convert rows as they are asked for."""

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
    """Networks sized for ``data``. Call :func:`observe` and ``set_reference`` before use."""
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


def observe(fnp: ResidualFNP, data: Examples) -> None:
    """Set the marginal of y, which rows with no parent get."""
    weight, y = data.weight[data.positions].double(), data.y[data.positions]
    if (weight != weight[0]).any():  # repeat rows in proportion
        count = max(len(y), 100_000)
        marks = (torch.arange(count) + 0.5) / count * weight.sum()
        y = y[torch.searchsorted(weight.cumsum(0)[:-1].contiguous(), marks)]
    fnp.outcome.moments.count.zero_()
    fnp.outcome.observe(y)


def train(fnp: ResidualFNP, data: Examples, held_out: Examples, plan: Plan) -> History:
    """Train until the held-out rows stop improving."""
    x, y, weight = held_out.load()

    @torch.no_grad()
    def loss(epoch: int) -> float:
        return stopping_loss(fnp.outcome, fnp.encode(x)[0], y, weight)

    return _run(fnp, data, plan, loss, patience=8)


def retrace(fnp: ResidualFNP, data: Examples, plan: Plan, history: History) -> None:
    """Repeat the run behind ``history`` on more rows, up to its best epoch."""
    _run(fnp, data, plan, lambda epoch: abs(epoch - history.best_epoch), patience=1)


def adopt_references(fnp: ResidualFNP, data: Examples) -> Tensor:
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
        batch_size=rows // plan.steps_per_epoch,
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
