"""Training steps that skip Pyro, Python and autograd, by replaying an earlier step's operations."""

import functools
import sys
import types
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pyroflow.core import private
from pyroflow.core.private import pytree
from pyroflow.core.rows import Rows
from pyroflow.training.recording import record

MAX_SHAPES = 8
# A recording costs about twenty steps, and one made in the first epoch only serves for that.
WAIT, WAIT_WITH_CHECKS = 5, 40
_KNOWN = "torch.", "pyro.", "pyroflow."
_CONTENTS = {*private.REGISTERED, *private.HOOKS, "_model"}
_PLAIN = bool, int, float, str, types.NoneType, torch.dtype, torch.device


class Replay:
    """Stands in for ``step``, by a :class:`Replayer` where that is safe or is ``wanted``."""

    def __init__(self, step: Callable[[Rows], Any], wanted: bool | None) -> None:
        self.step, self.current, self.wanted = step, step, wanted
        self.settings: list[Any] | None = None
        self.is_safe = False

    def __call__(self, batch: Rows) -> Any:
        return self.current(batch)

    def is_outdated(self, parts: list[Any], *others: Any) -> bool:
        """Whether anything that steers the ``parts`` has changed since the last call."""
        found, before = [*others], self.settings
        try:
            is_stock = settings(parts, found, set()) and not private.has_global_hooks()
            self.settings, self.is_safe = found, is_stock if self.wanted is None else self.wanted
            return found != before
        except Exception:  # what cannot be watched is not replayed
            self.settings, self.is_safe = None, False
            return True

    def restart(self, weights: list[Tensor], buffers: list[Tensor], checked: bool) -> None:
        self.current = self.step
        if self.is_safe and all(weight.is_cpu for weight in weights):
            self.current = Replayer(self.step, buffers, WAIT_WITH_CHECKS if checked else WAIT)


@dataclass
class _Attempt:
    due: int
    seen: int = 0
    run: Callable[..., Any] | None = None
    verified: bool = False

    def give_up(self) -> None:
        """For now: a branch that changed once, as when units settle, may not do so again."""
        self.run, self.verified, self.due = None, False, 3 * self.seen


class Replayer:
    """Stands in for ``step``, a function from a batch to tensors.

    A recording is used only once it has matched ``step`` bit for bit in another step, and only
    while each value that Python read from a tensor stays the same. So it changes no result.

    Args:
        step: It may draw from torch's generator on the CPU, and write to ``buffers``.
        buffers: They are put back if a replay has to be abandoned.
        wait: How often a shape of batch must come before it is recorded.
    """

    def __init__(self, step: Callable[[Rows], Any], buffers: list[Tensor], wait: int) -> None:
        self.step, self.buffers, self.wait = step, buffers, wait
        self.copies = [buffer.detach().clone() for buffer in buffers]
        self.attempts: dict[Hashable, _Attempt] = {}

    def __call__(self, batch: Rows) -> Any:
        leaves = pytree.tree_flatten(batch)[0]
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        key = tuple(_layout(leaf) for leaf in leaves)
        if key not in self.attempts and len(self.attempts) >= MAX_SHAPES:
            return self.step(batch)
        attempt = self.attempts.setdefault(key, _Attempt(self.wait))
        attempt.seen += 1
        if attempt.run is None and attempt.seen < attempt.due:
            return self.step(batch)
        rewind = self._mark()
        try:
            if attempt.run is None:
                result, attempt.run = record(lambda: self.step(batch), tensors)
                if attempt.run is None:
                    attempt.give_up()
                return result
            result = attempt.run(*tensors)
            if attempt.verified:
                return result
            replayed = pytree.tree_map_only(Tensor, torch.clone, self._with_effects(result))
        except Exception:  # if the fault is the program's, the ordinary step raises it
            attempt.give_up()
            rewind()
            return self.step(batch)
        rewind()
        result = self.step(batch)
        attempt.verified = all(map(_same, replayed, self._with_effects(result)))
        if not attempt.verified:
            attempt.give_up()
        return result

    @torch.no_grad()
    def _mark(self) -> Callable[[], None]:
        generator = torch.get_rng_state()
        if self.buffers:
            private.copy_each_(self.copies, self.buffers)

        @torch.no_grad()
        def rewind() -> None:
            torch.set_rng_state(generator)
            if self.buffers:
                private.copy_each_(self.buffers, self.copies)

        return rewind

    def _with_effects(self, result: Any) -> list[Any]:
        return [*pytree.tree_leaves(result), *self.buffers, torch.get_rng_state()]


def _layout(leaf: object) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype
    return leaf if isinstance(leaf, _PLAIN) else id(leaf)


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.shape == second.shape and torch.equal(first.to_dense(), second.to_dense())


def settings(value: Any, found: list[Any], seen: set[int]) -> bool:
    """List all that steers ``value`` in ``found``. Say if only pyroflow, Pyro and torch do.

    A user's code may depend on Python state that no recording would see change.
    """
    if isinstance(value, _PLAIN):
        found.append(value)
        return True
    if isinstance(value, Tensor):
        found.append(
            (id(value), value.layout == torch.strided and value.data_ptr(), value.requires_grad)
        )
        return not private.has_gradient_hooks(value)
    if id(value) in seen or isinstance(value, weakref.ref):  # as transforms cache their inverses
        return True
    seen.add(id(value))
    if isinstance(value, type):
        return _is_known(value)
    known, parts = True, value
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
        found.append(value)
        known = f"{value.__module__}.".startswith(_KNOWN)
        parts = [cell.cell_contents for cell in getattr(value, "__closure__", None) or () if known]
    elif isinstance(value, functools.partial):  # as Pyro's handlers make
        parts = value.func, *value.args, *value.keywords.values()
    elif isinstance(value, dict):
        parts = value.values()
    elif not isinstance(value, list | tuple | set):
        known, own = _is_known(value.__class__), getattr(value, "__dict__", {})
        found.append(value.__class__)
        parts = own.values()
        if isinstance(value, nn.Module):
            parts = [p for name, p in own.items() if name[0] != "_" or (name in _CONTENTS and p)]
    return all([known, *(settings(part, found, seen) for part in parts)])


@functools.lru_cache
def _is_known(cls: Any) -> bool:
    bases = (base.__module__ for base in cls.__mro__[1:])
    return cls.__module__.startswith(_KNOWN) and all(
        module.startswith(_KNOWN) or module.partition(".")[0] in sys.stdlib_module_names
        for module in bases
    )
