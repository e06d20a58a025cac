"""Saved ``pyro.param``s, whose names another model may be using by the time they are loaded.

Only a run shows which names a program uses, and neither ``save`` nor ``load`` has data for one. So
a value whose name is taken waits until the store is asked for it from inside the loaded program.
"""

import inspect
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyro
from pyro.params.param_store import ParamStoreDict
from torch import Tensor
from torch.distributions.constraints import Constraint
from torch.utils.weak import WeakIdKeyDictionary

from pyroflow.core import private, store


class _Saved(NamedTuple):
    name: str
    value: Tensor
    constraint: Constraint
    entry_points: list[Callable[[], Any]]  # weak references

    def is_for(self, test: Callable[[Any], bool]) -> bool:
        return any((code := held()) is not None and test(code) for held in self.entry_points)


# Oldest first, by the tensor in their way: clearing the store or assigning to a name cancels them.
_WAITING = WeakIdKeyDictionary()


class _WatchedStore(ParamStoreDict):
    """The store's class while values wait. A handler would not hear a blocked or a plain call."""

    def __getitem__(self, name: str) -> Tensor:
        if not _WAITING:
            self.__class__ = ParamStoreDict  # type: ignore[assignment]
        elif (current := private.stored_values()[name]) in _WAITING:
            due = [s for s in _WAITING[current] if s.name == name and s.is_for(_is_running)]
            if due:
                others = [s for s in _WAITING.pop(current) if id(s) not in map(id, due)]
                store.replace(name, due[-1].value, due[-1].constraint)
                for saved in others:
                    _wait(saved)
        return ParamStoreDict.__getitem__(self, name)


def restore(name: str, value: Tensor, constraint: Constraint, entry_points: list[Any]) -> None:
    """Put ``value`` in the store: now if ``name`` is free, or else when the program asks."""
    if name in pyro.get_param_store():
        _wait(_Saved(name, value, constraint, [*map(_weakly, entry_points)]))
    else:
        store.replace(name, value, constraint)


def seen_by(entry_points: list[Any]) -> Iterator[tuple[str, Tensor, Constraint]]:
    """Each name, unconstrained value and constraint that the program would get if it asked."""
    own = {*map(id, entry_points)}
    for name, value in store.snapshot().items():
        if not name.startswith(store.PREFIX):
            waiting = (s for s in _WAITING.get(value, ()) if s.name == name)
            due = [s[:3] for s in waiting if s.is_for(lambda code: id(code) in own)]
            yield due[-1] if due else (name, value, private.stored_constraints()[name])


def _wait(saved: _Saved) -> None:
    params = pyro.get_param_store()
    if (current := private.stored_values().get(saved.name)) is not None:
        earlier = [s for s in _WAITING.get(current, ()) if s.is_for(lambda _: True)]
        _WAITING[current] = [*earlier, saved]
        params.__class__ = _WatchedStore


def _weakly(code: Any) -> Callable[[], Any]:
    return weakref.ref(code) if type(code).__weakrefoffset__ else lambda: code


def _is_running(code: Any) -> bool:
    """Whether this thread is inside a call of that function, or of a method of that object."""
    frame = inspect.currentframe()
    while frame is not None and not _is_call(frame, code):
        frame = frame.f_back
    return frame is not None


def _is_call(frame: types.FrameType, code: Any) -> bool:
    running = frame.f_code
    if not isinstance(code, types.FunctionType):
        owner = code if isinstance(code, type) else type(code)
        is_method = running.co_argcount > 0 and hasattr(owner, running.co_name)
        return is_method and frame.f_locals.get(running.co_varnames[0]) is code
    # The functions that one factory makes share their code, and differ in their closures.
    cells = zip(running.co_freevars, code.__closure__ or (), strict=True)
    return running is code.__code__ and all(
        name not in frame.f_locals or frame.f_locals[name] is cell.cell_contents
        for name, cell in cells
    )
