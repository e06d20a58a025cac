"""Values that settings, labels and column names can be, each as simpler ones and back."""

import datetime as dt
import decimal
import uuid
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch


class Kind(NamedTuple):
    types: Any
    simplify: Callable[[Any], Any]
    rebuild: Callable[[Any], Any]

    def simplified(self, value: Any) -> Any:
        """Refuse now what could not be loaded later."""
        try:
            self.rebuild(parts := self.simplify(value))
        except (TypeError, ValueError, LookupError, NotImplementedError) as error:
            raise TypeError(
                f"pf.save cannot keep {value!r} ({error}). Convert the column to a usual dtype or "
                "time zone, and fit again."
            ) from None
        return parts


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


def _timestamp(parts: list[Any]) -> pd.Timestamp:
    moment, zone = pd.Timestamp(parts[0]), parts[1]
    return moment if zone is None else moment.tz_localize("UTC").tz_convert(zone)


def _sparse_parts(tensor: torch.Tensor) -> list[Any]:
    entries = tensor.detach().to_sparse_coo().coalesce()
    return [entries.indices(), entries.values(), list(tensor.shape)]


def _pairs(mapping: Any) -> list[Any]:
    return [[key, value] for key, value in mapping.items()]


def _iso(cls: Any) -> Kind:
    return Kind(cls, cls.isoformat, cls.fromisoformat)


# The first that fits is taken, so a subclass comes before its base.
KINDS = {
    "sparse": Kind((), _sparse_parts, lambda p: torch.sparse_coo_tensor(*p, check_invariants=True)),
    "size": Kind(torch.Size, list, torch.Size),
    "tuple": Kind(tuple, list, tuple),
    "set": Kind(set, list, set),
    "ordered": Kind(OrderedDict, _pairs, OrderedDict),
    "dict": Kind(dict, _pairs, dict),
    "array": Kind(np.ndarray, _array_parts, _array),
    "scalar": Kind(np.generic, np.asarray, lambda array: array[()]),
    "bytes": Kind(bytes, bytes.hex, bytes.fromhex),
    "torch dtype": Kind(torch.dtype, lambda d: str(d).removeprefix("torch."), _torch_dtype),
    "device": Kind(torch.device, str, torch.device),
    "numpy dtype": Kind(np.dtype, lambda dtype: dtype.str, np.dtype),
    "random state": Kind(np.random.RandomState, lambda state: state.get_state(), _random_state),
    "categories": Kind(
        pd.CategoricalDtype, lambda d: [d.categories, d.ordered], lambda p: pd.CategoricalDtype(*p)
    ),
    "pandas dtype": Kind(pd.api.extensions.ExtensionDtype, str, pd.api.types.pandas_dtype),
    "index": Kind(
        pd.Index, lambda i: [list(i), i.dtype], lambda p: pd.Index(*p, tupleize_cols=False)
    ),
    "series": Kind(pd.Series, lambda s: [list(s), s.index, s.dtype], lambda p: pd.Series(*p)),
    "frame": Kind(pd.DataFrame, _pairs, lambda pairs: pd.DataFrame(dict(pairs))),
    "NA": Kind(type(pd.NA), lambda _: None, lambda _: pd.NA),
    "NaT": Kind(type(pd.NaT), lambda _: None, lambda _: pd.NaT),
    "timestamp": Kind(pd.Timestamp, lambda t: [t.asm8, t.tz and str(t.tz)], _timestamp),
    "duration": Kind(dt.timedelta, lambda d: pd.Timedelta(d).asm8, pd.Timedelta),
    "period": Kind(
        pd.Period, lambda p: [p.ordinal, p.freqstr], lambda p: pd.Period(ordinal=p[0], freq=p[1])
    ),
    "interval": Kind(pd.Interval, lambda i: [i.left, i.right, i.closed], lambda p: pd.Interval(*p)),
    "datetime": _iso(dt.datetime),
    "date": _iso(dt.date),
    "time": _iso(dt.time),
    "decimal": Kind(decimal.Decimal, str, decimal.Decimal),
    "uuid": Kind(uuid.UUID, str, uuid.UUID),
}
