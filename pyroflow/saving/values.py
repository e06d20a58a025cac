"""Values that settings, labels and column names can be, each as simpler ones and back."""

import datetime as dt
import decimal
import re
import uuid
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

_UNITS = {"A": "Y", "H": "h", "T": "min", "S": "s", "L": "ms", "U": "us", "N": "ns"}


class Form(NamedTuple):
    """The ``types`` that it takes, and the way to simpler values and back."""

    types: Any
    simplify: Callable[[Any], Any]
    rebuild: Callable[[Any], Any]


def _array_parts(array: np.ndarray) -> list[Any]:
    if array.dtype.kind in "OUS":
        return [array.dtype, array.shape, array.ravel().tolist()]
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return [array.dtype, array.shape, torch.tensor(data)]


def _array(parts: list[Any]) -> np.ndarray:
    dtype, shape, data = parts
    if isinstance(data, torch.Tensor):
        return data.numpy().view(dtype).reshape(shape)
    # The strings set their own width, as the declared one could be any.
    flat = np.fromiter(data, object) if dtype.kind == "O" else np.array(data, dtype.kind)
    return flat.reshape(shape)


def _random_state(state: Any) -> np.random.RandomState:
    (generator := np.random.RandomState(0)).set_state(state)
    return generator


def _torch_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise LookupError(f"{name!r} is no dtype")
    return dtype


def _frequency(text: str) -> str:
    """With today's letter for the unit of a period, whichever pandas wrote it."""
    return re.sub(r"(?<![A-Za-z-])[AHTSLUN](?![A-Za-z])", lambda unit: _UNITS[unit[0]], text)


def _pandas_dtype(name: str) -> Any:
    if name == "str":  # pandas 3's type for text, which earlier ones keep as objects
        return pd.Series(["text"]).dtype
    return pd.api.types.pandas_dtype(_frequency(name) if name.startswith("period[") else name)


def _timestamp(parts: list[Any]) -> pd.Timestamp:
    moment, zone = pd.Timestamp(parts[0]), parts[1]
    return moment if zone is None else moment.tz_localize("UTC").tz_convert(zone)


def _sparse_parts(tensor: torch.Tensor) -> list[Any]:
    entries = tensor.detach().to_sparse_coo().coalesce()
    return [entries.indices(), entries.values(), list(tensor.shape)]


def _pairs(mapping: Any) -> list[Any]:
    return [[key, value] for key, value in mapping.items()]


def _iso(cls: Any) -> Form:
    return Form(cls, cls.isoformat, cls.fromisoformat)


# The first that fits is taken, so a subclass comes before its base.
VALUES = {
    "sparse": Form((), _sparse_parts, lambda p: torch.sparse_coo_tensor(*p, check_invariants=True)),
    "size": Form(torch.Size, list, torch.Size),
    "tuple": Form(tuple, list, tuple),
    "set": Form(set, list, set),
    "ordered": Form(OrderedDict, _pairs, OrderedDict),
    "dict": Form(dict, _pairs, dict),
    "array": Form(np.ndarray, _array_parts, _array),
    "scalar": Form(np.generic, np.asarray, lambda array: array[()]),
    "bytes": Form(bytes, bytes.hex, bytes.fromhex),
    "torch dtype": Form(torch.dtype, lambda d: str(d).removeprefix("torch."), _torch_dtype),
    "device": Form(torch.device, str, torch.device),
    "numpy dtype": Form(np.dtype, lambda dtype: dtype.str, np.dtype),
    "random state": Form(np.random.RandomState, lambda state: state.get_state(), _random_state),
    "categories": Form(
        pd.CategoricalDtype, lambda d: [d.categories, d.ordered], lambda p: pd.CategoricalDtype(*p)
    ),
    "pandas dtype": Form(pd.api.extensions.ExtensionDtype, str, _pandas_dtype),
    "index": Form(
        pd.Index, lambda i: [list(i), i.dtype], lambda p: pd.Index(*p, tupleize_cols=False)
    ),
    "series": Form(pd.Series, lambda s: [list(s), s.index, s.dtype], lambda p: pd.Series(*p)),
    "frame": Form(pd.DataFrame, _pairs, lambda pairs: pd.DataFrame(dict(pairs))),
    "NA": Form(type(pd.NA), lambda _: None, lambda _: pd.NA),
    "NaT": Form(type(pd.NaT), lambda _: None, lambda _: pd.NaT),
    "timestamp": Form(pd.Timestamp, lambda t: [t.asm8, t.tz and str(t.tz)], _timestamp),
    "duration": Form(dt.timedelta, lambda d: pd.Timedelta(d).asm8, pd.Timedelta),
    "period": Form(
        pd.Period,
        lambda p: [p.ordinal, p.freqstr],
        lambda p: pd.Period(ordinal=p[0], freq=_frequency(p[1])),
    ),
    "interval": Form(pd.Interval, lambda i: [i.left, i.right, i.closed], lambda p: pd.Interval(*p)),
    "datetime": _iso(dt.datetime),
    "date": _iso(dt.date),
    "time": _iso(dt.time),
    "decimal": Form(decimal.Decimal, str, decimal.Decimal),
    "uuid": Form(uuid.UUID, str, uuid.UUID),
}
