"""Tables as users have them, turned into finite float64 matrices."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.validation import check_array, validate_data

MAX_CATEGORIES = 64
MIN_CATEGORY_ROWS = 3
_TIMES = "date", "datetime", "period"


def checked_table(estimator: Any, X: Any, *, reset: bool, min_rows: int = 1) -> Any:
    """``X`` with its named columns in the order of training, and their number checked."""
    if reset:  # scikit-learn's own record leaves out names that are not strings
        estimator.columns_ = list(getattr(X, "columns", []))
    elif hasattr(X, "columns") and (names := estimator.columns_):
        if missing := [name for name in names if name not in X.columns]:
            raise ValueError(f"X lacks the columns {missing}. Pass all that it was fitted on.")
        X = X[names]
    if not isinstance(X, pd.DataFrame):
        dtype = object if isinstance(X, list | tuple) else None  # or numbers would become text
        options = {"dtype": dtype, "ensure_all_finite": False, "ensure_min_samples": min_rows}
        array = check_array(X, estimator=estimator, input_name="X", **options)
        X = X if hasattr(X, "columns") else array
    elif len(X) < min_rows:
        raise ValueError(f"X has {len(X)} sample(s). Pass at least {min_rows}.")
    return validate_data(estimator, X, reset=reset, skip_check_array=True)


class TableEncoder:
    """Numbers with their gaps filled and flagged, and categories as 0/1 columns.

    Rare and unseen categories share one column, so an ID-like column carries nothing.
    """

    def fit(self, X: Any) -> "TableEncoder":
        table = pd.DataFrame(X).infer_objects()
        self.numeric = [_is_numeric(column) for _, column in table.items()]
        categories = OneHotEncoder(
            handle_unknown="infrequent_if_exist",
            min_frequency=MIN_CATEGORY_ROWS,
            max_categories=MAX_CATEGORIES,
            sparse_output=False,
        )
        numbers = SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True)
        mask = np.array(self.numeric)
        steps = [("numbers", numbers, mask), ("categories", categories, ~mask)]
        self.columns = ColumnTransformer(steps).fit(self._typed(X))
        return self

    def transform(self, X: Any) -> np.ndarray:
        return np.asarray(self.columns.transform(self._typed(X)), dtype=np.float64)

    def _typed(self, X: Any) -> pd.DataFrame:
        pairs = zip(pd.DataFrame(X).items(), self.numeric, strict=True)
        columns = [
            _as_numbers(name, column) if numeric else _as_text(column)
            for (name, column), numeric in pairs
        ]
        return pd.DataFrame(dict(enumerate(columns)))


def _is_numeric(column: pd.Series) -> bool:
    kind = pd.api.types.infer_dtype(column, skipna=True)
    numbers = "floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty"
    if kind in numbers + _TIMES or column.dtype.kind in "mM":
        return True
    present = column.dropna().astype(object)  # too many to be categories, and numbers as text?
    parsed = pd.to_numeric(present, errors="coerce")
    return present.nunique() > MAX_CATEGORIES and bool(parsed.notna().all())


def _as_numbers(name: Any, column: pd.Series) -> np.ndarray:
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    elif pd.api.types.infer_dtype(column, skipna=True) in _TIMES:
        column = pd.to_datetime(column, utc=True)
    if column.dtype.kind == "M":
        column = column - pd.Timestamp(0, tz=column.dt.tz)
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


def _as_text(column: pd.Series) -> np.ndarray:
    # A gap turns a column of whole numbers into floats, which must stay the same categories.
    return np.array(
        [
            "\0" if missing else str(int(v) if isinstance(v, float) and v.is_integer() else v)
            for v, missing in zip(column, column.isna(), strict=True)
        ],
        dtype=object,
    )
