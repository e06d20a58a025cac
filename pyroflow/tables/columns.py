"""One column: what training showed of it, and its values as numbers."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyroflow.nn.support import Support
from pyroflow.tables.dates import as_moments, has_dates
from pyroflow.tables.numerals import Numerals
from pyroflow.tables.text import as_texts, distinct, is_number

NUMBERS = "floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty"


class Column(NamedTuple):
    """What the training rows showed of a column.

    Attributes:
        kind: ``"number"``, ``"category"``, ``"date"``, ``"duration"`` or ``"ignore"``.
        dtype: That of the training rows, which samples take.
        holds: In a column of objects, what they were: ``"string"``, ``"date"`` and so on.
        spelling: Reads its text, and writes it.
        low: The least value as read; NaN if there was none.
        why_ignored: Why a model does not use it; empty if it does.
        support: If the column is modelled as a number, the values that it can take.
    """

    name: Any
    kind: str = "number"
    dtype: Any = np.dtype(float)
    holds: str = ""
    spelling: Any = Numerals()
    gaps: int = 0
    low: float = np.nan
    high: float = np.nan
    why_ignored: str = ""
    support: Support | None = None

    def read(self, column: pd.Series) -> np.ndarray:
        """Numbers, seconds or positions of categories, with NaN for gaps."""
        if self.kind == "ignore":
            return np.broadcast_to(np.float32("nan"), len(column))
        if self.kind != "category" and (typed := self._typed(column)) is not None:
            return typed
        codes, values = distinct(column)
        if self.kind == "category":
            return np.append(self.spelling.read(values), np.nan).astype(np.float32)[codes]
        found = np.full(len(values) + 1, np.nan)
        is_text = np.fromiter((not is_number(value) for value in values), bool, len(values))
        found[:-1][is_text] = self.spelling.read(as_texts(values[is_text]))
        if not is_text.all():
            found[:-1][~is_text] = self._from_numbers(values[~is_text].astype(float))
        return found[codes]

    def _typed(self, column: pd.Series) -> np.ndarray | None:
        """The values, unless they are text or other objects."""
        dtype = column.dtype
        if has_dates(dtype):
            return self.spelling.seconds(as_moments(column)) if self.kind == "date" else None
        if dtype.kind == "m" and self.kind != "date":
            return pd.TimedeltaIndex(column).to_numpy() / np.timedelta64(1, "s")
        if dtype.kind in "biuf":
            is_plain = isinstance(dtype, np.dtype)
            return self._from_numbers(
                column.to_numpy() if is_plain else column.to_numpy(float, na_value=np.nan)
            )
        if dtype.kind == "O" and pd.api.types.infer_dtype(column) in NUMBERS:
            return self._from_numbers(column.to_numpy(float, na_value=np.nan))
        return None

    def _from_numbers(self, values: np.ndarray) -> np.ndarray:
        if self.kind == "number":
            return self.spelling.read_numbers(values)
        codes, numbers = pd.factorize(values)  # as a date, 20210304 has a reading and 44259 none
        return np.append(self.spelling.read(as_texts(numbers)), np.nan)[codes]
