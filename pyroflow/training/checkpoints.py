"""A fit's whole state on disk, from which it goes on as if it had never stopped."""

import collections
import itertools
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyroflow.core import archive
from pyroflow.core.checks import check_positive
from pyroflow.core.module import HoldsData
from pyroflow.core.rows import Rows
from pyroflow.programs.feeding import Batches
from pyroflow.programs.program import Program
from pyroflow.training.progress import History, Progress
from pyroflow.training.ranks import Ranks
from pyroflow.training.replay import settings
from pyroflow.training.schedule import Schedule
from pyroflow.training.stepping import Stepper
from pyroflow.training.weights import Weights

Epochs = Callable[[Progress], Iterator[Rows]]

_KIND = "checkpoint of pf.fit"


@dataclass(frozen=True)
class Checkpoint:
    """Where :func:`fit` keeps its state, and how many seconds pass between writes.

    If the file exists, ``fit`` goes on from it. It must then be of the same program, data and
    settings.
    """

    path: str | os.PathLike[str]
    seconds: float = 60.0

    def __post_init__(self) -> None:
        check_positive("seconds", self.seconds, or_zero=True)
        if not (folder := Path(self.path).resolve().parent).is_dir():
            raise FileNotFoundError(f"The checkpoint's folder {folder} does not exist. Create it.")


class Checkpointing:
    """Resumes and saves one run.

    Args:
        checkpoint: With ``None``, nothing is read or written.
        identity: What a resumed run must share.
        generators: Those of this process.
    """

    def __init__(
        self,
        checkpoint: Checkpoint | None,
        identity: dict[str, Any],
        weights: Weights,
        generators: list[torch.Generator],
        ranks: Ranks,
    ) -> None:
        self.checkpoint, self.identity, self.written = checkpoint, identity, time.monotonic()
        self.weights, self.generators, self.ranks = weights, generators, ranks
        self.at_start: list[Tensor] = []  # the generators when this epoch began
        self.resumed: list[Tensor] = []  # and in the middle of it, at the checkpoint

    def start(self, seed: int, stepper: Stepper, batches: Epochs) -> Progress:
        """Take over the checkpoint's state, or else the first process's."""
        progress = Progress(seed)
        with self.ranks.together():
            numbers, tensors = self._read()
            if not numbers and self.ranks.size == 1:
                return progress
            stepper.find_weights(batches(progress), {name for name in tensors if ":" in name})
        if len(set(self.ranks.gather(not numbers))) > 1:
            raise ValueError("Only some processes see the checkpoint. Put it on a shared disk.")
        if not numbers:
            self.ranks.add_up([], [*self.weights.state().values()])
            return progress
        self._assign({name: tensor for name, tensor in tensors.items() if ":" in name})
        ours = (name for name in tensors if re.fullmatch(rf"{self.ranks.rank} \d+", name))
        states = [tensors[name] for name in sorted(ours, key=lambda name: int(name.split()[1]))]
        self.resumed, self.weights.steps = states[: len(states) // 2], numbers["steps"]
        self._set_generators(states[len(states) // 2 :])
        loss, validation_loss, best_epoch = numbers["history"]
        return Progress(
            **numbers["place"], history=History(loss, dict(validation_loss), best_epoch)
        )

    def remaining(self, progress: Progress, batches: Epochs) -> Iterator[Rows]:
        """The epoch's batches, less those that were done before the checkpoint."""
        self.at_start, found = self._generator_states(), batches(progress)
        if self.resumed:
            collections.deque(itertools.islice(found, progress.batches), maxlen=0)
            self._set_generators(self.resumed)
            self.resumed = []
        return found

    def is_due(self) -> bool:
        if self.checkpoint is None:
            return False
        is_late = time.monotonic() - self.written >= self.checkpoint.seconds
        with self.ranks.together(is_late and not self.ranks.rank) as totals:
            pass
        return bool(totals[0])

    def save(self, progress: Progress) -> None:
        if self.checkpoint is None:
            return
        now = self._generator_states()
        everyone = self.ranks.gather(now + (self.at_start if progress.batches else now))
        place, tensors = dict(vars(progress)), self.weights.state()
        for rank, states in enumerate(everyone):
            tensors |= {f"{rank} {number}": state for number, state in enumerate(states)}
        history = place.pop("history")
        curves = [history.loss, [*history.validation_loss.items()], history.best_epoch]
        numbers = {"place": place, "steps": self.weights.steps, "history": curves}
        with self.ranks.together():
            if not self.ranks.rank:
                archive.write(self.checkpoint.path, _KIND, [self.identity, numbers], tensors)
        self.written = time.monotonic()

    def _read(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        if self.checkpoint is None or not Path(self.checkpoint.path).exists():
            return {}, {}
        _, (identity, numbers), tensors = archive.read(self.checkpoint.path, _KIND)
        if changed := [name for name, value in self.identity.items() if identity[name] != value]:
            raise self._other_run(f"with other {' and '.join(changed)}")
        return numbers, tensors

    @torch.no_grad()
    def _assign(self, saved: dict[str, Tensor]) -> None:
        state = self.weights.state()
        ours, theirs = ({(name, t.shape) for name, t in side.items()} for side in (state, saved))
        if differing := sorted({name.rpartition(":")[0] for name, _ in ours ^ theirs}):
            raise self._other_run(f"whose program differs from this one at {differing[:5]}")
        for name, tensor in state.items():
            tensor.copy_(saved[name])

    def _generator_states(self) -> list[Tensor]:
        return [generator.get_state() for generator in self.generators]

    def _set_generators(self, states: list[Tensor]) -> None:
        for generator, state in zip(self.generators, states, strict=True):
            generator.set_state(state)

    def _other_run(self, how: str) -> ValueError:
        return ValueError(
            f"{self.checkpoint and self.checkpoint.path} is the checkpoint of a run {how}. Repeat "
            "that run's call, with its seed, or start afresh with another path."
        )


def identity_of(
    program: Program, batches: Batches, schedule: Schedule, size: int
) -> dict[str, Any]:
    """What makes two runs of ``size`` processes the same, for a checkpoint or another process."""
    holders = (layer for layer in program.layers if isinstance(layer, HoldsData))
    rows = [part for layer in holders for part in layer.buffers()]
    found: list[Any] = []
    settings(program.modules, found, set())
    ours = (
        cls for cls in found if isinstance(cls, type) and cls.__module__.startswith("pyroflow.")
    )
    own = batches.loader is not None and size > 1 and not batches.sharded
    return {
        "data": None if own else batches.fingerprint(),
        "references": archive.fingerprint({str(number): part for number, part in enumerate(rows)}),
        "batches": None if own else schedule.steps,
        "epochs": schedule.epochs,
        "stopping": [schedule.validate_every, schedule.patience],
        "classes": sorted({cls.__name__ for cls in ours}),
        "processes": size,
    }
