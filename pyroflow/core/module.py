"""A PyroModule whose weights belong to the instance, not to a global name."""

import functools
import inspect
import itertools
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import pyro
import torch
from pyro.nn import PyroModule
from pyro.poutine.runtime import am_i_wrapped
from torch import nn

from pyroflow.core import private
from pyroflow.core.modes import TURN
from pyroflow.core.scopes import setting
from pyroflow.core.store import Entries

P = ParamSpec("P")
T = TypeVar("T")

_LIVE: weakref.WeakValueDictionary[Any, "Module"] = weakref.WeakValueDictionary()
IDENTITY = {"_entries", "_release", "_given_name", "_out_of_store"}  # an instance's own attributes
_NAMING = threading.RLock()
_STORE_UNUSED = ContextVar("store_unused", default=False)
_NAMES_KEPT = ContextVar("names_kept", default=False)


@contextmanager
def without_store() -> Iterator[None]:
    """No module reads or writes the parameter store: the caller trains only weights it holds."""
    with setting(_STORE_UNUSED, True):
        yield


@contextmanager
def keeping_names() -> Iterator[None]:
    """A new module does not rename those that it is given, until :func:`name_children`."""
    with setting(_NAMES_KEPT, True):
        yield


def keep_out_of_store(module: nn.Module) -> None:
    """Have ``module`` and all inside it stay out of the parameter store until they are trained."""
    for layer in module.modules():
        if isinstance(layer, Module):
            layer._out_of_store = True


def _is_training() -> bool:
    """Whether this thread collects parameters for an optimiser, as SVI and ``fit`` do."""
    # All threads share the handlers. While another has the turn, they are that thread's.
    if not (am_i_wrapped() and torch.is_grad_enabled() and TURN.acquire(blocking=False)):
        return False
    try:
        return any(getattr(handler, "param_only", False) for handler in private.HANDLERS)
    finally:
        TURN.release()


class HoldsData(nn.Module):
    """A layer whose buffers are rows of data, which the parameter store does not save."""


class Module(PyroModule):
    """Base of every flow, head and program. Calling it registers its weights with Pyro.

    Instances and copies never share a name in the parameter store, so they train independently.
    A module's entries go when the module does.

    Args:
        name: Its name in the store. The default is the class name and the lowest free number,
            or its place in the module that holds it. A newer module takes a name from an older
            one, as when a notebook cell runs again.
    """

    _entries: Entries
    _out_of_store = False

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        if name is not None and (not isinstance(name, str) or not re.fullmatch("[^./$]+", name)):
            raise ValueError(f"name is {name!r}. Pass a string with no '.', '/' or '$' in it.")
        self._given_name = name
        self._take_name(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.register()
        # PyroModule.__call__ would register the layers again, under names that instances share.
        return nn.Module.__call__(self, *args, **kwargs)

    def register(self) -> None:
        """Tell Pyro about the weights. Modules inside this one do so when they are called."""
        if self._out_of_store and _is_training():
            self._out_of_store = False
        keys = self._sync()
        if am_i_wrapped():
            for key in keys:
                pyro.param(key)

    def check_training_data(self, data: Any) -> None:
        """Called by :func:`~pyroflow.fit` with all its rows. Override it to refuse unfit ones."""

    def _sync(self) -> list[str]:
        """Take over values loaded into the store, enter ours there, and list the weights' keys."""
        if self._out_of_store or _STORE_UNUSED.get():
            return []
        entries, keys = self._entries, []
        for prefix, layer in _own_layers(self):
            for path, weight in private.weights_of(layer).items():
                if weight is not None and weight.requires_grad:
                    keys.append(entries.sync(prefix + path, weight))
            # Weights mean little without their units and batch statistics. Data stay out.
            for path, buffer in (
                () if isinstance(layer, HoldsData) else private.buffers_of(layer).items()
            ):
                if buffer is not None and buffer.is_floating_point():
                    entries.sync(prefix + path, buffer)
        entries.check_all_claimed(_LIVE)
        return keys

    def _save_to_state_dict(self, *args: Any) -> None:
        self._sync()
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._sync()
        super()._load_from_state_dict(*args)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        super().add_module(name, module)
        self._name_children()

    def _pyro_set_supermodule(self, name: str, context: object) -> None:
        """Keep our own name and context inside another PyroModule."""

    def _take_name(self, name: str | None, *, automatic: bool = False) -> None:
        with _NAMING:  # one thread may copy a module while another builds one
            if "_entries" in self.__dict__:
                self._release()
                del _LIVE[self._pyro_name]
            if name is None:
                numbered = (f"{type(self).__name__}_{number}" for number in itertools.count())
                self._pyro_name = next(n for n in numbered if _LIVE.setdefault(n, self) is self)
            else:
                if (older := _LIVE.get(name)) is not None:
                    older._given_name = None
                    older._take_name(None)
                self._pyro_name, _LIVE[name] = name, self
            self._entries = Entries(self._pyro_name, automatic=automatic or name is None)
            self._release: Callable[[], None] = weakref.finalize(self, self._entries.release)
            self._name_children()

    def _name_children(self) -> None:
        for prefix, layer in () if _NAMES_KEPT.get() else _own_layers(self):
            for key, child in private.children_of(layer).items():
                name = f"{self._pyro_name}.{prefix}{key}"
                if isinstance(child, Module):
                    if child._given_name is None and child._pyro_name != name:
                        child._take_name(name, automatic=self._entries.automatic)
                elif isinstance(child, PyroModule):
                    child._pyro_name = self._entries.scope + prefix + key

    def __getstate__(self) -> dict[str, Any]:
        self._sync()
        state = dict(super().__getstate__())
        del state["_release"], state["_entries"]
        state.pop("_out_of_store", None)  # a copy is an ordinary program
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if state["_given_name"] in _LIVE:
            self._given_name = None
        self._take_name(self._given_name)


def given_name(module: Module) -> str | None:
    return module._given_name


def is_taken(name: str | None) -> bool:
    """Whether a living module has this name in the store."""
    return name in _LIVE


def name_children(module: Module) -> None:
    module._name_children()


def _own_layers(layer: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield prefix, layer
    for key, child in private.children_of(layer).items():
        if child is not None and not isinstance(child, Module):
            yield from _own_layers(child, f"{prefix}{key}.")


class program_method(Generic[P, T]):
    """Decorator for a :class:`Module`'s ``model`` and ``guide``.

    The method registers the weights, and is itself a torch module that owns them, so that
    ``Trace_ELBO()(program.model, program.guide).parameters()`` finds them.
    """

    def __init__(self, function: Callable[Concatenate[Any, P], T]) -> None:
        self.function = function
        functools.update_wrapper(self, function)  # type: ignore[arg-type]

    def __set_name__(self, cls: type, name: str) -> None:
        self.place = cls, name

    def __get__(self, program: Module | None, cls: type | None = None) -> Callable[P, T]:
        return self.function if program is None else _BoundMethod(program, *self.place)  # type: ignore[return-value]


class _BoundMethod(nn.Module):
    def __init__(self, program: Module, cls: type, name: str) -> None:
        super().__init__()
        self.program = program
        self.place = cls, name  # unlike the decorated function, these can be pickled

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(functools.partial(getattr(*self.place), self.program))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.program.register()
        return getattr(*self.place)(self.program, *args, **kwargs)
