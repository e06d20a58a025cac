"""The loop of ``fit``."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tqdm.auto import tqdm

from pyroflow.core.rows import Rows
from pyroflow.programs.feeding import Batches
from pyroflow.training.checkpoints import Checkpointing
from pyroflow.training.progress import History, Progress
from pyroflow.training.ranks import Ranks
from pyroflow.training.schedule import Schedule
from pyroflow.training.stepping import Result, Stepper

STEPS_BETWEEN_CHECKS = 50


@dataclass
class Loop:
    """The arguments are those of ``fit``, checked and resolved."""

    stepper: Stepper
    batches: Batches
    schedule: Schedule
    ranks: Ranks
    checkpoints: Checkpointing
    validation: Callable[[int], float] | None
    before_step: Callable[[int], object] | None
    unread: list[Result] = field(default_factory=list)  # reading a GPU's loss would stall it

    def train(self, show: bool) -> History:
        schedule, weights = self.schedule, self.stepper.weights
        with self.ranks.own_noise() as seed:
            self.progress = progress = self.checkpoints.start(seed, self.stepper, self._batches)
            total, shown = schedule.last_epoch * schedule.steps, show and not self.ranks.rank
            bar = tqdm(total=total or None, initial=weights.steps, unit="step", disable=not shown)
            try:
                with bar:
                    while not schedule.is_over(progress):
                        self._epoch(bar)
                self.checkpoints.save(progress)
            except KeyboardInterrupt:
                self._keep_unless_validated()
                raise
            finally:
                weights.restore()
        return progress.history

    def _epoch(self, bar: tqdm) -> None:
        progress, schedule, weights = self.progress, self.schedule, self.stepper.weights
        self.stepper.begin_epoch(progress.epoch)
        batches = self.checkpoints.remaining(progress, self._batches)
        for result in self.ranks.pooled(map(self._step, batches), weights, schedule):
            self.unread.append(result._replace(gradients=[]))
            if result.loss.is_cpu or weights.steps % STEPS_BETWEEN_CHECKS == 0:
                self._read_losses()
            if weights.steps % STEPS_BETWEEN_CHECKS == 0:
                self._keep_unless_validated()
            weights.step(result.gradients, schedule.done(progress))
            progress.batches, progress.rows = progress.batches + 1, progress.rows + result.rows
            if self.checkpoints.is_due():
                self._read_losses()
                self.checkpoints.save(progress)
            bar.update()
        self._end_epoch(bar)

    def _batches(self, progress: Progress) -> Iterator[Rows]:
        steps, whole, shard = self.schedule.steps, self.schedule.whole, self.ranks.shard
        seed = progress.seed + progress.epoch
        return self.batches.epoch(steps, whole, shard, seed, progress.epoch)

    def _step(self, batch: Rows) -> Result:
        if self.before_step is not None:
            self.before_step(self.stepper.weights.steps)
            self.stepper.refresh()
        return self.stepper(batch)

    def _end_epoch(self, bar: tqdm) -> None:
        progress, history, weights = self.progress, self.progress.history, self.stepper.weights
        with self.ranks.together():
            self._read_losses()
            if not progress.rows:
                raise ValueError(
                    f"data gave no rows in epoch {progress.epoch}. Pass a stream that starts again."
                )
        history.loss.append(progress.total / progress.rows)
        if self.schedule.validates(progress):
            if progress.is_best(held_out := self._validation_loss()):
                weights.keep()
            shown = {"loss": history.loss[-1], "validation": held_out}.items()
            bar.set_postfix({name: f"{v:.4g}" for name, v in shown if v is not None}, False)
        progress.next_epoch()

    def _validation_loss(self) -> float | None:
        if self.validation is None:
            return None
        with self.ranks.together(0) as totals, self.stepper.weights.averaged():
            if not math.isfinite(loss := float(self.validation(epoch := self.progress.epoch))):
                raise FloatingPointError(f"The validation loss is {loss} in epoch {epoch}.")
            totals[0] = loss / self.ranks.size
        self.stepper.refresh()
        return totals[0]

    def _read_losses(self) -> None:
        unread, self.unread = self.unread, []
        for result in unread:
            rows = self.batches.rows if self.schedule.scaled else None
            self.progress.total += self.stepper.read(result) * (result.rows / rows if rows else 1)

    def _keep_unless_validated(self) -> None:
        if not self.progress.history.validation_loss:
            self.stepper.weights.keep()
