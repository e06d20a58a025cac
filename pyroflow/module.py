"""A PyroModule whose weights belong to the instance, not to a global name."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import pyro
from pyro.nn import PyroModule
from pyro.poutine.runtime import am_i_wrapped
from torch import nn

from pyroflow.store import DIVIDER, Entries

P = ParamSpec("P")
T = TypeVar("T")

_LIVE: weakref.WeakValueDictionary[str, "Module"] = weakref.WeakValueDictionary()


class Statistics(nn.Module):
    """A layer whose buffers the weights depend on, so the parameter store saves them too."""


class Module(PyroModule):
    """Base of every flow, head and program. Calling it registers its weights with Pyro.

    Instances and copies never share a name in the parameter store, so they train independently
    and the store never needs clearing. A module's entries go when the module does.

    Args:
        name: Its name in the store. The default is the class name and the lowest free number.
            A newer module takes the name from an older one, as when a notebook cell runs again.
    """

    _entries: Entries

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        if name is not None and (not isinstance(name, str) or not name or DIVIDER in name):
            raise ValueError(f"name is {name!r}. Pass a non-empty string without {DIVIDER!r}.")
        self._take_name(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.register()
        # PyroModule.__call__ would register the layers again, under names that instances share.
        return nn.Module.__call__(self, *args, **kwargs)

    def register(self) -> None:
        """Tell Pyro about the weights. Modules inside this one do so when they are called."""
        entries, traced = self._entries, am_i_wrapped()
        entries.check_all_claimed(type(self).__name__, _LIVE)
        for prefix, layer in _own_layers(self):
            for path, weight in layer._parameters.items():
                if weight is not None and weight.requires_grad:
                    key = entries.sync(prefix + path, weight)
                    if traced:
                        pyro.param(key)
            if isinstance(layer, Statistics):
                for path, buffer in layer.named_buffers(recurse=False):
                    entries.sync(prefix + path, buffer)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        super().add_module(name, module)
        self._name_children()

    def _pyro_set_supermodule(self, name: str, context: object) -> None:
        """Keep our own name and context inside another PyroModule."""

    def _take_name(self, name: str | None) -> None:
        if "_entries" in self.__dict__:
            self._release()
            del _LIVE[self._pyro_name]
        if name is None:
            numbered = (f"{type(self).__name__}_{number}" for number in itertools.count())
            self._pyro_name = next(n for n in numbered if _LIVE.setdefault(n, self) is self)
        else:
            if (older := _LIVE.get(name)) is not None:
                older._take_name(None)
            self._pyro_name, _LIVE[name] = name, self
        self._entries = Entries(self._pyro_name, automatic=name is None)
        self._release: Callable[[], None] = weakref.finalize(self, self._entries.release)
        self._name_children()

    def _name_children(self) -> None:
        named = not self._entries.automatic
        for prefix, layer in _own_layers(self):
            if layer is not self and isinstance(layer, PyroModule):
                layer._pyro_name = f"{self._pyro_name}.{prefix[:-1]}"
            for key, child in layer._modules.items():
                if named and isinstance(child, Module) and child._entries.automatic:
                    child._take_name(f"{self._pyro_name}.{prefix}{key}")

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        del state["_release"]
        state["_pyro_name"] = None if state.pop("_entries").automatic else self._pyro_name
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        name = state["_pyro_name"]
        self._take_name(None if name is None or name in _LIVE else name)


def owners(param_names: Iterable[str]) -> list[Module]:
    """The live modules that registered any of these parameters."""
    names = dict.fromkeys(name.partition(DIVIDER)[0] for name in param_names)
    return [module for name in names if (module := _LIVE.get(name)) is not None]


def _own_layers(layer: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield prefix, layer
    for key, child in layer._modules.items():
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
        return self if program is None else _BoundMethod(program, *self.place)  # type: ignore[return-value]


class _BoundMethod(nn.Module):
    def __init__(self, program: Module, cls: type, name: str) -> None:
        super().__init__()
        self.program = program
        self.place = cls, name  # unlike the decorated function, these can be pickled

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.program.register()
        return getattr(*self.place).function(self.program, *args, **kwargs)
