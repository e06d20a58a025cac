"""The processes that share a fit under ``torchrun``, or one process alone."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from pyroflow.core.modes import forked
from pyroflow.core.scopes import setting
from pyroflow.training.schedule import Schedule
from pyroflow.training.stepping import Result
from pyroflow.training.weights import Weights

T = TypeVar("T")

_ALONE = ContextVar("alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """Under ``torchrun``, let this process :func:`fit` a model of its own."""
    with setting(_ALONE, True):
        yield


class Ranks:
    """Every process must make the same calls, in the same order."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        if _ALONE.get() or not distributed.is_available():
            return
        if distributed.is_torchelastic_launched() and not distributed.is_initialized():
            distributed.init_process_group()
        if distributed.is_initialized():
            self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
            self.host = _host_group(distributed.group.WORLD)

    @property
    def shard(self) -> tuple[int, int]:
        return self.rank, self.size

    @contextmanager
    def own_noise(self) -> Iterator[int]:
        """A seed that all share. They draw different noise, and leave as alike as they came."""
        if self.size == 1:
            yield 0
            return
        seed = self.gather(int(torch.randint(2**62, ())))[0]
        with forked(seed - 1 - self.rank):
            yield seed

    def pooled(
        self, results: Iterator[Result], weights: Weights, schedule: Schedule
    ) -> Iterator[Result]:
        """For as long as any process has a batch, the result of all their rows."""
        if self.size == 1:
            yield from results
            return
        while True:
            with self.together(0, 0) as totals:
                own = next(results, None)
                totals[:] = own.rows if own else 0, len(weights.average)
            rows, count = totals
            if not rows:
                return
            if count != self.size * len(tensors := [*weights.average]):
                raise ValueError(
                    "The processes' programs have different weights. Use all in step 1."
                )
            like = tensors[0].real
            own = own or Result(
                like.new_zeros(()), [None] * len(tensors), 0, None, weights.steps + 1
            )
            factor = own.rows / rows if schedule.scaled else 1.0
            pairs = zip(tensors, own.gradients, strict=True)
            parts = [torch.zeros_like(w) if g is None else g * factor for w, g in pairs]
            loss = own.loss.to(like) * factor
            self.add_up([loss, *parts], [b for b in weights.buffers if b.is_floating_point()])
            rows /= self.size if schedule.whole else 1
            yield own._replace(loss=loss, gradients=parts, rows=rows)

    def check_same(self, identity: dict[str, Any]) -> None:
        everyone = self.gather(identity)
        if names := [name for name in identity if any(i[name] != identity[name] for i in everyone)]:
            raise ValueError(
                f"The processes differ in their {' and '.join(names)}. Give each the same call and "
                "all the data, with one seed before pf.split_reference. To fit a model of its own "
                "in each, use `with pf.alone():`."
            )

    def gather(self, value: T) -> list[T]:
        """Each process's ``value``."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self.host)
        return values

    @contextmanager
    def together(self, *counts: float) -> Iterator[list[float]]:
        """An error inside stops every process. On leaving, the list holds its sums over them."""
        totals = [*counts]
        if self.size == 1:
            yield totals
            return
        failed = True
        try:
            yield totals
            failed = False
        finally:
            message = torch.tensor([failed, *totals], dtype=torch.float64)
            distributed.all_reduce(message, group=self.host)
        failures, *totals[:] = message.tolist()
        if failures:
            raise RuntimeError(f"Rank {self.rank} stops because another failed. See its error.")

    @torch.no_grad()
    def add_up(self, tensors: Sequence[Tensor], firsts: Sequence[Tensor] = ()) -> None:
        """In place: sum ``tensors`` over the processes, and give ``firsts`` rank 0's values."""
        if self.rank:
            for tensor in firsts:
                tensor.zero_()
        every = [*tensors, *firsts]
        for kind in dict.fromkeys((tensor.dtype, tensor.device) for tensor in every):
            alike = [tensor for tensor in every if (tensor.dtype, tensor.device) == kind]
            flat = torch.cat([tensor.flatten() for tensor in alike])
            distributed.all_reduce(flat, group=self.host if flat.is_cpu else None)
            for tensor, part in zip(alike, flat.split([t.numel() for t in alike]), strict=True):
                tensor.copy_(part.view(tensor.shape))


@functools.cache
def _host_group(world: Any) -> Any:
    """For tensors on the CPU, which the GPUs' backend does not take."""
    return world if "gloo" in distributed.get_backend() else distributed.new_group(backend="gloo")
