"""Tensors, memory maps, sparse matrices or a DataLoader, as batches for one program."""

import itertools
from collections.abc import Iterator, Sized
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from pyroflow.core.archive import fingerprint
from pyroflow.core.checks import MAX_DRAWN_VALUES
from pyroflow.core.modes import forked, global_generators
from pyroflow.core.private import pytree
from pyroflow.core.rows import (
    Deferred,
    Rows,
    as_plain,
    as_tensors,
    blocks,
    count_rows,
    deferring,
    map_rows,
    named_tensors,
    row_counts,
    take_rows,
)
from pyroflow.programs.program import Program

SAMPLED_ROWS = 1000


class Batches:
    """A memory map stays on disk, and a sparse matrix sparse, until a batch of it is needed.

    Attributes:
        rows: Their number; of the longest part, if they differ; ``None`` for a stream.
        are_rows: Whether every part has one entry for each row, so that batches can be cut.
    """

    def __init__(self, name: str, data: Rows, program: Program) -> None:
        self.name, self.program, self.device = name, program, program.device
        self.loader = data if isinstance(data, DataLoader) else None
        self.sampler = getattr(getattr(data, "batch_sampler", None), "sampler", None)
        self.rows: int | None
        self.are_rows, self.deferred = True, False
        if self.loader is None:
            self.data = pytree.tree_map_only(
                Tensor, _as_constant, deferring(name, data, program.dtype)
            )
            _check_precision(name, data, self.data)
            self.deferred = any(
                isinstance(leaf, Deferred) for leaf in pytree.tree_leaves(self.data)
            )
            self.rows, self.are_rows = (
                size_of(self.data),
                len({*row_counts(self.data).values()}) == 1,
            )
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

    def first(self, size: int | None = None) -> Rows:
        """The first ``size`` rows, or all; at most a loader's first batch."""
        if self.loader is None:
            return next(self.in_order(size))
        with forked():  # a loader draws from the generator
            if (batch := next(self._loaded(self.loader), None)) is None:
                raise ValueError(f"{self.name} has no rows. Pass at least one.")
        return self._ready(take_rows(batch, slice(size)))

    def in_order(self, size: int | None = None) -> Iterator[Rows]:
        """Every row once, in the data's order. With no ``size``, batches are not cut."""
        for batch in [self.data] if self.loader is None else self._loaded(_unshuffled(self.loader)):
            if size is not None:
                parts = blocks(count_rows(self.name, batch), size)
                yield from (self._ready(take_rows(batch, part)) for part in parts)
            else:
                yield self._ready(pytree.tree_map_only(Deferred, self._all_of, batch))

    def epoch(
        self, steps: int, whole: bool, shard: tuple[int, int], seed: int, number: int = 0
    ) -> Iterator[Rows]:
        """A loader's own batches, or one process's part of the rows in a new order.

        Args:
            steps: The number of batches.
            whole: Give all the rows in each.
            shard: This process's rank, and the number of processes.
            seed: Of the order, if processes share it.
            number: The epoch's.
        """
        if self.loader is not None:
            if isinstance(self.sampler, DistributedSampler):
                self.sampler.set_epoch(number)
            for _ in range(steps if whole else 1):
                yield from map(self._ready, self._loaded(self.loader))
        elif whole:  # in order, as parameters may belong to rows
            yield from itertools.repeat(self._everything, steps)
        else:
            rank, size = shard
            shared = torch.Generator().manual_seed(seed) if size > 1 else None
            order = torch.randperm(self.rows or 0, generator=shared)
            for part in order.tensor_split(steps):
                if len(own := part[rank::size]):
                    yield self._ready(take_rows(self.data, own))

    @cached_property
    def _everything(self) -> Rows:
        return self.first()

    def _all_of(self, part: Deferred) -> Tensor:
        if part.shape.numel() > MAX_DRAWN_VALUES:
            raise ValueError(
                f"The program needs all of {self.name} in one call, which is "
                f"{part.shape.numel():,} values. The limit is {MAX_DRAWN_VALUES:,}. Let it take a "
                'batch, with pyro.plate("data", N, subsample=torch.arange(len(x))).'
            )
        return part[:]

    def _loaded(self, loader: DataLoader) -> Iterator[Rows]:
        converted = (as_tensors(self.name, batch, self.program.dtype) for batch in loader)
        return (pytree.tree_map_only(Tensor, _as_constant, batch) for batch in converted)

    def _ready(self, batch: Rows) -> Rows:
        if self.device is None:
            return batch
        return map_rows(lambda part: part.to(self.device), batch)


def size_of(batch: Rows) -> int:
    """Its rows; those of its longest part, if they differ. Scalars alone count as one row."""
    return max(row_counts(batch).values(), default=1)


def _as_constant(part: Tensor) -> Tensor:
    """Autograd must neither reach it nor refuse it."""
    if part.is_inference() and not torch.is_inference_mode_enabled():
        return map_rows(torch.clone, part) if part.dim() else part.clone()
    return part.detach() if part.requires_grad else part


def _unshuffled(loader: DataLoader) -> DataLoader:
    """A loader of the same rows, each once, in the order of its data set."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if isinstance(loader.dataset, IterableDataset):
        return loader
    size = getattr(sampler, "batch_size", 1)
    source = sampler.sampler if isinstance(sampler, BatchSampler) else sampler
    if isinstance(source, SequentialSampler | RandomSampler | WeightedRandomSampler):
        order: Any = range(len(loader.dataset))  # type: ignore[arg-type]
    else:
        order = np.unique(np.hstack([*source])).tolist()
    if loader.batch_sampler is not None or isinstance(sampler, BatchSampler):
        order = BatchSampler(order, size, drop_last=False)
    how = (
        {"batch_sampler": order} if loader.batch_sampler else {"sampler": order, "batch_size": None}
    )
    workers = {name: getattr(loader, name) for name in ("num_workers", "worker_init_fn")}
    return DataLoader(loader.dataset, collate_fn=loader.collate_fn, **how, **workers)


def _check_precision(name: str, given: Rows, converted: Rows) -> None:
    """Refuse float64 columns, such as timestamps, whose differences float32 would round away."""
    pairs = zip(pytree.tree_leaves(given), pytree.tree_leaves(converted), strict=True)
    for before, after in pairs:
        dtypes = (getattr(part, "dtype", None) is torch.float32 for part in (before, after))
        if [*dtypes] != [False, True] or size_of(after) < 10:
            continue
        before = after.source if isinstance(after, Deferred) else before
        some = slice(min(SAMPLED_ROWS, 10 + 2**22 // max(1, after.shape[1:].numel())))
        sample = as_plain(before[some])
        sample = np.asarray(sample.toarray() if hasattr(sample, "toarray") else sample, np.float64)
        varies = np.ptp(sample, axis=0) > 16 * np.spacing(np.abs(sample).max(0))  # past rounding
        error = np.abs(after[some].numpy(force=True) - sample).max(0)
        if ((error > 0.01 * (spread := sample.std(0))) & varies).any():
            raise ValueError(
                f"{name} has values near {np.abs(sample).max():.3g} that vary by as little as "
                f"{np.min(spread):.3g}, which float32 cannot hold. Subtract their mean, or pass "
                "float64 tensors to a float64 program."
            )
