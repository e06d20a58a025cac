"""Tables as users have them, turned into finite float64 matrices."""

import os
from typing import Any

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.validation import check_array, validate_data

from pyroflow.rows import as_plain

MAX_CATEGORIES = 64
MIN_CATEGORY_ROWS = 3
_TIMES = "date", "datetime", "period"


def checked_table(estimator: Any, X: Any, *, reset: bool, min_rows: int = 1, **allow: Any) -> Any:
    """``X`` with its named columns in the order of training, and their number checked.

    ``allow`` holds further options of scikit-learn's ``check_array``.
    """
    if X is None or isinstance(X, str | os.PathLike):
        raise ValueError(f"X is {X!r}. Pass the rows themselves, as an array or a DataFrame.")
    X = as_plain(X)
    if reset:  # scikit-learn's own record leaves out names that are not strings
        estimator.columns_ = list(getattr(X, "columns", []))
    elif hasattr(X, "columns") and (names := estimator.columns_):
        if missing := [name for name in names if name not in X.columns]:
            raise ValueError(f"X lacks the columns {missing}. Pass all that it was fitted on.")
        X = X[names]
    if not isinstance(X, pd.DataFrame):
        dtype = object if isinstance(X, list | tuple) else None  # or numbers would become text
        options = {"dtype": dtype, "ensure_all_finite": False, "ensure_min_samples": min_rows}
        array = check_array(X, estimator=estimator, input_name="X", **options, **allow)
        X = X if hasattr(X, "columns") else array
    elif not X.shape[1]:
        raise ValueError("X has no columns. Pass at least one.")
    elif X.columns.has_duplicates:
        repeated = list(X.columns[X.columns.duplicated()].unique())
        raise ValueError(f"X has several columns named {repeated}. Give each a name of its own.")
    elif len(X) < min_rows:
        raise ValueError(f"X has {len(X)} sample(s). Pass at least {min_rows}.")
    return validate_data(estimator, X, reset=reset, skip_check_array=True)


class TableEncoder:
    """Numbers and dates with their gaps filled and flagged, and categories as 0/1 columns.

    Rare and unseen categories share one column, so an ID-like column carries nothing.
    """

    medians: np.ndarray
    flagged: np.ndarray
    categories: list[tuple[dict[str, int], bool]]  # each one's column, and if the rest have one

    def __init__(self, max_categories: int = MAX_CATEGORIES) -> None:
        self.max_categories = max_categories

    def fit(self, X: Any) -> "TableEncoder":
        table = pd.DataFrame(X).infer_objects()
        self.kinds = [column_kind(column) for _, column in table.items()]
        numbers, text = self._typed(X)
        imputer = SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True)
        encoder = OneHotEncoder(min_frequency=MIN_CATEGORY_ROWS, max_categories=self.max_categories)
        for step, part in (imputer, numbers), (encoder, text):
            if part.size:
                step.fit(part)
        vars(self).update(_learned(imputer, encoder))
        return self

    @property
    def dates(self) -> np.ndarray:
        """The positions of dates in the result."""
        return np.flatnonzero([kind == "date" for kind in self.kinds if kind != "text"])

    def transform(self, X: Any, *, keep_unknown: bool = False) -> np.ndarray:
        """Numbers, flags, categories. Gaps and categories with no column can be kept as NaN."""
        numbers, text = self._typed(X)
        parts = []
        if numbers.size:
            gaps, fills = np.isnan(numbers), self.medians
            fills = np.where(self.flagged, fills, np.nan) if keep_unknown else fills
            parts += [np.where(gaps, fills, numbers), gaps[:, self.flagged]]
        for column, (known, pooled) in zip(text.T, self.categories, strict=True):
            places = np.array([known.get(value, len(known)) for value in column])
            bits = (places[:, None] == np.arange(len(known) + pooled)).astype(np.float64)
            bits[~bits.any(1) & keep_unknown] = np.nan
            parts.append(bits)
        return np.hstack(parts)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "columns" in state:  # pickled by 0.1.0, which kept both steps in a ColumnTransformer
            steps = state["columns"].named_transformers_
            kinds = ["number" if numeric else "text" for numeric in state["numeric"]]
            state = {"kinds": kinds, "imputer": steps["numbers"], "categories": steps["categories"]}
        if "imputer" in state:  # pickled with scikit-learn's own objects
            state |= _learned(state.pop("imputer"), state["categories"])
        self.__dict__.update({"max_categories": MAX_CATEGORIES} | state)

    def _typed(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        if set(self.kinds) == {"number"}:
            return numeric_matrix(X), np.empty(0)
        pairs = list(zip(pd.DataFrame(X).items(), self.kinds, strict=True))
        numbers = [
            as_numbers(name, parsed(column, kind))
            for (name, column), kind in pairs
            if kind != "text"
        ]
        text = [as_text(column) for (_, column), kind in pairs if kind == "text"]
        return np.array(numbers).T, np.array(text).T


def _learned(imputer: Any, encoder: Any) -> dict[str, Any]:
    """As plain data, which is quicker to apply and outlasts a version of scikit-learn."""
    medians = getattr(imputer, "statistics_", np.empty(0))
    flagged = np.isin(range(len(medians)), imputer.indicator_.features_ if len(medians) else [])
    categories = []
    for place, every in enumerate(getattr(encoder, "categories_", [])):
        rare = encoder.infrequent_categories_[place]
        frequent = sorted({*every} - {*([] if rare is None else rare)})
        categories.append(({name: bit for bit, name in enumerate(frequent)}, rare is not None))
    return {"medians": medians, "flagged": flagged, "categories": categories}


def most_categories(rows: int) -> int:
    """How many of a column's categories so many rows can support."""
    return min(max(MAX_CATEGORIES, rows // 5), 1000)


def has_only_numbers(X: Any) -> bool:
    """Whether ``X`` holds NumPy's plain numbers throughout."""
    kinds = set(X.dtypes) if hasattr(X, "dtypes") else [X.dtype]
    return all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in kinds)


def numeric_matrix(X: Any) -> np.ndarray:
    """A float64 copy, with NaN for gaps."""
    if has_only_numbers(X) and not np.isinf(matrix := np.array(X, np.float64)).any():
        return matrix
    return np.array([as_numbers(*named) for named in pd.DataFrame(X).items()]).T


def column_kind(column: pd.Series) -> str:
    """One of "number", "date", "text", and "numeral": numbers as text, perhaps with a few marks."""
    kind = pd.api.types.infer_dtype(column, skipna=True)
    numbers = "floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty"
    if kind in _TIMES or column.dtype.kind == "M":
        return "date"
    if kind in numbers or column.dtype.kind == "m":
        return "number"
    present = column.dropna()
    if kind != "categorical" and present.nunique() > min(MAX_CATEGORIES, len(present) / 5):
        for guess in "numeral", "date":  # too many values to be categories
            if parsed(present, guess).notna().mean() >= 0.9:
                return guess
    return "text"


def parsed(column: pd.Series, kind: str) -> pd.Series:
    """Text read as ``kind``; what cannot be read is a gap."""
    if kind == "numeral":
        return pd.to_numeric(column.astype(object), errors="coerce")
    if kind == "date" and pd.api.types.infer_dtype(column) in ("string", "mixed"):
        return pd.to_datetime(column, errors="coerce", format="ISO8601", utc=True)
    return column


def as_numbers(name: Any, column: pd.Series) -> np.ndarray:
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    elif pd.api.types.infer_dtype(column, skipna=True) in _TIMES:
        column = pd.to_datetime(column, utc=True)
    if column.dtype.kind == "M":
        column = column - pd.Timestamp(0, tz=column.dt.tz).as_unit(column.dt.unit)
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    try:
        values = column.to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Column {name!r} of X must hold numbers, but: {error}.") from None
    if np.isinf(values).any():
        raise ValueError(
            f"Column {name!r} of X holds infinity. Replace it, by NaN if it is unknown."
        )
    return values


def as_text(column: pd.Series) -> np.ndarray:
    # A gap turns a column of whole numbers into floats, which must stay the same categories.
    return np.array(
        [
            "\0" if missing else str(int(v) if isinstance(v, float) and v.is_integer() else v)
            for v, missing in zip(column, column.isna(), strict=True)
        ],
        dtype=object,
    )
