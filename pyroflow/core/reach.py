"""The modules and weights that a user's function or object can reach, by the names it uses."""

import dis
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

from pyro.poutine.trace_messenger import TraceHandler
from torch import Tensor, nn
from torch.distributions import Distribution, Transform

from pyroflow.core import private

_LIBRARIES = {"torch", "pyro", "pyroflow", "numpy", "pandas", "scipy", "sklearn", "matplotlib"}


class Reach:
    """Follows closures, globals, containers and attributes, but does not enter a module it finds.

    Attributes:
        parts: What it found.
    """

    def __init__(self, start: object) -> None:
        self.parts: dict[str, Any] = {}
        self._seen = {id(start): start}
        for name, child in self._children(start):
            self._visit(name, child)

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, int | float | str | types.NoneType) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, nn.Module | nn.Parameter | Transform) or _is_weight(value):
            self.parts[f"{path}#{len(self.parts)}" if path in self.parts else path] = value
            return
        for name, child in self._children(value):
            self._visit(".".join(filter(None, (path, name))), child)

    def _children(self, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict):
            yield from ((str(key), child) for key, child in value.items())
        elif isinstance(value, list | tuple):
            yield from ((str(place), child) for place, child in enumerate(value))
        elif isinstance(value, functools.partial):  # as Pyro's handlers make
            yield from (("", child) for child in (value.func, *value.args))
            yield from value.keywords.items()
        elif isinstance(value, types.MethodType):
            yield "", value.__self__
        elif isinstance(value, TraceHandler):
            yield "", value.fn
        elif isinstance(value, property):
            yield "", value.fget
        elif isinstance(value, types.FunctionType):
            yield from self._variables(value)
        elif isinstance(value, type):
            for base in filter(_is_users, value.__mro__):
                for name, child in vars(base).items():
                    yield "" if callable(child) else name, getattr(child, "__func__", child)
        elif _is_users(type(value)) or isinstance(value, types.SimpleNamespace | Distribution):
            slots = (
                name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())
            )
            own = {name: getattr(value, name, None) for name in slots} | getattr(
                value, "__dict__", {}
            )
            yield from (
                (name, child) for name, child in own.items() if name not in private.REGISTERED
            )
            yield "", type(value)

    def _variables(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        code = function.__code__
        mine = is_users_code(function)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType():
                yield name if mine else "", cell.cell_contents
        if not mine:
            return
        yield "defaults", function.__defaults__
        yield "defaults", function.__kwdefaults__
        # inspect.getclosurevars misses nested functions, and takes attributes for globals.
        for inner in _nested(code):
            for step in dis.get_instructions(inner):
                if step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
                    yield step.argval, (found := function.__globals__[step.argval])
                    if isinstance(found, types.ModuleType) and _is_users_module(found.__name__):
                        named = (name for name in inner.co_names if name in vars(found))
                        yield from ((f"{step.argval}.{n}", vars(found)[n]) for n in named)


def entry_points(start: Any) -> list[Any]:
    """The functions and objects through which ``start`` runs; not helpers, which others share."""
    found, seen, waiting = [], {}, [start]
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, functools.partial):
            waiting += filter(callable, (value.func, *value.args, *value.keywords.values()))
        elif isinstance(value, TraceHandler):
            waiting.append(value.fn)
        elif isinstance(value, types.FunctionType) and not is_users_code(value):  # a decorator's
            cells = (cell for cell in value.__closure__ or () if cell != types.CellType())
            waiting += filter(callable, (cell.cell_contents for cell in cells))
        elif isinstance(value, types.MethodType):
            found.append(value.__self__)
        else:
            found.append(value)
            waiting += filter(callable, (getattr(value, name, None) for name in ("model", "guide")))
    return found


def is_users_code(value: object) -> bool:
    """Whether ``value`` is a function, a class or an object of a class that no library defines."""
    if isinstance(value, types.FunctionType):
        return _is_users_module(value.__globals__.get("__name__", ""))
    return _is_users(value if isinstance(value, type) else type(value))


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _is_weight(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.is_leaf


def _is_users(cls: type) -> bool:
    return _is_users_module(cls.__module__)


def _is_users_module(name: str) -> bool:
    package = "" if name.startswith("pyro.contrib") else name.partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names
