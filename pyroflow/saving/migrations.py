"""Estimators of format 1, whose four readers of tables become schemas with the same readings."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from pyroflow.estimators.codec import BIT, Codec
from pyroflow.estimators.features import Features, Images, OneHot, Scaling
from pyroflow.nn.support import Support
from pyroflow.nn.table import RowLayout
from pyroflow.tables.categories import MIN_ROWS, Categories, folded
from pyroflow.tables.columns import Column
from pyroflow.tables.dates import Calendar
from pyroflow.tables.durations import Durations
from pyroflow.tables.schema import Schema
from pyroflow.tables.text import as_text

_GAP = "\0"  # the category that stood for one


class Former:
    """The attributes of an object whose class is gone."""


class FormerNumber(tuple[Any, ...]):
    """An autoencoder's centres, scales, steps, lows, highs, heavy tails and row numbers."""

    def __new__(cls, *fields: Any, **named: Any) -> "FormerNumber":
        return super().__new__(cls, fields or named.values())


class _FormerScaling:
    def __setstate__(self, state: dict[str, Any]) -> None:
        tails = state["tails"]
        linear = [] if tails is None else tails.heavy.nonzero()[:, 0].tolist()
        vars(self).update(state, linear=linear)
        self.__class__ = Scaling  # type: ignore[assignment]


class _FormerLayout:
    def __setstate__(self, state: dict[str, Any]) -> None:
        old = state["_buffers"]
        columns = zip(*(old[name].tolist() for name in ("step", "low", "high")), strict=True)
        support = Support.stack([Support(step, 0.0, low, high) for step, low, high in columns])
        support = Support(*(None if part is None else part.to(old["step"]) for part in support))
        layout = RowLayout(support, old["heavy"], state["sizes"][1], state["levels"])
        vars(self).update(vars(layout.train(state["training"])))
        self.__class__ = RowLayout  # type: ignore[assignment]


# What stands for each class that format 1 names and that has since changed, by its module.
FORMER: dict[str, dict[str, type]] = {
    "pyroflow.estimators.codec": {"Codec": Former},
    "pyroflow.estimators.inputs": {
        "Columns": Former,
        "Covariates": Former,
        "Images": Images,
        "_Scaling": _FormerScaling,
    },
    "pyroflow.estimators.numbers": {"Number": FormerNumber},
    "pyroflow.estimators.tables": {"TableEncoder": Former},
    "pyroflow.nn.table": {"Schema": _FormerLayout},
}
MOVED = {
    **{name: f"core.{name}" for name in ("module", "store")},
    **{f"inference.{name}": f"recipes.{name}" for name in ("autoencoding", "density", "gaussian")},
    "inference.defaults": "recipes.ensemble",
}


def estimator_state(cls: type, state: dict[str, Any]) -> dict[str, Any]:
    """An estimator's attributes as they are today, whichever format they were saved in."""
    if "kinds" in state:
        return state
    state = {"device": None, "kinds": None} | state
    if hasattr(cls, "predict_interval") or "manifold" in state:
        state["target"] = "real"
    if "columns_" not in state:  # it was never fitted
        return state
    names, schemas = state.pop("columns_"), {}
    library = "pandas" if names else "numpy"
    names = names or list(range(state["n_features_in_"]))
    if "codec_" in state:
        state["codec_"] = _codec(state["codec_"], library)
        schemas["X"] = state["codec_"].schema
        if (old := state["covariates_"]) is not None:
            columns, features = _table(old.names, old.table, None, trusting=False)
            old.scaling.linear = []
            state["covariates_"] = _scaled(features, old.scaling, list(range(features.shape[0])))
            schemas["covariates"] = Schema("covariates", columns, "pandas")
    elif "table_" in state:
        columns, state["inputs_"] = _table(names, state.pop("table_"), None, trusting=True)
        schemas["X"] = Schema("X", columns, library)
    elif not isinstance(old := state.get("inputs_"), Images | None):
        columns, features = _table(names, old.table, old.keep, trusting=False)
        state["inputs_"] = _scaled(features, old.tails, old.continuous)
        features.donors, schemas["X"] = old.donors, Schema("X", columns, library)
    elif "manifold" in state:
        schemas["X"] = Schema("X", [Column(name, support=Support()) for name in names], library)
        state["support_"] = schemas["X"].support
    if "classes_" in state:
        classes = state["classes_"].astype(object)
        spelling = _categories([*classes], [*map(as_text, classes)])
        schemas["y"] = Schema("y", [Column("y", "category", spelling=spelling)], "pandas")
    elif "target_shape_" in state:
        shape = state["target_shape_"]
        given = state.pop("target_names_")
        targets = given or [f"y{k}" for k in range(int(np.prod(shape)))]
        columns = [Column(name, support=Support()) for name in (targets if shape else ["y"])]
        schemas["y"] = Schema("y", columns, "pandas" if given and shape else "numpy")
        state["support_"] = schemas["y"].support
    state.pop("layout_", None)
    return state | {"schemas_": schemas}


def _column(name: Any, kind: str, dtype: Any = None) -> Column:
    column = Column(name) if dtype is None else Column(name, dtype=dtype)
    if kind == "date":
        is_typed = column.dtype.kind == "M" or isinstance(dtype, pd.PeriodDtype)
        dtype = dtype if is_typed else np.dtype("M8[us]")
        return column._replace(kind=kind, dtype=dtype, spelling=Calendar())
    if column.dtype.kind == "m":
        return column._replace(kind="duration", spelling=Durations())
    return column if column.dtype.kind in "biuf" else Column(name)


def _categories(labels: list[Any], texts: list[str], has_rare: bool = False) -> Categories:
    """The files kept no counts, nor the rare labels. Counts of 1 say that new ones are usual."""
    positions = {text: place for place, text in enumerate(texts)}
    counts = np.full(len(labels), 1 if has_rare else MIN_ROWS)
    return Categories(labels, counts, len(labels), positions, folded(positions))


def _table(
    names: list[Any], table: Any, keep: Any, trusting: bool
) -> tuple[list[Column], Features]:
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
        trust = np.where(slots < 0, float(trusting), 1.0)
        hot[at] = OneHot(np.where(slots < 0, -1, len(sources) + slots), trust, 0.0)
        columns[at] = Column(names[at], "category", spelling=_categories(labels, labels, pooled))
        sources += [at] * (len(known) + pooled)
    keep = np.arange(len(sources)) if keep is None else keep
    place = np.full(len(sources) + 1, -1)
    place[keep] = np.arange(len(keep))
    features = object.__new__(Features)
    values = keep[keep < len(numeric)]
    features.values, features.fills, features.sources = (
        numeric[values],
        fills[values],
        np.array(sources)[keep],
    )
    features.flags = features.sources[len(values) : (keep < len(numeric) + flagged.sum()).sum()]
    features.categories = {at: each._replace(slots=place[each.slots]) for at, each in hot.items()}
    features.gap_trust, features.constants, features.size = gap_trust, {}, len(sources)
    features.limits = np.array(-np.inf), np.array(np.inf)
    features.scaled, features.scaling, features.continuous = False, None, []
    features.shape, features.donors = (len(keep),), torch.empty(0)
    for at in {*range(len(names))} - {*features.sources}:
        columns[at] = columns[at]._replace(kind="ignore", why_ignored="dropped in format 1")
        features.categories.pop(at, None)
    return columns, features


def _scaled(features: Features, scaling: Any, continuous: list[int]) -> Features:
    features.scaled, features.continuous = True, continuous
    if continuous:
        features.scaling = scaling
        features.sources = np.r_[features.sources, features.sources[continuous][scaling.linear]]
        features.shape = (len(features.sources),)
    return features


def _codec(old: Any, library: str) -> Codec:
    columns = [*map(_column, old.names, old.kinds, old.dtypes)]
    for at, known in old.categories.items():
        spelling = _categories([*known], [*known.index], has_rare=True)
        columns[at] = Column(old.names[at], "category", old.dtypes[at], spelling=spelling)
    centre, scale, step, low, high, heavy, counts_rows = old.units
    fields = zip(*(part.tolist() for part in (step, centre, low, high, scale)), strict=True)
    supports = [Support(*each[:4])._replace(spread=each[4]) for each in fields]
    codec = object.__new__(Codec)
    codec.likelihood, codec.numbers, codec.bits = old.likelihood, old.numbers, old.bits
    codec.labelled, codec.unwatched = (
        np.array([*old.categories], int),
        counts_rows.nonzero()[0].tolist(),
    )
    codec.centre, codec.scale, codec.heavy = map(torch.tensor, (centre, scale, heavy))
    codec.support = Support.stack(supports)
    found = dict.fromkeys(old.bits, BIT) | dict(zip(old.numbers, supports, strict=True))
    codec.schema = Schema("X", columns, library).with_supports(
        found if old.likelihood == "auto" else {}
    )
    return codec
