"""Programs as users give them, and the batches that they are called with."""

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from pyro import poutine
from pyro.poutine import Trace
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from pyroflow.rows import Rows, as_tensors, blocks, count_rows, map_rows, take_rows


@dataclass(frozen=True)
class Program:
    """A model and guide, the modules known to own them, and whether they broadcast over draws."""

    model: Callable[..., Any]
    guide: Callable[..., Any]
    modules: tuple[nn.Module, ...] = ()
    parallel: bool = False

    @classmethod
    def of(cls, program: Any) -> "Program":
        """From an object with ``model`` and ``guide``, a pair of them, or a model alone."""
        if hasattr(program, "model") and hasattr(program, "guide"):
            model, guide = program.model, program.guide
        elif isinstance(program, tuple | list) and len(program) == 2:
            model, guide = program
        else:
            model, guide = program, None
        guide = _no_guide if guide is None else guide
        if not (callable(model) and callable(guide)):
            raise TypeError(
                f"program is a {type(program).__name__}. Pass a (model, guide) pair, or an object "
                "with model and guide methods."
            )
        holders = [getattr(function, "__self__", function) for function in (model, guide)]
        modules = tuple(part for part in (program, *holders) if isinstance(part, nn.Module))
        return cls(model, guide, modules, getattr(program, "parallel", False) is True)

    def convert(self, name: str, data: Rows) -> Rows:
        """``data`` as tensors; arrays take the dtype of the program's weights."""
        like = self._some_weight()
        return as_tensors(name, data, None if like is None else like.dtype)

    def to_device(self, batch: Rows) -> Rows:
        like = self._some_weight()
        return batch if like is None else map_rows(lambda part: part.to(like.device), batch)

    def _some_weight(self) -> torch.Tensor | None:
        return next((weight for module in self.modules for weight in module.parameters()), None)


def arguments(batch: Rows) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple as positional arguments, a dict as keywords, and anything else as the only one."""
    if isinstance(batch, dict):
        return (), batch
    return (tuple(batch) if isinstance(batch, tuple | list) else (batch,)), {}


def trace(function: Callable[..., Any], batch: Rows) -> Trace:
    """The trace of a model or guide on ``batch``."""
    args, kwargs = arguments(batch)
    return poutine.trace(function).get_trace(*args, **kwargs)


class Batches:
    """Tensors or a DataLoader, as a source of batches for one program."""

    def __init__(self, name: str, data: Rows, program: Program) -> None:
        self.name, self.program = name, program
        self.loader = data if isinstance(data, DataLoader) else None
        self.rows: int | None
        if self.loader is None:
            self.data = program.convert(name, data)
            self.rows = count_rows(name, self.data)
            _check_precision(name, data, self.data)
        else:
            streamed = isinstance(data.dataset, IterableDataset)
            source = data.dataset if streamed else getattr(data.batch_sampler, "sampler", None)
            counts_rows = data.batch_sampler is not None
            self.rows = len(source) if counts_rows and isinstance(source, Sized) else None
        if self.rows == 0:
            raise ValueError(f"{name} has no rows. Pass at least one.")

    def in_order(self, size: int) -> Iterator[Rows]:
        """Every row once, in batches of at most ``size``."""
        for batch in [self.data] if self.loader is None else self._loaded():
            for part in blocks(count_rows(self.name, batch), size):
                yield self.program.to_device(take_rows(batch, part))

    def epoch(self, steps: int) -> Iterator[Rows]:
        """A loader's own batches, or all rows shuffled into ``steps`` batches of equal size."""
        if self.loader is not None:
            return map(self.program.to_device, self._loaded())
        if steps == 1:  # in order, as parameters may belong to rows
            return iter([self.program.to_device(self.data)])
        parts = torch.randperm(count_rows(self.name, self.data)).tensor_split(steps)
        return (self.program.to_device(take_rows(self.data, part)) for part in parts)

    def _loaded(self) -> Iterator[Rows]:
        return (
            self.program.convert(self.name, batch) for batch in cast(DataLoader[Any], self.loader)
        )


def _check_precision(name: str, given: Rows, converted: Rows) -> None:
    """Refuse float64 columns, such as timestamps, whose differences float32 would round away."""
    pairs = zip(tree_leaves(given), tree_leaves(converted), strict=True)
    for before, after in pairs:
        if before is after or after.dtype != torch.float32 or not after.dim() or len(after) < 10:
            continue
        sample = np.asarray(before[:1000], dtype=np.float64)
        error = np.abs(after[:1000].numpy(force=True) - sample).max(0)
        if ((error > 0.01 * (spread := sample.std(0))) & (np.ptp(sample, axis=0) > 0)).any():
            raise ValueError(
                f"{name} has values near {np.abs(sample).max():.3g} that vary by as little as "
                f"{np.min(spread):.3g}, which float32 cannot hold. Subtract their mean, or pass "
                "float64 tensors to a float64 program."
            )


def _no_guide(*args: Any, **kwargs: Any) -> None:
    pass
