"""The arguments that each layer, flow, manifold and program of format 1 was built from."""

from collections.abc import Callable
from typing import Any

from pyroflow.core import private
from pyroflow.core.private import pytree
from pyroflow.core.rows import name_columns, named_tensors
from pyroflow.saving import kinds
from pyroflow.saving.migrations import estimators
from pyroflow.saving.migrations.former import Described, Former, fixed_units, support_fields

Arguments = dict[str, Any]
_RENAMED = {
    "Practice": "RandomMasking",
    "_FlatUnits": "FlatUnits",
    "_Prepared": "RowEncoder",
}


def describe(old: Any) -> Described | None:
    """``None`` for a part that only its holder's constructor makes."""
    if "max_steps" in vars(old):
        return estimators.describe(old)
    if (name := old.name_of_class) in _REBUILT:
        return _REBUILT[name](old)
    if name not in _ARGUMENTS:
        return None
    kind, arguments = _RENAMED.get(name, name), _ARGUMENTS[name](old)
    if "training" not in vars(old):
        return Described(kind, arguments)
    layers = kinds.own_layers(old, arguments)
    state, evaluating = kinds.state_of(layers), kinds.evaluating_among(layers)
    return Described(kind, arguments, state, evaluating, _possible_edits(old, layers))


def _possible_edits(old: Any, layers: dict[str, Any]) -> dict[str, Any]:
    """Plain attributes and stock layers. Those that the constructor makes too change nothing."""
    own = vars(old).items() if "_given_name" in vars(old) else ()
    found = {name: part for name, part in own if name[0] != "_" and not isinstance(part, Former)}
    for prefix, layer in layers.items():
        is_stock = not isinstance(layer, Former) or ":" in layer.name_of_class
        is_container = "container" in (
            getattr(layer, "name_of_class", "") or type(layer).__module__
        )
        if is_stock and not is_container and not private.children_of(layer):
            found[prefix.removesuffix(".")] = layer
    return found


def _same(*names: str, **renamed: str) -> Callable[[Any], Arguments]:
    """Arguments that were kept as attributes."""
    attributes = {name: name for name in names} | renamed
    return lambda old: {name: getattr(old, attribute) for name, attribute in attributes.items()}


def _layers(modules: Any) -> list[Any]:
    return [*private.children_of(modules).values()]


def _widths(layers: list[Any], dim: int) -> tuple[int, ...]:
    return tuple(layer.weight.shape[dim] for layer in layers if hasattr(layer, "weight"))


def _mlp(old: Any) -> Arguments:
    *hidden, outputs = _widths(_layers(old.layers), 0)
    return {"inputs": old.inputs, "outputs": outputs, "hidden": tuple(hidden)}


def _context(network: Any) -> int:
    return 0 if network is None else network.inputs


def _coder(old: Any, dense: Any, outer: Any) -> Arguments:
    sizes = {"hidden": len(dense.weight), "depth": 1 + len(_layers(old.residual.layers))}
    return {"shape": old.shape, "convolutional": bool(_layers(outer)), **sizes}


def _encoder(old: Any) -> Arguments:
    context = 0 if old.of_context is None else old.of_context.weight.shape[1]
    return _coder(old, [old.first, *_layers(old.first)][-1], old.first) | {"context": context}


def _decoder(old: Any) -> Arguments:
    return _coder(old, old.first, old.last) | {"inputs": old.first.weight.shape[1]}


def _conv_encoder(old: Any) -> Arguments:
    pairs = [*zip(old.shifts, old.shape[1:], strict=True)]
    least, most = max((s - 0.5) / n for s, n in pairs), min((s + 0.5) / n for s, n in pairs)
    outputs = len(_layers(old.last)[1].weight)
    return {"shape": old.shape, "outputs": outputs, "jitter": (least + most) / 2}


def _periodic(old: Any) -> Arguments:
    members, _, waves, _ = old.frequency.shape
    hidden, fastest = _widths([old.first, *_layers(old.rest)], 2), float(old.pace.flatten()[-1])
    sizes = {"hidden": hidden, "members": members, "waves": waves, "max_frequency": fastest}
    return _same("inputs", "periodic", "strength")(old) | sizes


def _dense_field(old: Any) -> Arguments:
    hidden, features = old.first.weight.shape
    return {
        "features": features,
        "context": _context(old.of_context),
        "hidden": hidden,
        "depth": 1 + len(_layers(old.layers)),
        "outputs": None if old.flat else old.sizes[-1],
        "max_frequency": float(old.frequencies[-1]) if len(old.frequencies) else 0.0,
    }


def _conv_field(old: Any) -> Arguments:
    """Only the size of the coarsest scale was kept, and only that matters."""
    shape = old.sizes[-1], *(4 * size for size in old.position.shape[1:])
    return {"shape": shape, "context": _context(old.of_context), "hidden": old.sizes[0] // 2}


_head = _same("context", "network", name="_given_name")


def _normal_head(old: Any) -> Arguments:
    return _head(old) | {"features": old.shape[1:], "min_scale": old.min_scale}


def _flow(old: Any) -> Arguments:
    own = "context", "support", "path", "coupling", "times", "time_distribution", "field"
    arguments = _same(*own, "encoder", "solver", "trace", name="_given_name")(old)
    distribution = getattr(old.source, "distribution", None)
    source = getattr(old.source, "rows", None) if distribution is None else distribution.base_dist
    features = old.space if old.support is None else old.shape
    return arguments | {"features": features, "source": source}


def _rows(stored: Any) -> Any:
    if stored is None:
        return None
    numbers, structure = pytree.tree_flatten(stored.outline)
    parts = [getattr(stored, f"part{number}") for number in numbers]
    for path, part in named_tensors("", rows := pytree.tree_unflatten(parts, structure)):
        name_columns(part, stored.columns[path])
    return rows


def _process(old: Any) -> Arguments:
    own = _same("encoder", "num_data", "u_features", "z_features", "temperature", "prefix")(old)
    return own | {"free_bits": old.multiplier.free_bits, "name": old._given_name}


def _labelled(old: Any) -> Arguments:
    return {"reference_x": _rows(old.reference), "reference_y": _rows(old.labels)}


def _fnp(old: Any) -> Arguments:
    own = _same("likelihood", "plus", name="_given_name")(old)
    return _process(old.process) | _labelled(old.process) | own


def _fpvae(old: Any) -> Arguments:
    parts = rows if isinstance(rows := _rows(old.reference), dict) else {"x": rows}
    own = _same("decoder", "prior", "reference_batch", "augment")(old)
    references = {f"reference_{name}": part for name, part in parts.items()}
    return _process(old) | own | references | {"gaps": old.reference.gaps}


def _residual(old: Any) -> Arguments:
    own = _same("encoder", "num_data", "neighbours", "prefix", name="_given_name")(old)
    return own | _labelled(old) | {"likelihood": getattr(old.outcome, "conditional", old.outcome)}


def _outcome(old: Any) -> Arguments:
    return _same("context", "members")(old) | {"hidden": _widths(_layers(old.network.hidden), 2)}


def _numbers(old: Any) -> Arguments:
    own = {"features": old.shape, "components": old.components, "skewed": not old.absent.any()}
    return _outcome(old) | own


def _product(old: Any) -> Arguments:
    return {"factors": old.factors, "copies": old.copies if len(old.shape) > 1 else None}


_SIMULATOR = "model arguments parallel observed latents depth shapes sizes dtype items example"
_ARGUMENTS: dict[str, Callable[[Any], Arguments]] = {
    "AmortizedGuide": _same("simulator", "density", "history"),
    "BernoulliHead": lambda old: _head(old) | {"features": old.shape},
    "CategoricalHead": lambda old: _head(old) | {"classes": old.shape[0]},
    "Classes": lambda old: _outcome(old) | {"classes": old.classes},
    "ConvEncoder": _conv_encoder,
    "ConvField": _conv_field,
    "CountHead": lambda old: _head(old) | {"features": old.shape},
    "CountInputs": _same("units"),
    "Decoder": _decoder,
    "DenseField": _dense_field,
    "Encoder": _encoder,
    "Euclidean": _same("shape"),
    "FNP": _fnp,
    "FPVAE": _fpvae,
    "FittedDensity": _same("base", "flow", context_units="context_tails"),
    "Flow": _flow,
    "FunctionalProcess": lambda old: _process(old) | _labelled(old) | {"classes": old.classes},
    "History": _same("loss", "validation_loss", "best_epoch"),
    "LinearGaussian": _same(
        "slopes", "intercept", "colour", units="tails", feature_units="feature_tails"
    ),
    "LinearPath": _same("noise_floor"),
    "MLP": _mlp,
    "NormalHead": _normal_head,
    "Numbers": _numbers,
    "OptimalTransport": _same("batch_size"),
    "PeriodicMLP": _periodic,
    "Practice": _same("shape", "share", "binarise"),
    "Product": _product,
    "ResidualFNP": _residual,
    "RigidFrames": _same(count="copies"),
    "Rotations": _same(),
    "SetEncoder": lambda old: {"inputs": old.linear.inputs},
    "Simulator": _same(*_SIMULATOR.split()),
    "Solver": _same("method", "steps", "tolerance", "max_evaluations"),
    "Sphere": _same("dimension"),
    "Standardizer": lambda old: {"shape": tuple(old.loc.shape), "only": old.only},
    "StudentTHead": _normal_head,
    "TableHead": _same("network", layout="schema"),
    "TableInputs": _same("centre", layout="schema"),
    "Torus": _same("dimension"),
    "TrigonometricPath": _same(),
    "_FlatUnits": _same("units"),
    "_Prepared": _same("inputs", "network"),
}


def _layout(old: Any) -> Described:
    fields = support_fields(step=old.step, low=old.low, high=old.high)
    state = {name: part for name, part in fields.items() if part is not None} | {"heavy": old.heavy}
    sizes = {"heavy": old.heavy, "bits": old.sizes[1], "levels": old.levels}
    return Described("RowLayout", sizes | {"support": Described("Support", fields)}, state)


_REBUILT: dict[str, Callable[[Any], Described]] = {
    "Schema": _layout,
    "Tails": lambda old: fixed_units(old.centre, old.width, old.heavy),
}
