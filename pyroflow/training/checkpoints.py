"""A fit's whole state on disk, from which it goes on as if it had never stopped."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyroflow.core import archive
from pyroflow.core.checks import check_positive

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


class Keeper:
    """Reads and writes one run's checkpoint. ``identity`` is what a resumed run must share."""

    def __init__(self, checkpoint: Checkpoint, identity: dict[str, Any]) -> None:
        self.checkpoint, self.identity, self.written = checkpoint, identity, time.monotonic()

    @property
    def due(self) -> bool:
        return time.monotonic() - self.written >= self.checkpoint.seconds

    def write(self, numbers: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        archive.write(self.checkpoint.path, _KIND, [self.identity, numbers], tensors)
        self.written = time.monotonic()

    def read(self) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
        if not Path(self.checkpoint.path).exists():
            return None
        _, (identity, numbers), tensors = archive.read(self.checkpoint.path, _KIND)
        if changed := [name for name, value in self.identity.items() if identity[name] != value]:
            raise self._other_run(f"with other {' and '.join(changed)}")
        return numbers, tensors

    @torch.no_grad()
    def assign(self, state: dict[str, Tensor], saved: dict[str, Tensor]) -> None:
        """Copy the ``saved`` tensors into the run's own."""
        ours, theirs = ({(name, t.shape) for name, t in side.items()} for side in (state, saved))
        if differing := sorted({name.rpartition(":")[0] for name, _ in ours ^ theirs}):
            raise self._other_run(f"whose program differs from this one at {differing[:5]}")
        for name, tensor in state.items():
            tensor.copy_(saved[name])

    def _other_run(self, how: str) -> ValueError:
        return ValueError(
            f"{self.checkpoint.path} is the checkpoint of a run {how}. Repeat that run's call, "
            "with its seed, or start afresh with another path."
        )
