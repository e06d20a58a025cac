"""A model from its table of entries: built anew, or in the objects that the user passes."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import pyro
import torch
from pyro.infer.autoguide import AutoGuideList
from sklearn.base import BaseEstimator
from torch import Tensor, nn
from torch.distributions import Transform

from pyroflow.core import store
from pyroflow.core.module import Module
from pyroflow.core.reach import REGISTERED, entry_points
from pyroflow.saving import autoguides, classes, migrations, params
from pyroflow.saving.encoding import blank_state, parts_of, stock_name
from pyroflow.saving.values import KINDS


class Mismatch(ValueError):
    """What was passed as ``into`` is not what was saved."""


class Decoder:
    """Nothing of the caller's changes until :meth:`apply`, so a mismatch leaves it as it was.

    Args:
        tree: The entries.
        tensors: What they point to.
        spare: The user's networks and functions, for the places that need them, in order.
    """

    def __init__(self, tree: Any, tensors: dict[str, Tensor], spare: list[Any]) -> None:
        self.tree, self.tensors, self.spare = tree, tensors, spare
        self.built: dict[int, Any] = {}
        self.entry_points: list[Any] = []
        self.changes: list[Callable[[], object]] = []

    def model(self, live: Any) -> Any:
        model = self.decode(self.tree["root"], live, "into")
        if self.spare:
            raise Mismatch(f"into has a {_name(self.spare[0])} that the file has no place for.")
        held = set(self.built)
        for name, (value, constraint) in self.tree["store"].items():
            self._param(name, value, constraint, is_held=value.get("entry") in held)
        return model

    def _param(self, name: str, value: Any, constraint: Any, *, is_held: bool) -> None:
        try:  # a constraint of the user's own can only come from the store
            constraint = self.decode(constraint, pyro.get_param_store()._constraints.get(name))
        except Mismatch:
            warnings.warn(
                f"pyro.param({name!r}) is not restored, as its constraint is your own code. If "
                "the program uses it, call the program once, and load again.",
                stacklevel=4,
            )
            return
        saved = name, self.decode(value), constraint
        if is_held:  # the name of one of the program's own weights
            self.changes.append(partial(store.replace, *saved))
        else:
            self.changes.append(partial(params.restore, *saved, self.entry_points))

    @torch.no_grad()
    def apply(self) -> None:
        for change in self.changes:
            change()

    def decode(self, node: Any, live: Any = None, path: str = "") -> Any:
        """``live`` is what the user's object has in the same place, if anything."""
        if isinstance(node, list):
            fits = isinstance(live, list | tuple) and len(live) == len(node)
            pairs = enumerate(zip(node, live if fits else [None] * len(node), strict=True))
            return [self.decode(*pair, f"{path}[{place}]") for place, pair in pairs]
        if not isinstance(node, dict):
            return node
        ((tag, inner),) = node.items()
        if tag == "function":
            return classes.FUNCTIONS[inner]
        if tag == "entry":
            if inner not in self.built:
                self.built[inner] = self._entry(inner, live, path)
            return self.built[inner]
        if tag in ("dict", "ordered"):
            own = live if isinstance(live, dict) else {}
            named = ((self.decode(key), value) for key, value in inner)
            items = [(key, self.decode(v, own.get(key), f"{path}.{key}")) for key, v in named]
            return KINDS[tag].rebuild(items)
        return KINDS[tag].rebuild(self.decode(inner, live, path))

    def _entry(self, number: int, live: Any, path: str) -> Any:
        entry = self.tree["entries"][number]
        if "tensor" in entry:
            return self._tensor(entry, self.tensors[str(number)], live, path)
        if "yours" in entry:
            if live is None and self.spare:
                live = self.spare.pop(0)
            if live is None or stock_name(live) is not None:
                raise Mismatch(
                    f"The model has your own {entry['yours']} at {path.removeprefix('into.')}, "
                    "whose code is not in the file. Build it again, and pass it or the whole "
                    "program as into=."
                )
            self.built[number] = live
            if "guide" in entry:
                return self._guide(entry, live, path)
            if "parts" in entry:
                return self._yours(entry, live, path)
        cls = type(live) if "yours" in entry else classes.named(entry["class"])
        in_place = isinstance(live, nn.Module | Transform) or path == "into" or "yours" in entry
        if in_place and live is not None:
            if type(live) is not cls:
                raise _differs(path, f"a {_name(live)}", f"a {cls.__name__}")
            self.built[number] = live
            return self._update(live, entry["state"], path)
        if issubclass(cls, tuple):
            return cls(**self._state(entry["state"], live, path))
        self.built[number] = new = object.__new__(cls)
        state = self._state(entry["state"], live, path)
        state = migrations.estimator_state(cls, state) if isinstance(new, BaseEstimator) else state
        getattr(new, "__setstate__", vars(new).update)(blank_state(cls) | state)
        return new

    def _state(self, state: dict[str, Any], live: Any, path: str) -> dict[str, Any]:
        own = getattr(live, "__dict__", {})
        return {
            name: self.decode(node, own.get(name), path if name in REGISTERED else f"{path}.{name}")
            for name, node in state.items()
        }

    def _update(self, live: Any, saved: dict[str, Any], path: str) -> Any:
        state = self._state(saved, live, path)
        state = (
            migrations.estimator_state(type(live), state)
            if isinstance(live, BaseEstimator)
            else state
        )
        state.pop("_given_name", None)
        for kind in REGISTERED if isinstance(live, nn.Module) else ():
            _check_same_names(path, getattr(live, kind), state[kind])
        if isinstance(live, Module):
            live.register()  # or values loaded into the store would later overwrite these
        if not isinstance(live, nn.Module | BaseEstimator):  # what it has cached would be stale
            self.changes.append(vars(live).clear)
        update = live.__setstate__ if isinstance(live, BaseEstimator) else vars(live).update
        self.changes.append(partial(update, state))
        return live

    def _yours(self, entry: dict[str, Any], live: Any, path: str) -> Any:
        self.entry_points += entry_points(live)
        parts = parts_of(live)
        _check_same_names(path, parts, entry["parts"])
        if isinstance(live, Module):
            live.register()
        for name, node in entry["parts"].items():
            value = self.decode(node, parts[name], f"{path}.{name}")
            if name in getattr(live, "_buffers", ()):
                if value.shape != parts[name].shape and not isinstance(live, Module):
                    shapes = (f"shape {tuple(part.shape)}" for part in (parts[name], value))
                    raise _differs(f"{path}.{name}", *shapes)
                if value.layout != parts[name].layout:
                    value = value.to_sparse(layout=parts[name].layout)
                self.changes.append(partial(live._buffers.__setitem__, name, value))
            elif value is not parts[name]:
                raise _differs(f"{path}.{name}", "a part of its own", "one that it shares")
        if isinstance(live, AutoGuideList):
            hook = autoguides.set_up_aside
            self.changes.append(partial(live.register_forward_pre_hook, hook, with_kwargs=True))
        if "training" in entry:
            self.changes.append(partial(setattr, live, "training", entry["training"]))
        if "extra" in entry:
            self.changes.append(partial(live.set_extra_state, self.decode(entry["extra"])))
        return live

    def _guide(self, entry: dict[str, Any], live: Any, path: str) -> Any:
        if _name(live) != entry["yours"]:
            raise _differs(path, f"a {_name(live)}", f"a {entry['yours']}")
        if not autoguides.has_run(live):
            values = self.decode(entry["guide"], None, path)
            self.changes.append(
                partial(autoguides.defer, live, values if values["tensors"] else None)
            )
            return live
        own = dict([*live.named_parameters(), *live.named_buffers()])
        saved = self.decode(entry["guide"], {"tensors": own}, path)["tensors"]
        _check_same_names(path, own, saved)
        self.changes += [
            partial(store.assign, tensor, saved[name]) for name, tensor in live.named_buffers()
        ]
        self.changes.append(partial(autoguides.defer, live, None))
        return live

    def _tensor(self, entry: dict[str, Any], stored: Tensor, live: Any, path: str) -> Tensor:
        order = entry["tensor"]
        value = stored.clone().permute(sorted(range(len(order)), key=order.__getitem__))
        if not isinstance(live, Tensor):
            learned = entry["learned"]
            return (
                nn.Parameter(value, learned) if entry["weight"] else value.requires_grad_(learned)
            )
        value = value.to(live.device)
        if not (isinstance(live, nn.Parameter) or live.requires_grad):
            return value
        if nn.parameter.is_lazy(live):
            raise Mismatch(f"{path} has no shape yet. Call the network once, and load again.")
        if live.shape != value.shape:
            raise _differs(path, f"shape {tuple(live.shape)}", f"{tuple(value.shape)}")
        self.changes.append(partial(store.assign, live, value))
        return live


def _check_same_names(path: str, live: dict[str, Any], saved: dict[str, Any]) -> None:
    ours, theirs = ({k for k, v in side.items() if v is not None} for side in (live, saved))
    if ours != theirs:
        raise _differs(path, f"parts {sorted(ours)}", f"{sorted(theirs)}")


def _differs(path: str, has: str, saved: str) -> Mismatch:
    return Mismatch(f"{path} has {has}, but the file has {saved}. Build it as it was when saved.")


def _name(value: object) -> str:
    return getattr(value, "__name__", type(value).__name__)
