"""What a file can name: our kinds, and the stock layers and distributions of torch and Pyro.

An object of a kind is its constructor's arguments and its state. Each argument is held in an
attribute of its name, or else given by the method ``derived_arguments``, where ``...`` leaves it
out. So a class can move or change inside with no change to the format.
"""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch
from pyro import poutine
from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint

from pyroflow.core import private
from pyroflow.core.modes import forked
from pyroflow.core.module import Module, given_name, is_taken, keeping_names, without_store

_BY_MODULE = {
    "estimators.autoencoder": "FPAutoencoder",
    "estimators.codec": "Codec",
    "estimators.features": "Features Images OneHot Scaling",
    "estimators.flow_density": "FlowDensity",
    "estimators.flow_regressor": "FlowRegressor",
    "estimators.fnp_classifier": "FNPClassifier",
    "estimators.fnp_estimator": "WarmStart",
    "estimators.fnp_regressor": "FNPRegressor",
    "flows.couplings": "OptimalTransport",
    "flows.flow": "Flow",
    "flows.paths": "LinearPath TrigonometricPath",
    "flows.solver": "Solver",
    "geometry.compact": "Rotations Sphere Torus",
    "geometry.manifold": "Euclidean",
    "geometry.product": "Product RigidFrames",
    "inference.amortized": "AmortizedGuide",
    "inference.simulation": "Simulator",
    "nn.autoencoding": "Decoder Encoder",
    "nn.conv_field": "ConvField",
    "nn.dense_field": "DenseField",
    "nn.heads": "BernoulliHead CategoricalHead CountHead NormalHead StudentTHead",
    "nn.images": "ConvEncoder",
    "nn.members": "PeriodicMLP",
    "nn.networks": "MLP SetEncoder",
    "nn.standardizer": "RobustStandardizer Standardizer",
    "nn.support": "Support",
    "nn.table": "CountInputs RowLayout TableHead TableInputs",
    "processes.fnp": "FNP",
    "processes.fpvae": "FPVAE",
    "processes.functional": "FunctionalProcess",
    "processes.residual.classes": "Classes",
    "processes.residual.numeric": "Numbers",
    "processes.residual.program": "ResidualFNP",
    "recipes.autoencoding": "RandomMasking RowEncoder",
    "recipes.density": "FittedDensity FlatUnits",
    "recipes.holdout": "Split",
    "recipes.gaussian": "LinearGaussian",
    "tables.categories": "Categories",
    "tables.columns": "Column",
    "tables.dates": "Calendar",
    "tables.durations": "Durations",
    "tables.numerals": "Numerals",
    "tables.schema": "Schema",
    "training.progress": "History",
}
# A renamed class keeps its kind, as "Kind=Class".
PLACES = {
    entry.partition("=")[0]: f"pyroflow.{module}:{entry.rpartition('=')[2]}"
    for module, entries in _BY_MODULE.items()
    for entry in entries.split()
}
_KINDS = {place: kind for kind, place in PLACES.items()}
# An estimator's state: its name in a file, and its attribute. Any others go by their own names.
FITTED = {
    "classes": "classes_",
    "codec": "codec_",
    "covariates": "covariates_",
    "density": "density_",
    "exposure unit": "exposure_unit_",
    "history": "history_",
    "image shape": "image_shape_",
    "inputs": "inputs_",
    "program": "program_",
    "references": "references_",
    "schemas": "schemas_",
    "seed": "seed_",
    "surprise units": "surprise_units_",
    "target shape": "target_shape_",
    "target units": "target_units_",
    "validation novelty": "validation_novelty_",
    "warm start": "start_",
}
FUNCTIONS = {
    "bernoulli": torch.bernoulli,
    "gelu": nn.functional.gelu,
    "relu": nn.functional.relu,
}
_STOCK_MODULES = "torch.nn.modules.", "torch.distributions.", "pyro.distributions."
_STOCK_BASES = nn.Module, Distribution, Transform, Constraint


def kind_of(cls: Any) -> str | None:
    """``None`` unless ``cls`` is ours, or a stock distribution that is no more than parameters."""
    if (kind := _KINDS.get(_place(cls))) is not None:
        return kind
    if issubclass(cls, Distribution) and (name := stock_name(cls)) is not None:
        needed = {each.name for each in _parameters(cls).values() if each.default is each.empty}
        if isinstance(cls.arg_constraints, dict) and needed == cls.arg_constraints.keys():
            return name if _parameters(cls).keys() <= {*needed, "validate_args"} else None
    return None


def of_kind(kind: str) -> Any:
    """The class that :func:`kind_of` gives ``kind``."""
    if kind in PLACES:
        return resolve_name(PLACES[kind])
    if kind_of(cls := stock_class(kind)) is None:
        raise LookupError(f"it names {kind!r}, which is no kind of model")
    return cls


def stock_name(cls: type) -> str | None:
    """``None`` unless it is a layer, distribution, transform or constraint of torch or Pyro."""
    is_stock = issubclass(cls, _STOCK_BASES) and f"{cls.__module__}.".startswith(_STOCK_MODULES)
    return _place(cls) if is_stock and _imported(_place(cls)) is cls else None


def stock_class(name: str) -> Any:
    """The class that :func:`stock_name` gives ``name``."""
    if not (isinstance(cls := _imported(name), type) and stock_name(cls)):
        raise LookupError(f"it names {name!r}, which is no layer or distribution of torch or Pyro")
    return cls


def arguments_of(value: Any) -> dict[str, Any]:
    """What ``value``, which is of a kind, would be built from."""
    found: dict[str, Any] = getattr(value, "derived_arguments", dict)()
    for name, parameter in _parameters(type(value)).items():
        if name == "name" and isinstance(value, Module):
            found[name] = given_name(value)
        elif name not in (*found, "validate_args") and parameter.kind != parameter.VAR_KEYWORD:
            found[name] = getattr(value, name)
    return {name: argument for name, argument in found.items() if argument is not ...}


def construct(
    cls: Any, arguments: dict[str, Any], incoming: Mapping[int, Tensor] = {}, blank: Any = None
) -> Any:
    """``cls(**arguments)``, which changes nothing else. A module's children keep their names.

    Args:
        incoming: By ``id``, the values that tensors of the arguments are about to take.
        blank: An object to build it in.
    """
    arguments, spread = dict(arguments), ()
    for name, parameter in _parameters(cls).items():
        if parameter.kind == parameter.VAR_POSITIONAL:
            spread = arguments.pop(name)
    if issubclass(cls, Module) and is_taken(arguments.get("name")):
        arguments["name"] = None
    with _sheltered(arguments.values(), incoming) if issubclass(cls, nn.Module) else nullcontext():
        if blank is None:
            return cls(*spread, **arguments)
        cls.__init__(blank, *spread, **arguments)
        return blank


def edits_of(module: nn.Module, new: nn.Module, arguments: dict[str, Any]) -> dict[str, Any]:
    """By path: the attributes and layers that a user has added to ``module``, or swapped in it."""
    own = {name: part for name, part in vars(module).items() if not name.startswith("_")}
    found = {name: part for name, part in own.items() if _is_edited(new, name, part)}
    made = dict(new.named_modules(remove_duplicate=False))
    for prefix, layer in own_layers(module, arguments).items():
        path = prefix.removesuffix(".")
        is_inside = any(path.startswith(f"{edited}.") for edited in found)
        if path and not is_inside and not _are_alike(made.get(path), layer):
            found[path] = layer
    return found


def edit(new: nn.Module, edits: dict[str, Any], state: dict[str, Tensor]) -> None:
    """The inverse of :func:`edits_of`. Tensors that only ``state`` has are added too."""
    for path, value in edits.items():
        parent, name = _parent(new, path)
        if not isinstance(value, nn.Module):
            vars(parent).update({name: value} if _is_edited(parent, name, value) else {})
        elif not _are_alike(private.children_of(parent).get(name), value):
            private.children_of(parent)[name] = value
    for path, tensor in state.items():
        parent, name = _parent(new, path)
        if name not in private.registered_in(parent):
            is_weight = isinstance(tensor, nn.Parameter)
            (private.weights_of if is_weight else private.buffers_of)(parent)[name] = tensor


def own_layers(module: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """By the prefixes of their ``state_dict``: the layers that its constructor makes."""
    given = {*map(id, arguments.values())}

    def walk(prefix: str, layer: Any) -> Iterator[tuple[str, Any]]:
        yield prefix, layer
        for name, child in private.children_of(layer).items():
            if child is not None and id(child) not in given:
                yield from walk(f"{prefix}{name}.", child)

    return dict(walk("", module))


def state_of(layers: dict[str, Any]) -> dict[str, Tensor]:
    """The ``state_dict`` of those layers alone, and of the tensors themselves."""
    return {
        prefix + name: tensor
        for prefix, layer in layers.items()
        for name, tensor in private.saved_tensors_of(layer).items()
    }


def evaluating_among(layers: dict[str, Any]) -> list[str]:
    """The prefixes of those that are not in training mode."""
    return [prefix for prefix, layer in layers.items() if not layer.training]


def fill(layers: dict[str, Any], state: dict[str, Tensor], evaluating: list[str]) -> None:
    """The inverse of :func:`state_of` and :func:`evaluating_among`."""
    for prefix, layer in layers.items():
        layer.training = prefix not in evaluating
        for name in private.saved_tensors_of(layer):
            private.replace_tensor(layer, name, state[prefix + name])


@contextmanager
def _sheltered(arguments: Iterable[Any], incoming: Mapping[int, Tensor]) -> Iterator[None]:
    """A program's constructor runs its networks, and converts its likelihood and sets its units."""
    layers = [*nn.ModuleList(part for part in arguments if isinstance(part, nn.Module)).modules()]
    held = [own(layer) for layer in layers for own in (private.weights_of, private.buffers_of)]
    before = [dict(tensors) for tensors in held]

    def stand_in(tensor: Tensor) -> Tensor:
        value = incoming.get(id(tensor), tensor).detach()
        return nn.Parameter(value, False) if isinstance(tensor, nn.Parameter) else value.clone()

    with forked(), without_store(), keeping_names(), poutine.block():
        try:
            for tensors in held:
                tensors.update({n: stand_in(t) for n, t in tensors.items() if t is not None})
            yield
        finally:
            for tensors, saved in zip(held, before, strict=True):
                tensors.update(saved)


def _parent(module: nn.Module, path: str) -> tuple[nn.Module, str]:
    parent, _, name = path.rpartition(".")
    return module.get_submodule(parent), name


def _is_edited(new: nn.Module, name: str, value: Any) -> bool:
    """Whether the constructor left out this attribute, or gave this switch another setting."""
    if name not in vars(new):
        return True
    return isinstance(value, bool) and name != "training" and value is not vars(new)[name]


def _are_alike(made: Any, layer: nn.Module) -> bool:
    """Whether ``layer`` is ``made``, but for its tensors' values and any further children."""
    if type(made) is not type(layer) or made.extra_repr() != layer.extra_repr():
        return False
    return dict(made.named_children()).keys() <= dict(layer.named_children()).keys()


def _place(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _imported(place: str) -> Any:
    module, _, attribute = place.partition(":")
    return getattr(sys.modules.get(module), attribute, None)


_parameters: Any = cache(lambda cls: inspect.signature(cls).parameters)
