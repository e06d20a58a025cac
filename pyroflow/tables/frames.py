"""Other libraries' tables as pandas', and back. Polars needs no Arrow for it."""

import sys
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from pyroflow.core.rows import as_plain


def library_of(table: Any) -> str:
    """``"pandas"``, ``"polars"`` or ``"pyarrow"``; or for all else, ``"numpy"``."""
    if isinstance(table, pd.DataFrame | pd.Series):
        return "pandas"
    frame = nw.from_native(table, pass_through=True, allow_series=True)
    return frame.implementation.value if hasattr(frame, "implementation") else "numpy"


def as_pandas(table: Any) -> Any:
    """A table or column of any library as pandas'; a tensor as an array; all else as it is."""
    if library_of(table) in ("pandas", "numpy"):
        return as_plain(table)
    frame = nw.from_native(table, allow_series=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError("The table is lazy. Call collect(), and pass the result.")
    if isinstance(frame, nw.Series):
        return _column(frame).rename(frame.name or None)
    return pd.DataFrame(
        {column.name: _column(column) for column in frame.iter_columns()}, copy=False
    )


def as_frame(table: Any) -> pd.DataFrame:
    """An array or sparse matrix as a DataFrame, with text as objects."""
    if isinstance(table, pd.DataFrame):
        return table
    array = table.toarray() if hasattr(table, "toarray") else table
    dtype = object if array.dtype.kind in "OUST" else array.dtype.newbyteorder("=")
    return pd.DataFrame(array.astype(dtype, copy=False), dtype=dtype)


def take(table: Any, rows: Any) -> Any:
    """Some rows of a list, array, sparse matrix or pandas table, by position."""
    if isinstance(table, list | tuple):
        return [table[row] for row in rows]
    if hasattr(table, "tocsr"):
        return table.tocsr()[rows]
    return table.iloc[rows] if hasattr(table, "iloc") else np.asarray(table)[rows]


def in_library(table: pd.DataFrame, library: str) -> Any:
    """The inverse of :func:`as_pandas`."""
    if library == "pandas":
        return table
    return nw.from_dict(
        {name: _series(name, column, library) for name, column in table.items()}
    ).to_native()


def with_columns(table: Any, columns: pd.DataFrame) -> Any:
    """A table of Polars or Arrow with some of its columns replaced, in the types that they had."""
    frame, library = nw.from_native(table, eager_only=True), library_of(table)
    new = (_series(name, column, library) for name, column in columns.items())
    whole = frame.with_columns(*new).to_native()
    untyped = {name for name, kind in frame.schema.items() if kind == nw.Unknown}  # all null
    if library == "polars":
        return whole.cast({name: table.schema[name] for name in {*columns} - untyped})
    kept = (whole.field(field.name) if field.name in untyped else field for field in table.schema)
    return whole.cast(sys.modules["pyarrow"].schema(kept))


def _column(column: nw.Series[Any]) -> pd.Series:
    dtype = column.dtype
    if dtype in (nw.Categorical, nw.Enum):
        labels = getattr(dtype, "categories", None)
        return pd.Series(pd.Categorical(column.cast(nw.String).to_numpy(), labels, bool(labels)))
    if dtype == nw.Date:  # whole seconds mark a date, for the way back
        return pd.Series(column.cast(nw.Datetime("ms")).to_numpy().astype("M8[s]"))
    if isinstance(dtype, nw.Datetime):
        if dtype.time_zone is None:
            return pd.Series(column.to_numpy()).dt.as_unit(dtype.time_unit.rjust(2, "m"))
        utc = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return _column(utc).dt.tz_localize("UTC").dt.tz_convert(dtype.time_zone)
    if dtype in (nw.Int128, nw.UInt128):  # NumPy has no such type
        return _column(column.cast(nw.Float64))
    if (dtype.is_integer() or dtype == nw.Boolean) and column.null_count():
        filled = pd.array(column.fill_null(False if dtype == nw.Boolean else 0).to_numpy())
        return pd.Series(filled).mask(column.is_null().to_numpy())
    values = column.to_numpy()
    return pd.Series(values, dtype=values.dtype if values.dtype.kind != "U" else object, copy=False)


def _series(name: str, column: pd.Series, library: Any) -> nw.Series[Any]:
    dtype = column.dtype
    if isinstance(dtype, pd.DatetimeTZDtype):
        utc = _series(name, column.dt.tz_convert(None), library).dt.replace_time_zone("UTC")
        return utc.dt.convert_time_zone(str(dtype.tz))
    if dtype == np.dtype("M8[s]"):
        return _series(name, column.dt.as_unit("ms"), library).cast(nw.Date)
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        series = nw.new_series(name, column.to_numpy(), backend=library)
        return series.fill_nan(None) if dtype.kind == "f" else series
    values = column.astype(object).where(column.notna(), None).tolist()
    if isinstance(dtype, pd.CategoricalDtype):
        kind = nw.Enum(dtype.categories) if dtype.ordered else nw.Categorical()
        return nw.new_series(name, values, nw.String, backend=library).cast(kind)
    is_integer = dtype.kind in "iu"
    return nw.new_series(
        name, values, getattr(nw, dtype.name) if is_integer else None, backend=library
    )
