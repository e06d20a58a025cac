"""A model as a table of JSON entries that point to one another, and to tensors.

An entry is one of ``{"tensor": ...}``, ``{"class": ..., "state": ...}`` for what a file may name,
and ``{"yours": ..., "parts": ...}`` for a user's own code, of which only the weights are kept.
"""

import types
from typing import Any

import torch
from pyro.nn import PyroModule
from sklearn.base import BaseEstimator
from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint
from torch.distributions.transforms import _InverseTransform

from pyroflow.core.reach import REGISTERED, Reach, entry_points, is_users_code
from pyroflow.core.store import DIVIDER
from pyroflow.flows.paths import Path
from pyroflow.geometry.manifold import Manifold
from pyroflow.saving import autoguides, classes, params
from pyroflow.saving.values import KINDS

_KEPT = {*REGISTERED, "training", "_non_persistent_buffers_set"}
_PLAIN = types.NoneType, bool, int, float, str
_HOOKS = "_forward_hooks", "_forward_pre_hooks"


def blank_state(cls: type) -> dict[str, Any]:
    """What torch and Pyro put in every module of this class."""
    if issubclass(cls, PyroModule):
        return vars(PyroModule())
    return vars(nn.Module()) if issubclass(cls, nn.Module) else {}


def stock_name(value: object) -> str | None:
    """The name of ``value``'s class in a file, unless a user's code is part of it."""
    hooked = isinstance(value, nn.Module) and any(getattr(value, hooks) for hooks in _HOOKS)
    return None if hooked else classes.name_of(type(value))


def parts_of(value: Any) -> dict[str, Any]:
    """What is kept of a user's object."""
    reached = Reach(value).parts
    if not isinstance(value, nn.Module):
        return reached
    own = {name: part for kind in REGISTERED for name, part in getattr(value, kind).items()}
    own = {name: part for name, part in own.items() if part is not None}
    return {f"({name})": part for name, part in reached.items()} | own


def has_extra_state(value: object) -> bool:
    default = nn.Module.get_extra_state
    return getattr(type(value), "get_extra_state", default) is not default


class Encoder:
    def __init__(self, root: Any) -> None:
        self.entries: list[Any] = []
        self.tensors: dict[str, Tensor] = {}
        self.known: dict[int, tuple[int, Any]] = {}
        self.root = root
        self.entry_points: list[Any] = []
        self.in_autoguides: set[int] = set()  # these take their weights under names of their own
        self.tree = {"root": self.encode(root), "entries": self.entries}
        self.tree["store"] = self._params() if any(map(is_users_code, self.entry_points)) else {}

    def _params(self) -> dict[str, Any]:
        """The store, less the weights of other models' layers."""
        held = self.known.keys() - self.in_autoguides
        return {
            name: self.encode([value, constraint])
            for name, value, constraint in params.seen_by(self.entry_points)
            if id(value) in held or not (DIVIDER in name or isinstance(value, nn.Parameter))
        }

    def encode(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if type(value) is list:
            return [self.encode(item) for item in value]
        if function := next((n for n, f in classes.FUNCTIONS.items() if f is value), None):
            return {"function": function}
        if isinstance(value, Tensor) and value.layout != torch.strided:
            return {"sparse": self.encode(KINDS["sparse"].simplify(value))}
        if classes.name_of(type(value)) is None:
            for tag, kind in KINDS.items():
                if isinstance(value, kind.types):
                    return {tag: self.encode(kind.simplified(value))}
        if id(value) not in self.known:
            self.known[id(value)] = (number := len(self.entries)), value
            self.entries.append(None)
            self.entries[number] = self._entry(value, number)
        return {"entry": self.known[id(value)][0]}

    def _entry(self, value: Any, number: int) -> dict[str, Any]:
        if isinstance(value, Tensor):
            # The order in memory is kept, since a product's rounding depends on it.
            order = sorted(range(value.dim()), key=value.stride, reverse=True)
            self.tensors[str(number)] = value.detach().permute(order)
            learned = value.requires_grad and value.is_leaf
            return {"tensor": order, "weight": isinstance(value, nn.Parameter), "learned": learned}
        if (name := stock_name(value)) is not None:
            return {"class": name, "state": self._state(value)}
        return self._yours(value)

    def _state(self, value: Any) -> dict[str, Any]:
        state = value._asdict() if hasattr(value, "_fields") else value.__getstate__() or {}
        if isinstance(value, Transform) and not isinstance(value, _InverseTransform):
            state = state | {"_inv": None, "_cached_x_y": (None, None)}  # caches
        dropped = blank_state(type(value)).keys() - _KEPT
        return {name: self.encode(part) for name, part in state.items() if name not in dropped}

    def _yours(self, value: Any) -> dict[str, Any]:
        name = getattr(value, "__name__", type(value).__name__)
        if isinstance(value, BaseEstimator):
            if not any(classes.name_of(base) for base in type(value).__mro__):
                raise TypeError(f"pf.save takes no {name}. Use joblib, or save our step alone.")
            return {"yours": name, "state": self._state(value)}
        is_code = callable(value) or isinstance(value, Manifold | Path | Distribution | Constraint)
        if not (is_code or (value is self.root and hasattr(value, "model"))):
            raise TypeError(
                f"pf.save cannot keep {value!r}, a {name}. Use text, numbers or dates as labels, "
                "categories and column names."
            )
        if autoguides.is_lazy(value):
            values = autoguides.values_of(value)
            self.in_autoguides.update(map(id, values["tensors"].values()))
            return {"yours": name, "guide": self.encode(values)}
        self.entry_points += entry_points(value)
        parts = parts_of(value)
        entry = {"yours": name, "parts": {key: self.encode(part) for key, part in parts.items()}}
        if has_extra_state(value):
            entry["extra"] = self.encode(value.get_extra_state())
        if isinstance(value, nn.Module):
            entry["training"] = value.training
        return entry
