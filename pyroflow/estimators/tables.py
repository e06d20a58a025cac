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
    """Numbers with their gaps filled and flagged, and categories as 0/1 columns.

    Rare and unseen categories share one column, so an ID-like column carries nothing.
    """

    def fit(self, X: Any) -> "TableEncoder":
        table = pd.DataFrame(X).infer_objects()
        self.numeric = [_is_numeric(column) for _, column in table.items()]
        numbers, text = self._typed(X)
        self.imputer = SimpleImputer(
            strategy="median", add_indicator=True, keep_empty_features=True
        )
        self.categories = OneHotEncoder(
            handle_unknown="infrequent_if_exist",
            min_frequency=MIN_CATEGORY_ROWS,
            max_categories=MAX_CATEGORIES,
            sparse_output=False,
        )
        for step, part in (self.imputer, numbers), (self.categories, text):
            if part.size:
                step.set_output(transform="default").fit(part)
        return self

    def transform(self, X: Any, *, fill_new_gaps: bool = True) -> np.ndarray:
        """Numbers, flags, categories. A gap in a column that had none has no flag, and may stay."""
        numbers, text = self._typed(X)
        parts = [self.categories.transform(text)] if text.size else []
        if numbers.size:
            parts.insert(0, self.imputer.transform(numbers))
            if not fill_new_gaps:
                new_gaps = np.isnan(numbers)
                new_gaps[:, self.imputer.indicator_.features_] = False
                parts[0][:, : numbers.shape[1]][new_gaps] = np.nan
        return np.hstack(parts)

    def _typed(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        if all(self.numeric):
            return numeric_matrix(X), np.empty(0)
        pairs = list(zip(pd.DataFrame(X).items(), self.numeric, strict=True))
        numbers = [_as_numbers(name, column) for (name, column), numeric in pairs if numeric]
        text = [_as_text(column) for (_, column), numeric in pairs if not numeric]
        return np.array(numbers).T, np.array(text).T


def has_only_numbers(X: Any) -> bool:
    """Whether ``X`` is an array, or a sparse matrix, of plain numbers."""
    return not hasattr(X, "columns") and X.dtype.kind in "biuf"


def numeric_matrix(X: Any) -> np.ndarray:
    """A float64 copy, with NaN for gaps."""
    if has_only_numbers(X) and not np.isinf(X).any():
        return X.astype(np.float64)
    return np.array([_as_numbers(*named) for named in pd.DataFrame(X).items()]).T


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
