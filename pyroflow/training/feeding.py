"""Tensors, memory maps or a DataLoader, as batches for one program."""

import warnings
from collections.abc import Iterator, Sized
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from pyroflow.archive import fingerprint
from pyroflow.modes import global_generators
from pyroflow.rows import Rows, as_tensors, blocks, count_rows, map_rows, named_tensors, take_rows
from pyroflow.training.programs import Program

if TYPE_CHECKING:
    from pyroflow.training.batching import Schedule

SAMPLED_ROWS = 1000


class Batches:
    """A memory map stays on disk, and a batch of it is converted when it is needed."""

    def __init__(self, name: str, data: Rows, program: Program) -> None:
        self.name, self.program, self.device = name, program, program.device
        self.loader = data if isinstance(data, DataLoader) else None
        self.sampler = getattr(getattr(data, "batch_sampler", None), "sampler", None)
        self.rows: int | None
        if self.loader is None:
            start = tree_map_only(np.memmap, lambda mapped: mapped[:SAMPLED_ROWS], data)
            self.like = program.convert(name, start)
            _check_precision(name, start, self.like)
            self.data = tree_map(_in_place, data, self.like)
            self.mapped = any(isinstance(leaf, np.memmap) for leaf in tree_leaves(data))
            self.rows = count_rows(name, self.data)
        else:
            whole = isinstance(data.dataset, IterableDataset) or self.sharded
            source = data.dataset if whole else self.sampler
            counts_rows = data.batch_sampler is not None
            self.rows = len(source) if counts_rows and isinstance(source, Sized) else None
        if self.rows == 0:
            raise ValueError(f"{name} has no rows. Pass at least one.")

    @property
    def sharded(self) -> bool:
        return isinstance(self.sampler, DistributedSampler)

    @property
    def generators(self) -> list[torch.Generator]:
        """Those that decide the order of the rows and the program's noise."""
        own = [getattr(holder, "generator", None) for holder in (self.loader, self.sampler)]
        used = (torch.device("cpu"), self.device)
        shared = [each for each in global_generators() if each.device in used]
        return [*shared, *(each for each in own if each is not None)]

    @property
    def fixed_rows(self) -> Rows | None:
        """All the rows, if they are known beforehand and the same in each epoch."""
        if self.loader is None:
            return self.data
        dataset = self.loader.dataset
        if type(dataset) is TensorDataset:
            return dataset.tensors
        return dataset if isinstance(dataset, Tensor | np.ndarray) else None

    def fingerprint(self) -> str:
        """The number of rows, and a hash of some that are spread over them."""
        if (rows := self.fixed_rows) is None or self.rows is None:
            return str(self.rows)
        every = slice(None, None, max(1, self.rows // SAMPLED_ROWS))
        spread = (
            as_tensors("", rows[every]) if isinstance(rows, np.ndarray) else take_rows(rows, every)
        )
        return f"{self.rows} {fingerprint(dict(named_tensors('', spread)))}"

    def in_order(self, size: int) -> Iterator[Rows]:
        """Every row once, in batches of at most ``size``."""
        for batch in [self.data] if self.loader is None else self._loaded():
            for part in blocks(count_rows(self.name, batch), size):
                yield self._ready(take_rows(batch, part))

    def epoch(self, schedule: "Schedule", seed: int, number: int = 0) -> Iterator[Rows]:
        """A loader's own batches, or this process's part of the rows in a new order."""
        if self.loader is not None:
            if isinstance(self.sampler, DistributedSampler):
                self.sampler.set_epoch(number)
            yield from map(self._ready, self._loaded())
        elif schedule.steps == 1:  # in order, as parameters may belong to rows
            yield self._ready(self.data)
        else:
            rank, size = schedule.shard
            shared = torch.Generator().manual_seed(seed) if size > 1 else None
            order = torch.randperm(self.rows or 0, generator=shared)
            for part in order.tensor_split(schedule.steps):
                if len(own := part[rank::size]):
                    yield self._ready(take_rows(self.data, own))

    def _loaded(self) -> Iterator[Rows]:
        loader: Any = self.loader
        return (self.program.convert(self.name, batch) for batch in loader)

    def _ready(self, batch: Rows) -> Rows:
        if self.loader is None and self.mapped:
            batch = map_rows(lambda part, like: part.to(like.dtype, copy=True), batch, self.like)
        if self.device is None:
            return batch
        return map_rows(lambda part: part.to(self.device), batch)


def _in_place(given: Any, converted: Any) -> Any:
    if not isinstance(given, np.memmap):
        learned = isinstance(converted, Tensor) and converted.requires_grad
        return converted.detach() if learned else converted
    with warnings.catch_warnings(action="ignore"):  # it may be read-only, and is only read
        return torch.from_numpy(given)


def _check_precision(name: str, given: Rows, converted: Rows) -> None:
    """Refuse float64 columns, such as timestamps, whose differences float32 would round away."""
    pairs = zip(tree_leaves(given), tree_leaves(converted), strict=True)
    for before, after in pairs:
        if before is after or after.dtype != torch.float32 or not after.dim() or len(after) < 10:
            continue
        sample = np.asarray(before[:SAMPLED_ROWS], dtype=np.float64)
        varies = np.ptp(sample, axis=0) > 16 * np.spacing(np.abs(sample).max(0))  # past rounding
        error = np.abs(after[:SAMPLED_ROWS].numpy(force=True) - sample).max(0)
        if ((error > 0.01 * (spread := sample.std(0))) & varies).any():
            raise ValueError(
                f"{name} has values near {np.abs(sample).max():.3g} that vary by as little as "
                f"{np.min(spread):.3g}, which float32 cannot hold. Subtract their mean, or pass "
                "float64 tensors to a float64 program."
            )
