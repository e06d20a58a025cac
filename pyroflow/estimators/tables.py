"""Tables as users have them, turned into finite float64 matrices."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.validation import check_array, validate_data

MAX_CATEGORIES = 64
MIN_CATEGORY_ROWS = 3
_TIMES = "date", "datetime", "period"


def checked_table(estimator: Any, X: Any, *, reset: bool, min_rows: int = 1, **allow: Any) -> Any:
    """``X`` with its named columns in the order of training, and their number checked.

    ``allow`` holds further options of scikit-learn's ``check_array``.
    """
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
    elif len(X) < min_rows:
        raise ValueError(f"X has {len(X)} sample(s). Pass at least {min_rows}.")
    return validate_data(estimator, X, reset=reset, skip_check_array=True)


class TableEncoder:
    """Numbers and dates with their gaps filled and flagged, and categories as 0/1 columns.

    Rare and unseen categories share one column, so an ID-like column carries nothing.
    """

    def __init__(self, max_categories: int = MAX_CATEGORIES) -> None:
        self.max_categories = max_categories

    def fit(self, X: Any) -> "TableEncoder":
        table = pd.DataFrame(X).infer_objects()
        self.kinds = [column_kind(column) for _, column in table.items()]
        numbers, text = self._typed(X)
        self.imputer = SimpleImputer(
            strategy="median", add_indicator=True, keep_empty_features=True
        )
        self.categories = OneHotEncoder(
            handle_unknown="infrequent_if_exist",
            min_frequency=MIN_CATEGORY_ROWS,
            max_categories=self.max_categories,
            sparse_output=False,
        )
        for step, part in (self.imputer, numbers), (self.categories, text):
            if part.size:
                step.set_output(transform="default").fit(part)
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
            parts.append(filled := self.imputer.transform(numbers))
            unknown = np.isnan(numbers) & keep_unknown
            unknown[:, self.imputer.indicator_.features_] = False
            filled[:, : numbers.shape[1]][unknown] = np.nan
        if text.size:
            encoder = self.categories
            pairs = zip(encoder.categories_, encoder.infrequent_categories_, strict=True)
            widths = [len(every) - (0 if rare is None else len(rare) - 1) for every, rare in pairs]
            for bits in np.split(encoder.transform(text), np.cumsum(widths)[:-1], 1):
                bits[~bits.any(1) & keep_unknown] = np.nan
                parts.append(bits)
        return np.hstack(parts)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "columns" in state:  # pickled by 0.1.0, which kept both steps in a ColumnTransformer
            steps = state["columns"].named_transformers_
            kinds = ["number" if numeric else "text" for numeric in state["numeric"]]
            state = {"kinds": kinds, "imputer": steps["numbers"], "categories": steps["categories"]}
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
        raise ValueError(f"Column {name!r} of X was numeric in training, but: {error}.") from None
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
