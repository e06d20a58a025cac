"""A model from its table of entries: built anew, or in the objects that the user passes."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from pyro.infer.autoguide import AutoGuideList
from sklearn.base import BaseEstimator
from torch import Tensor, nn
from torch.distributions import Transform

from pyroflow.core import private, store
from pyroflow.core.module import IDENTITY, HoldsData, Module, name_children
from pyroflow.core.reach import entry_points
from pyroflow.core.rows import name_columns
from pyroflow.saving import autoguides, kinds, params
from pyroflow.saving.encoding import blank_state, fitted_state, name_in_file, parts_of
from pyroflow.saving.values import VALUES


class Mismatch(ValueError):
    """What was passed as ``into`` is not what was saved."""


class Decoder:
    """Nothing of the caller's changes until :meth:`apply`, so a mismatch leaves it as it was.

    Args:
        tree: The entries.
        tensors: What they point to.
        given: The user's networks and functions, for the places that need them, in order.
        foreign: What the encoder left to ``pickle``.
    """

    def __init__(
        self,
        tree: Any,
        tensors: dict[str, Tensor],
        given: Sequence[Any] = (),
        foreign: Sequence[Any] = (),
    ) -> None:
        self.tree, self.tensors, self.given, self.foreign = tree, tensors, [*given], foreign
        self.built: dict[int, Any] = {}
        self.incoming: dict[int, Tensor] = {}  # by the id of each tensor of the caller's
        self.entry_points: list[Any] = []
        self.changes: list[Callable[[], object]] = []

    def model(self, live: Any = None) -> Any:
        model = self.decode(self.tree["root"], live, "into")
        if self.given:
            raise Mismatch(f"into has a {_name(self.given[0])} that the file has no place for.")
        held = set(self.built)
        for name, (value, constraint) in self.tree["store"].items():
            self._param(name, value, constraint, is_held=value.get("entry") in held)
        return model

    def _param(self, name: str, value: Any, constraint: Any, *, is_held: bool) -> None:
        try:  # a constraint of the user's own can only come from the store
            constraint = self.decode(constraint, private.stored_constraints().get(name))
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
            return kinds.FUNCTIONS[inner]
        if tag == "entry":
            if inner not in self.built:
                self.built[inner] = self._entry(inner, live, path)
            return self.built[inner]
        if tag in ("dict", "ordered"):
            own = live if isinstance(live, dict) else {}
            named = ((self.decode(key), value) for key, value in inner)
            items = [(key, self.decode(v, own.get(key), f"{path}.{key}")) for key, v in named]
            return VALUES[tag].rebuild(items)
        return VALUES[tag].rebuild(self.decode(inner, live, path))

    def _named(self, nodes: dict[str, Any], live: dict[str, Any], path: str) -> dict[str, Any]:
        paths = {name: path if name in private.REGISTERED else f"{path}.{name}" for name in nodes}
        return {name: self.decode(nodes[name], live.get(name), paths[name]) for name in nodes}

    def _entry(self, number: int, live: Any, path: str) -> Any:
        entry = self.tree["entries"][number]
        if "tensor" in entry:
            return self._tensor(entry, self.tensors[str(number)], live, path)
        if "foreign" in entry:
            return self.foreign[entry["foreign"]]
        if "yours" in entry:
            self.built[number] = live = self._users(entry["yours"], live, path)
            if "arguments" in entry:
                return self._estimator(type(live), entry, live, path)
            return (self._guide if "guide" in entry else self._yours)(entry, live, path)
        cls = kinds.of_kind(entry["kind"]) if "kind" in entry else kinds.stock_class(entry["class"])
        in_place = isinstance(live, nn.Module | Transform) or (path == "into" and live is not None)
        if in_place and type(live) is not cls:
            raise _differs(path, f"a {_name(live)}", f"a {cls.__name__}")
        if "class" in entry:
            self.built[number] = target = live if in_place else object.__new__(cls)
            return self._stock(target, entry["state"], live, path)
        if issubclass(cls, BaseEstimator):
            return self._estimator(cls, entry, live, path)
        own = kinds.arguments_of(live) if type(live) is cls else {}
        if issubclass(cls, nn.Module):
            return self._module(cls, entry, live if in_place else None, own, path)
        return kinds.construct(cls, self._named(entry["arguments"], own, path))

    def _users(self, name: str, live: Any, path: str) -> Any:
        if live is None and self.given:
            live = self.given.pop(0)
        if live is None or name_in_file(live) is not None:
            raise Mismatch(
                f"The model has your own {name} at {path.removeprefix('into.')}, whose code is "
                "not in the file. Build it again, and pass it or the whole program as into=."
            )
        return live

    def _estimator(self, cls: Any, entry: dict[str, Any], live: Any, path: str) -> Any:
        own = {} if live is None else fitted_state(live)
        arguments, state = (self._named(entry[part], own, path) for part in ("arguments", "state"))
        estimator = cls(**arguments) if live is None else live
        self.changes.append(partial(restore_estimator, estimator, arguments | state))
        return estimator

    def _module(
        self, cls: Any, entry: dict[str, Any], live: Any, own: dict[str, Any], path: str
    ) -> Any:
        """A new module; or ``live``, which is to take a new one's settings."""
        if isinstance(live, Module):
            live.register()  # or values loaded into the store would later overwrite these
        arguments = self._named(entry["arguments"], own, path)
        try:
            new = kinds.construct(cls, arguments, self.incoming)
        except (ValueError, RuntimeError) as error:
            if any(map(self._is_users, arguments.values())):
                raise Mismatch(f"{path} cannot be built around your code: {error}") from None
            raise
        targets = {} if live is None else kinds.own_layers(live, own)
        state = self._named(entry["state"], kinds.state_of(targets), path)
        kinds.edit(new, self._named(self._edits(entry, new), _contents(targets), path), state)
        layers = kinds.own_layers(new, arguments)
        if live is not None:
            _check_same_names(path, _contents(targets), _contents(layers))
        sides = kinds.state_of(layers), state
        built, saved = ({(name, *t.shape) for name, t in side.items()} for side in sides)
        if built != saved:
            raise _differs(path, f"tensors {sorted(built - saved)}", f"{sorted(saved - built)}")
        if live is not None:
            self.changes.append(partial(_take_settings, targets, layers))
            self.changes.append(partial(kinds.fill, targets, state, entry["evaluating"]))
            return live
        kinds.fill(layers, state, entry["evaluating"])
        if isinstance(new, Module):
            self.changes.append(partial(name_children, new))
        return new

    def _edits(self, entry: dict[str, Any], new: nn.Module) -> dict[str, Any]:
        return entry.get("edits", {})

    def _is_users(self, value: Any) -> bool:
        layers = value.modules() if isinstance(value, nn.Module) else ()
        return any(layer is own for layer in layers for own in self.entry_points)

    def _stock(self, target: Any, saved: dict[str, Any], live: Any, path: str) -> Any:
        state = self._named(saved, getattr(live, "__dict__", {}), path)
        if target is not live:
            getattr(target, "__setstate__", vars(target).update)(blank_state(type(target)) | state)
            return target
        if isinstance(live, nn.Module):
            for kind in private.REGISTERED:
                _check_same_names(path, getattr(live, kind), state[kind])
        else:  # what it has cached would be stale
            self.changes.append(vars(live).clear)
        self.changes.append(partial(vars(live).update, state))
        return live

    def _yours(self, entry: dict[str, Any], live: Any, path: str) -> Any:
        self.entry_points += entry_points(live)
        parts = parts_of(live)
        _check_same_names(path, parts, entry["parts"])
        if isinstance(live, Module):
            live.register()
        for name, node in entry["parts"].items():
            value = self.decode(node, parts[name], f"{path}.{name}")
            if name in (private.buffers_of(live) if isinstance(live, nn.Module) else ()):
                if value.shape != parts[name].shape and not isinstance(live, Module | HoldsData):
                    shapes = (f"shape {tuple(part.shape)}" for part in (parts[name], value))
                    raise _differs(f"{path}.{name}", *shapes)
                if value.layout != parts[name].layout:
                    value = value.to_sparse(layout=parts[name].layout)
                self.changes.append(partial(private.replace_tensor, live, name, value))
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
        columns = self.decode(entry.get("columns"))
        if not isinstance(live, Tensor):
            learned = entry["learned"]
            if entry["weight"]:
                return nn.Parameter(value, learned)
            return name_columns(value.requires_grad_(learned), columns)
        self.incoming[id(live)] = value = name_columns(value.to(live.device), columns)
        if not (isinstance(live, nn.Parameter) or live.requires_grad):
            return value
        if nn.parameter.is_lazy(live):
            raise Mismatch(f"{path} has no shape yet. Call the network once, and load again.")
        if live.shape != value.shape:
            raise _differs(path, f"shape {tuple(live.shape)}", f"{tuple(value.shape)}")
        self.changes.append(partial(store.assign, live, value))
        return live


def restore_estimator(estimator: Any, state: dict[str, Any]) -> None:
    """The inverse of :func:`~.encoding.fitted_state`."""
    estimator._restore({kinds.FITTED.get(name, name): value for name, value in state.items()})


def _contents(layers: dict[str, Any]) -> dict[str, Any]:
    inside = ((prefix, private.registered_in(layer)) for prefix, layer in layers.items())
    return {prefix + name: part for prefix, parts in inside for name, part in parts.items()}


def _take_settings(layers: dict[str, Any], others: dict[str, Any]) -> None:
    """All that the ``others`` hold but their weights, children, hooks and names."""
    for prefix, layer in layers.items():
        kept = blank_state(type(layer)).keys() | IDENTITY
        vars(layer).update({k: v for k, v in vars(others[prefix]).items() if k not in kept})
        private.buffers_of(layer).update(private.buffers_of(others[prefix]))


def _check_same_names(path: str, live: dict[str, Any], saved: dict[str, Any]) -> None:
    ours, theirs = ({k for k, v in side.items() if v is not None} for side in (live, saved))
    if ours != theirs:
        raise _differs(path, f"parts {sorted(ours)}", f"{sorted(theirs)}")


def _differs(path: str, has: str, saved: str) -> Mismatch:
    return Mismatch(f"{path} has {has}, but the file has {saved}. Build it as it was when saved.")


def _name(value: object) -> str:
    return getattr(value, "__name__", type(value).__name__)
