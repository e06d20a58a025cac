"""Numbers back into a column's own type and spelling."""

from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from pyroflow.tables.columns import Column
from pyroflow.tables.kinds import spelled_as


def write(column: Column, values: np.ndarray, exact: bool = True) -> pd.Series:
    """The inverse of :meth:`Column.read`. Unless ``exact``, integers and booleans become floats."""
    present, every = ~np.isnan(values), range(len(values))
    written = pd.Series(_values(column, values[present], exact), np.flatnonzero(present))
    if column.kind not in ("ignore", "category") and not column.holds:
        return written.reindex(every)
    written = written.astype(object).reindex(every)
    holds_gaps = isinstance(column.dtype, pd.StringDtype | pd.CategoricalDtype)
    if holds_gaps or (present.all() and exact):
        return written.astype(column.dtype)
    return written.where(present, None)


def fill(column: Column, own: pd.Series, gaps: np.ndarray, values: np.ndarray) -> pd.Series:
    """``own`` with ``values`` in its ``gaps``. If it has nothing else, training gives the form."""
    if column.kind != "category" and not gaps.all():
        column = spelled_as(column, own)
    if column.kind == "number" and not gaps.all():  # it may give in percent what training did not
        as_written = column._replace(spelling=column.spelling._replace(sizes=())).read(own)
        if (known := ~gaps & (values != 0)).any():
            values = values * 10 ** np.log10(as_written[known][0] / values[known][0]).round()
    new, dtype = write(column, values[gaps]), own.dtype
    merged = own.astype(object).to_numpy(copy=True)
    merged[gaps] = new.astype(object).to_numpy()
    if isinstance(dtype, pd.CategoricalDtype):
        more = pd.Index(merged[gaps]).dropna().difference(dtype.categories)
        dtype = own.cat.add_categories(more).dtype
    return pd.Series(merged, own.index, new.dtype if gaps.all() else dtype)


def _values(column: Column, values: np.ndarray, exact: bool) -> Any:
    if column.kind == "ignore":
        return np.full(len(values), None)
    if column.kind == "category" or column.holds == "string":
        return pd.array(column.spelling.write(values), object)
    if column.kind == "date":
        return _dates(column, values)
    if column.kind == "number":
        return _numbers(column, values, exact)
    if column.holds == "time":
        return pd.to_datetime(values.clip(0, 86_399.999_999), unit="s").time
    is_typed = column.dtype.kind == "m"
    return (
        pd.Series(pd.to_timedelta(values, "s")).astype(column.dtype if is_typed else "m8[us]").array
    )


def _dates(column: Column, values: np.ndarray) -> Any:
    dtype, calendar = column.dtype, column.spelling
    if dtype.kind in "iuf":
        return np.array(calendar.write(values)).astype(float).astype(dtype)
    unit = pd.DatetimeIndex(pd.Series([], dtype=dtype)).unit if dtype.kind == "M" else "us"
    moments = calendar.moments(values, unit)
    if isinstance(dtype, pd.PeriodDtype):
        return moments.tz_localize(None).to_period(dtype.freq)
    if dtype.kind != "M":
        moments = moments.tz_localize(None) if calendar.zone == "UTC" else moments
        return moments.date if column.holds == "date" else moments
    zone = getattr(getattr(dtype, "pyarrow_dtype", dtype), "tz", None)
    moments = moments.tz_localize(None) if zone is None else moments.tz_convert(zone)
    return pd.Series(moments).astype(dtype).array


def _numbers(column: Column, values: np.ndarray, exact: bool) -> Any:
    dtype = column.dtype
    if column.holds == "decimal" and exact:
        return np.array([Decimal(f"{value:.12g}") for value in values], object)
    if column.holds in ("integer", "boolean") and exact:
        return values.round().astype(bool if column.holds == "boolean" else np.int64)
    if dtype.kind not in "biuf" or (dtype.kind != "f" and not exact):
        return values
    bare = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))
    if dtype.kind != "b":
        limits = np.finfo(bare) if dtype.kind == "f" else np.iinfo(bare)
        values = values.clip(float(limits.min), np.nextafter(float(limits.max) + 0.5, 0))
    return (
        pd.Series((values if dtype.kind == "f" else values.round()).astype(bare))
        .astype(dtype)
        .array
    )
