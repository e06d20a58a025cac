"""A model as a table of JSON entries that point to one another, and to tensors.

=========== =====================================================================================
``tensor``  A weight or any other tensor
``kind``    One of :mod:`~pyroflow.saving.kinds`, with its ``arguments`` and ``state``
``class``   A user's stock layer or distribution, with its attributes as ``state``
``yours``   A user's own code, of which only the ``parts`` with weights are kept
``foreign`` In a pickle, whatever is left to ``pickle`` itself
=========== =====================================================================================
"""

import types
from typing import Any

import torch
from pyro.nn import PyroModule
from sklearn.base import BaseEstimator
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.distributions.constraints import Constraint

from pyroflow.core import private
from pyroflow.core.reach import Reach, entry_points, is_users_code
from pyroflow.core.rows import column_names
from pyroflow.core.store import DIVIDER
from pyroflow.flows.paths import Path
from pyroflow.geometry.manifold import Manifold
from pyroflow.saving import autoguides, kinds, params
from pyroflow.saving.values import VALUES

_PLAIN = types.NoneType, bool, int, float, str
_NAMES_OF_FITTED = {attribute: name for name, attribute in kinds.FITTED.items()}


def blank_state(cls: type) -> dict[str, Any]:
    """What torch and Pyro put in every module of this class."""
    if issubclass(cls, PyroModule):
        return vars(PyroModule())
    return vars(nn.Module()) if issubclass(cls, nn.Module) else {}


def name_in_file(value: Any) -> str | None:
    """Its kind or its stock class; ``None`` if a user's code is part of it."""
    kind, layers = kinds.kind_of(type(value)), [value]
    if kind is not None and isinstance(value, nn.Module):
        layers = [*kinds.own_layers(value, kinds.arguments_of(value)).values()]
    if any(map(is_foreign, layers)):
        return None
    return kind or kinds.stock_name(type(value))


def is_foreign(layer: Any) -> bool:
    """Whether it has hooks, or is of a class that is neither stock nor ours."""
    is_known = kinds.stock_name(type(layer)) or type(layer).__module__.startswith("pyroflow.")
    return not is_known or private.has_forward_hooks(layer)


def parts_of(value: Any) -> dict[str, Any]:
    """What is kept of a user's object."""
    reached = Reach(value).parts
    if not isinstance(value, nn.Module):
        return reached
    return {f"({name})": part for name, part in reached.items()} | private.registered_in(value)


def has_extra_state(value: object) -> bool:
    default = nn.Module.get_extra_state
    return getattr(type(value), "get_extra_state", default) is not default


def fitted_state(estimator: Any) -> dict[str, Any]:
    """Its attributes, under their names in a file."""
    attributes = estimator._plain_attributes().items()
    return {_NAMES_OF_FITTED.get(name, name): value for name, value in attributes}


class Encoder:
    """Turns values into JSON, and the objects among them into ``entries``.

    Args:
        foreign: If given, it collects what a file could not hold, and a user's code.
    """

    def __init__(self, foreign: list[Any] | None = None) -> None:
        self.entries: list[Any] = []
        self.tensors: dict[str, Tensor] = {}
        self.known: dict[int, tuple[int, Any]] = {}
        self.foreign = foreign
        self.root: Any = None
        self.entry_points: list[Any] = []
        self.in_autoguides: set[int] = set()  # these take their weights under names of their own

    def tree(self, root: Any) -> dict[str, Any]:
        self.root = root
        tree = {"root": self.encode(root), "entries": self.entries}
        tree["store"] = self._params() if any(map(is_users_code, self.entry_points)) else {}
        return tree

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
        if function := next((n for n, f in kinds.FUNCTIONS.items() if f is value), None):
            return {"function": function}
        if isinstance(value, Tensor) and value.layout != torch.strided:
            return {"sparse": self.encode(VALUES["sparse"].simplify(value))}
        if kinds.kind_of(type(value)) is None:
            for tag, form in VALUES.items():
                if isinstance(value, form.types) and (parts := self._simplified(form, value)):
                    return {tag: self.encode(*parts)}
        if id(value) not in self.known:
            self.known[id(value)] = (number := len(self.entries)), value
            self.entries.append(None)
            self.entries[number] = self._entry(value, number)
        return {"entry": self.known[id(value)][0]}

    def named(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self.encode(value) for name, value in values.items()}

    def _simplified(self, form: Any, value: Any) -> list[Any]:
        """A list of its simpler form; or if that would not load again, an empty one."""
        try:
            form.rebuild(parts := form.simplify(value))
        except (TypeError, ValueError, LookupError, NotImplementedError) as error:
            if self.foreign is not None:
                return []
            raise TypeError(
                f"pf.save cannot keep {value!r} ({error}). Convert the column to a usual dtype or "
                "time zone, and fit again."
            ) from None
        return [parts]

    def _entry(self, value: Any, number: int) -> dict[str, Any]:
        if isinstance(value, Tensor):
            return self.tensor(value, number)
        if (name := name_in_file(value)) is not None:
            if kinds.kind_of(type(value)) is None:
                return {"class": name, "state": self._attributes(value)}
            return {"kind": name} | self._of_kind(value)
        if self.foreign is None:
            return self._yours(value)
        self.foreign.append(value)
        return {"foreign": len(self.foreign) - 1}

    def tensor(self, value: Tensor, number: int) -> dict[str, Any]:
        # The order in memory is kept, since a product's rounding depends on it.
        order = sorted(range(value.dim()), key=value.stride, reverse=True)
        self.tensors[str(number)] = value.detach().permute(order)
        learned = value.requires_grad and value.is_leaf
        entry = {"tensor": order, "weight": isinstance(value, nn.Parameter), "learned": learned}
        names = column_names(value)
        return entry if names is None else entry | {"columns": self.encode(names)}

    def _of_kind(self, value: Any) -> dict[str, Any]:
        if isinstance(value, BaseEstimator):
            state = fitted_state(value)
            arguments = {name: state.pop(name) for name in value.get_params(deep=False)}
            return {"arguments": self.named(arguments), "state": self.named(state)}
        entry: dict[str, Any] = {"arguments": self.named(arguments := kinds.arguments_of(value))}
        if isinstance(value, nn.Module):
            layers = kinds.own_layers(value, arguments)
            entry["state"] = self.named(kinds.state_of(layers))
            entry["evaluating"] = kinds.evaluating_among(layers)
        return entry

    def _attributes(self, value: Any) -> dict[str, Any]:
        state = private.without_caches(value, value.__getstate__() or {})
        dropped = blank_state(type(value)).keys() - private.MODULE_CONTENTS
        return self.named({name: part for name, part in state.items() if name not in dropped})

    def _yours(self, value: Any) -> dict[str, Any]:
        name = getattr(value, "__name__", type(value).__name__)
        if isinstance(value, BaseEstimator):
            if not any(map(kinds.kind_of, type(value).__mro__)):
                raise TypeError(f"pf.save takes no {name}. Use joblib, or save our step alone.")
            return {"yours": name} | self._of_kind(value)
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
        entry = {"yours": name, "parts": self.named(parts_of(value))}
        if has_extra_state(value):
            entry["extra"] = self.encode(value.get_extra_state())
        if isinstance(value, nn.Module):
            entry["training"] = value.training
        return entry
