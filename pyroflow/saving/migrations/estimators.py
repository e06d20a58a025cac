"""Estimators of format 1, whose four readers of tables become schemas with the same readings."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from pyroflow.saving.migrations.former import (
    Described,
    described,
    fields_of,
    fixed_units,
    support_fields,
)
from pyroflow.tables.categories import folded
from pyroflow.tables.text import as_text

_ARGUMENTS = {"device", "latent_size", "likelihood", "manifold", "max_steps", "network", "prior"}
_ARGUMENTS |= {"random_state", "verbose", "warm_start"}
_FITTED = {
    "classes_": "classes",
    "density_": "density",
    "exposure_unit_": "exposure unit",
    "history_": "history",
    "image_shape_": "image shape",
    "program_": "program",
    "references_": "references",
    "seed_": "seed",
    "surprise_units_": "surprise units",
    "target_shape_": "target shape",
    "validation_novelty_": "validation novelty",
}
_GAP = "\0"  # the category that stood for one
_COMMON_ROWS = 3
_REAL = described("Support")
_BIT = described("Support", step=1.0, low=0.0, high=1.0, spread=0.5)

_Column = dict[str, Any]  # its arguments


def describe(old: Any) -> Described:
    """Attributes that are not ours, such as scikit-learn's and a subclass's, stay as they are."""
    rest = {k: v for k, v in vars(old).items() if k not in ("layout_", "_sklearn_version")}
    arguments = {name: rest.pop(name) for name in _ARGUMENTS & rest.keys()} | {"kinds": None}
    if "manifold" in arguments or "target_shape_" in rest or "Regressor" in old.name_of_class:
        arguments["target"] = "real"
    state = _read_anew(rest, "manifold" in arguments) if "columns_" in rest else {}
    state |= {_FITTED.get(name, name): value for name, value in rest.items()}
    return Described(old.name_of_class, arguments, state)


def _read_anew(rest: dict[str, Any], is_density: bool) -> dict[str, Any]:
    """The schemas and converters. The attributes that they replace are taken out of ``rest``."""
    given, schemas = rest.pop("columns_"), {}
    names, library = given or [*range(rest["n_features_in_"])], "pandas" if given else "numpy"
    state: dict[str, Any] = {}
    if "codec_" in rest:
        state["codec"], state["covariates"] = _codec(rest.pop("codec_"), library), None
        schemas["X"] = state["codec"].arguments["schema"]
        if (old := rest.pop("covariates_")) is not None:
            columns, features = _table(old.names, old.table, None, trusting=False)
            every = [*range(len(features["sources"]))]
            state["covariates"] = _scaled(features, old.scaling, every, linear=False)
            schemas["covariates"] = _schema("covariates", columns, "pandas")
    elif is_density:
        schemas["X"] = _schema("X", [{"name": name, "support": _REAL} for name in names], library)
    elif "table_" in rest:
        columns, features = _table(names, rest.pop("table_"), None, trusting=True)
        state["inputs"] = described("Features", scaled=False, donors=torch.empty(0), **features)
        schemas["X"] = _schema("X", columns, library)
    elif (old := rest.pop("inputs_")).name_of_class == "Images":
        units = fixed_units(old.loc[0], old.scale[0])
        state["inputs"] = described("Images", image_shape=old.shape, units=units)
    else:
        columns, features = _table(names, old.table, old.keep, trusting=False)
        state["inputs"] = _scaled(features | {"donors": old.donors}, old.tails, old.continuous)
        schemas["X"] = _schema("X", columns, library)
    if "target_loc_" in rest:
        loc, scale = (torch.tensor(rest.pop(name)) for name in ("target_loc_", "target_scale_"))
        state["target units"] = fixed_units(loc, scale)
    if "start_" in rest:
        programs, splits = fields_of(rest.pop("start_"))
        keys = [described("Split", kept=kept, held=held) for kept, held in map(fields_of, splits)]
        state["warm start"] = described("WarmStart", programs=programs, keys=keys)
    return state | {"schemas": schemas | _target_schemas(rest)}


def _target_schemas(rest: dict[str, Any]) -> dict[str, Described]:
    if "classes_" in rest:
        classes = [*rest["classes_"].astype(object)]
        return {"y": _schema("y", [_labelled("y", classes, [*map(as_text, classes)])], "pandas")}
    if "target_shape_" not in rest:
        return {}
    shape, given = rest["target_shape_"], rest.pop("target_names_")
    names = (given or [f"y{k}" for k in range(shape[0])]) if shape else ["y"]
    columns = [{"name": name, "support": _REAL} for name in names]
    return {"y": _schema("y", columns, "pandas" if given and shape else "numpy")}


def _schema(role: str, columns: list[_Column], library: str) -> Described:
    each = [described("Column", **column) for column in columns]
    return described("Schema", role=role, columns=each, library=library)


def _column(name: Any, kind: str, dtype: Any = None) -> _Column:
    dtype = np.dtype(float) if dtype is None else dtype
    if kind == "date":
        is_typed = dtype.kind == "M" or isinstance(dtype, pd.PeriodDtype)
        dtype = dtype if is_typed else np.dtype("M8[us]")
        return {"name": name, "kind": kind, "dtype": dtype, "spelling": described("Calendar")}
    if dtype.kind == "m":
        spelling = described("Durations")
        return {"name": name, "kind": "duration", "dtype": dtype, "spelling": spelling}
    return {"name": name, "dtype": dtype} if dtype.kind in "biuf" else {"name": name}


def _labelled(name: Any, labels: list[Any], texts: list[str], has_rare: bool = False) -> _Column:
    """The files kept no counts, nor the rare labels. Counts of 1 say that new ones are usual."""
    positions = {text: place for place, text in enumerate(texts)}
    counts = {
        "counts": np.full(len(labels), 1 if has_rare else _COMMON_ROWS),
        "common": len(labels),
    }
    places = {"positions": positions, "folded": folded(positions)}
    spelling = described("Categories", labels=labels, **counts, **places)
    return {"name": name, "kind": "category", "spelling": spelling}


def _table(
    names: list[Any], table: Any, keep: Any, trusting: bool
) -> tuple[list[_Column], dict[str, Any]]:
    """From a ``TableEncoder``, or ``None`` for plain numbers, and the positions kept of its output.

    A ``trusting`` model took the fill for any gap, and no bit for any unknown category.
    """
    kinds = ["number"] * len(names) if table is None else table.kinds
    columns = [_column(name, kind) for name, kind in zip(names, kinds, strict=True)]
    numeric = np.flatnonzero([kind != "text" for kind in kinds])
    fills = np.zeros(len(numeric)) if table is None else table.medians
    flagged = np.zeros(len(numeric), bool) if table is None else table.flagged
    sources, gap_trust = [*numeric, *numeric[flagged]], np.full(len(names), float(trusting))
    gap_trust[numeric[flagged]], hot = 1, {}
    text = np.flatnonzero([kind == "text" for kind in kinds]).tolist()
    for at, (known, pooled) in zip(text, table.categories if text else [], strict=True):
        labels = [label for label in known if label != _GAP]
        other = len(known) if pooled else -1
        slots = np.array([*map(known.get, labels), other, known.get(_GAP, other)])
        hot[at] = np.where(slots < 0, -1, len(sources) + slots)
        columns[at] = _labelled(names[at], labels, labels, pooled)
        sources += [at] * (len(known) + pooled)
    keep = np.arange(len(sources)) if keep is None else keep
    place, kept = np.full(len(sources) + 1, -1), np.array(sources)[keep]
    place[keep], values = np.arange(len(keep)), keep[keep < len(numeric)]
    for at in {*range(len(names))} - {*kept}:
        columns[at] |= {"kind": "ignore", "why_ignored": "dropped in format 1"}
    categories = {
        at: described("OneHot", slots=place[s], trust=np.where(s < 0, trusting, 1.0), surprise=0.0)
        for at, s in hot.items()
        if at in kept
    }
    return columns, {
        "values": numeric[values],
        "fills": fills[values],
        "limits": (np.array(-np.inf), np.array(np.inf)),
        "flags": kept[len(values) : (keep < len(numeric) + flagged.sum()).sum()],
        "categories": categories,
        "constants": {},
        "gap_trust": gap_trust,
        "sources": kept,
    }


def _scaled(
    features: dict[str, Any], old: Any, columns: list[int], linear: bool = True
) -> Described:
    scaling = None
    if columns:
        units = {"tails": old.tails, "units": old.units}
        linear_units = old.linear_units if linear else None
        scaling = described("Scaling", columns=columns, linear_units=linear_units, **units)
    return described("Features", scaled=True, scaling=scaling, **features)


def _codec(old: Any, library: str) -> Described:
    columns = [*map(_column, old.names, old.kinds, old.dtypes)]
    for at, known in old.categories.items():
        column = _labelled(old.names[at], [*known], [*known.index], has_rare=True)
        columns[at] = column | {"dtype": old.dtypes[at]}
    centre, scale, step, low, high, heavy, counts_rows = map(torch.tensor, fields_of(old.units))
    support = {"step": step, "anchor": centre, "low": low, "high": high, "spread": scale}
    if old.likelihood == "auto":
        for at in old.bits:
            columns[at]["support"] = _BIT
        for place, at in enumerate(old.numbers):
            own = {name: float(part[place]) for name, part in support.items()}
            columns[at]["support"] = described("Support", **own)
    return described(
        "Codec",
        schema=_schema("X", columns, library),
        likelihood=old.likelihood,
        numbers=old.numbers,
        bits=old.bits,
        labelled=np.array([*old.categories], int),
        units=fixed_units(centre, scale),
        heavy=heavy > 0,
        support=Described("Support", support_fields(**support)),
        unwatched=counts_rows.nonzero()[:, 0].tolist(),
    )
