"""An object as format 1 kept it, and as format 2 describes it."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from pyroflow.core import private

_SETTLED = 10_000.0  # rows, after which a standardizer stays as it is


class Former:
    """The attributes of an object of the class ``name_of_class``."""

    __slots__ = ()
    name_of_class: ClassVar[str]

    def __getattr__(self, name: str) -> Any:
        for registered in private.REGISTERED:
            if name in vars(self).get(registered, ()):
                return vars(self)[registered][name]
        raise AttributeError(f"a {self.name_of_class} of format 1 lacks {name}")


def former_class(name: str, root: type = object, **members: Any) -> Any:
    """Its objects can later take any class whose attributes are laid out on ``root``."""
    return type(name, (type(name, (root,), {}), Former), {"name_of_class": name, **members})


def fields_of(former: Former) -> list[Any]:
    """Those of a named tuple."""
    return [*vars(former).values()]


class Described(NamedTuple):
    """An entry of format 2. Its values may be others of its kind, or :class:`Former` ones."""

    kind: str
    arguments: dict[str, Any]
    state: dict[str, Any] | None = None
    evaluating: list[str] | None = None
    edits: dict[str, Any] | None = None


def described(kind: str, /, **arguments: Any) -> Described:
    return Described(kind, arguments)


def fixed_units(loc: Tensor, spread: Tensor, heavy: Any = None) -> Described:
    state = {"loc": loc, "spread": spread, "count": torch.tensor(_SETTLED, dtype=loc.dtype)}
    if heavy is None:
        return Described("Standardizer", {"shape": tuple(loc.shape)}, state)
    return Described("RobustStandardizer", {"shape": tuple(loc.shape)}, state | {"heavy": heavy})


def support_fields(**given: Tensor) -> dict[str, Any]:
    """Those of a stacked support with the ``given`` step, bounds and any others."""
    zeros = torch.zeros_like(given["step"])
    usual = dict.fromkeys(("anchor", "depth_below", "depth_above", "atom"), 0.0)
    usual |= {"floor": -torch.inf, "ceiling": torch.inf, "spread": 1.0}
    fields = {name: zeros + value for name, value in usual.items()} | given
    return fields | {"softness": None, "atom_width": None}
