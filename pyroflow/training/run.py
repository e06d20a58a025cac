"""One run of ``fit``: its epochs and steps, and where it stands."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyroflow.core.modes import forked
from pyroflow.core.rows import Rows
from pyroflow.programs.feeding import Batches, size_of
from pyroflow.training.batching import Schedule
from pyroflow.training.checkpoints import Keeper
from pyroflow.training.ranks import Ranks
from pyroflow.training.stepping import Stepper

STEPS_BETWEEN_CHECKS = 50
MAX_PROBES = 1000


@dataclass
class History:
    """What :func:`fit` saw. Epochs count from 1.

    Attributes:
        loss: Each epoch's training loss per row, with any relaxation and annealing. With a flow
            that has no bound, it includes the CFM loss and is no ELBO.
        validation_loss: By epoch, the held-out negative log-likelihood per row. A flow enters
            by its bound; without one, by its exact density; without that, by the CFM loss.
        best_epoch: The epoch whose weights the program now has.
    """

    loss: list[float] = field(default_factory=list, repr=False)
    validation_loss: dict[int, float] = field(default_factory=dict, repr=False)
    best_epoch: int = 0


@dataclass
class _Place:
    """The epoch under way, with its batches, summed loss and rows so far."""

    seed: int  # of what several processes share
    epoch: int = 1
    batches: int = 0
    total: float = 0.0
    rows: float = 0.0
    checks_since_best: int = 0


@dataclass
class Run:
    """The arguments are those of ``fit``, checked and resolved."""

    stepper: Stepper
    batches: Batches
    schedule: Schedule
    ranks: Ranks
    keeper: Keeper | None
    validation: Callable[[int], float] | None
    before_step: Callable[[int], object] | None
    progress: bool

    def __post_init__(self) -> None:
        self.weights, self.history, self.place = self.stepper.weights, History(), _Place(0)
        self.unread: list[tuple[Tensor, float, Rows, int]] = []
        self.at_start: list[Tensor] = []  # the generators when this epoch began
        self.resumed: list[Tensor] = []  # and in the middle of it, at the checkpoint

    def train(self) -> History:
        schedule, shown = self.schedule, self.progress and not self.ranks.rank
        with self._own_noise():
            self._start()
            total, done = schedule.epochs * schedule.steps or None, self.weights.steps
            try:
                with tqdm(total=total, initial=done, unit="step", disable=not shown) as bar:
                    while (
                        self.place.epoch <= schedule.epochs
                        and self.place.checks_since_best < schedule.patience
                    ):
                        self._epoch(bar)
                self._save()
            except KeyboardInterrupt:
                self._keep_unless_validated()
                raise
            finally:
                self.weights.restore()
        return self.history

    @contextmanager
    def _own_noise(self) -> Iterator[None]:
        """Processes draw different noise, and leave with generators as alike as they came."""
        if (ranks := self.ranks).size == 1:
            yield
            return
        self.place.seed = ranks.gather(int(torch.randint(2**62, ())))[0]
        with forked(self.place.seed - 1 - ranks.rank):
            yield

    def _start(self) -> None:
        """Take over a checkpoint's state, or else the first process's."""
        with self.ranks.together():
            saved = self.keeper.read() if self.keeper else None
            if saved is None and self.ranks.size == 1:
                return
            # Only a step shows which weights a program has.
            wanted = {name for name in saved[1] if ":" in name} if saved else set()
            epoch = self.batches.epoch(
                self.schedule.steps, self.schedule.whole, self.schedule.shard, self.place.seed
            )
            for batch in itertools.islice(epoch, MAX_PROBES):
                self.stepper(batch)
                self.weights.adopt(wanted)
                if wanted <= self.weights.state().keys():
                    break
            if not self.weights.average:
                raise ValueError("A process has no rows. Pass more, or a larger batch_size.")
        if len(set(self.ranks.gather(saved is None))) > 1:
            raise ValueError("Only some processes see the checkpoint. Put it on a shared disk.")
        if saved is None or self.keeper is None:
            self.ranks.add_up([], [*self.weights.state().values()])
            return
        numbers, tensors = saved
        generators = {name: tensors.pop(name) for name in [*tensors] if ":" not in name}
        self.keeper.assign(self.weights.state(), tensors)
        self.place, self.weights.steps = _Place(**numbers["place"]), numbers["steps"]
        loss, validation_loss, best_epoch = numbers["history"]
        self.history = History(loss, dict(validation_loss), best_epoch)
        ours = sorted(name for name in generators if name.startswith(f"{self.ranks.rank} "))
        states = [generators[name] for name in ours]
        self.resumed = states[: len(states) // 2]
        self._set_generators(states[len(states) // 2 :])

    def _epoch(self, bar: Any) -> None:
        place, schedule = self.place, self.schedule
        # The checks cost a third of a small step.
        self.stepper.checked = place.epoch == 1
        if place.epoch <= 2:
            self.stepper.refresh()
        self.at_start = self._generators()
        batches = self.batches.epoch(
            schedule.steps, schedule.whole, schedule.shard, place.seed + place.epoch, place.epoch
        )
        if self.resumed:
            for _ in itertools.islice(batches, place.batches):
                pass
            self._set_generators(self.resumed)
            self.resumed = []
        while self._step(batches):
            bar.update()
        with self.ranks.together():
            self._read_losses()
            if not place.rows:
                raise ValueError(
                    f"data gave no rows in epoch {place.epoch}. Pass a stream that starts again."
                )
        self.history.loss.append(place.total / place.rows)
        if place.epoch % schedule.validate_every == 0 or place.epoch == schedule.epochs:
            self._validate()
            shown = self.history.loss[-1], self.history.validation_loss.get(place.epoch)
            named = zip(("loss", "validation"), shown, strict=True)
            bar.set_postfix({name: f"{v:.4g}" for name, v in named if v is not None}, False)
        self.place = _Place(place.seed, place.epoch + 1, checks_since_best=place.checks_since_best)

    def _step(self, batches: Iterator[Rows]) -> bool:
        """Train on the next batch, if any process has one."""
        place, schedule, weights, ranks = self.place, self.schedule, self.weights, self.ranks
        result, rows = None, 0
        due = self.keeper is not None and not ranks.rank and self.keeper.due
        with ranks.together(due, 0, 0) as totals:
            if (batch := next(batches, None)) is not None:
                rows = size_of(batch)
                if self.before_step is not None:
                    self.before_step(weights.steps)
                    self.stepper.refresh()
                result = self.stepper(batch)
                if result.loss.is_cpu:
                    self.stepper.check(result.loss.item(), batch, weights.steps + 1)
            totals[1:] = rows, len(weights.average)
        due_anywhere, all_rows, all_weights = totals
        if not all_rows:
            return False
        if all_weights != ranks.size * len(weights.average):
            raise ValueError("The processes' programs have different weights. Use all in step 1.")
        if weights.steps % STEPS_BETWEEN_CHECKS == 0:
            self._read_losses()
            self._keep_unless_validated()
        loss, gradients = (
            result if ranks.size == 1 and result else self._pool(result, rows / all_rows)
        )
        if schedule.whole:
            all_rows /= ranks.size
        share = all_rows / self.batches.rows if schedule.scaled and self.batches.rows else 1
        self.unread.append((loss, share, batch, weights.steps + 1))
        if loss.is_cpu:  # elsewhere, reading a value would make the host wait
            self._read_losses()
        weights.step(gradients, schedule.done(place.epoch, place.batches))
        place.batches, place.rows = place.batches + 1, place.rows + all_rows
        if due_anywhere:
            self._save()
        return True

    def _pool(self, result: Any, share: float) -> tuple[Tensor, list[Any]]:
        """The loss and gradients of the batch that all processes' rows make up."""
        weights = [*self.weights.average]
        loss, gradients = result or (weights[0].real.new_zeros(()), [None] * len(weights))
        factor = share if self.schedule.scaled else 1.0
        parts = [loss.to(weights[0].real) * factor]
        for weight, gradient in zip(weights, gradients, strict=True):
            parts.append(torch.zeros_like(weight) if gradient is None else gradient * factor)
        self.ranks.add_up(parts, [b for b in self.weights.buffers if b.is_floating_point()])
        return parts[0], parts[1:]

    def _read_losses(self) -> None:
        unread, self.unread = self.unread, []
        for loss, share, batch, step in unread:
            self.stepper.check(value := loss.item(), batch, step)
            self.place.total += value * share

    def _keep_unless_validated(self) -> None:
        if not self.history.validation_loss:
            self.weights.keep()

    def _validate(self) -> None:
        history, epoch = self.history, self.place.epoch
        if self.validation is not None:
            with self.ranks.together(0) as totals, self.weights.averaged():
                loss = float(self.validation(epoch))
                if not math.isfinite(loss):
                    raise FloatingPointError(f"The validation loss is {loss} in epoch {epoch}.")
                totals[0] = loss / self.ranks.size
            self.stepper.refresh()
            best = min(history.validation_loss.values(), default=math.inf)
            history.validation_loss[epoch] = totals[0]
            if totals[0] >= best:
                self.place.checks_since_best += 1
                return
        self.weights.keep()
        history.best_epoch, self.place.checks_since_best = epoch, 0

    def _save(self) -> None:
        if self.keeper is None:
            return
        self._read_losses()
        now = self._generators()
        everyone = self.ranks.gather(now + (self.at_start if self.place.batches else now))
        with self.ranks.together():
            if self.ranks.rank:
                return
            history, tensors = self.history, self.weights.state()
            for rank, states in enumerate(everyone):
                tensors |= {f"{rank} {number}": state for number, state in enumerate(states)}
            numbers = {
                "place": dataclasses.asdict(self.place),
                "steps": self.weights.steps,
                "history": [history.loss, [*history.validation_loss.items()], history.best_epoch],
            }
            self.keeper.write(numbers, tensors)

    def _generators(self) -> list[Tensor]:
        return [generator.get_state() for generator in self.batches.generators]

    def _set_generators(self, states: list[Tensor]) -> None:
        for generator, state in zip(self.batches.generators, states, strict=True):
            generator.set_state(state)
