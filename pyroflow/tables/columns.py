"""One column: which kind it is, and the way to numbers and back."""

import datetime as dt
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyroflow.nn.support import Support
from pyroflow.tables import dates, numerals, supports
from pyroflow.tables.categories import Categories
from pyroflow.tables.dates import Calendar, Durations
from pyroflow.tables.numerals import Numerals
from pyroflow.tables.text import Unreadable, as_text, distinct, is_marker, plain

KINDS = "number", "category", "date", "duration", "ignore", *numerals.MARKS, *supports.CHOICES
FEW_LEVELS = 10  # so few numbers beside other text, as in 1, 2 and "3+", are categories
MIN_IDENTIFIERS = 5
_SURVEYED = 300
_NUMBERS = "floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty"
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?id|index|row|rownames|unnamed: \d+)|.*[a-z]I[dD]")
_CODE = re.compile(r"(?i:zip|post.?code|postal|plz|code|phone)")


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
        is_text = np.fromiter((not _is_number(value) for value in values), bool, len(values))
        found[:-1][is_text] = self.spelling.read(_texts(values[is_text]))
        if not is_text.all():
            found[:-1][~is_text] = self._from_numbers(values[~is_text].astype(float))
        return found[codes]

    def write(self, values: np.ndarray, exact: bool = True) -> pd.Series:
        """The inverse of :meth:`read`. Unless ``exact``, integers and booleans become floats."""
        present = ~np.isnan(values)
        column = pd.Series(self._written(values[present], exact), np.flatnonzero(present))
        if self.kind == "ignore" or self.kind == "category" or self.holds:
            column = column.astype(object)
            is_text = isinstance(self.dtype, pd.StringDtype | pd.CategoricalDtype)
            typed = is_text or (present.all() and exact)
            column = column.reindex(range(len(values)))
            return column.astype(self.dtype) if typed else column.where(present, None)
        return column.reindex(range(len(values)))

    def _typed(self, column: pd.Series) -> np.ndarray | None:
        """The values, unless they are text or other objects."""
        dtype = column.dtype
        if isinstance(dtype, pd.PeriodDtype) or dtype.kind == "M":
            if self.kind != "date":
                return None
            return self.spelling.seconds(_moments(column))
        if dtype.kind == "m" and self.kind != "date":
            return pd.TimedeltaIndex(column).to_numpy() / np.timedelta64(1, "s")
        if dtype.kind in "biuf":
            is_plain = isinstance(dtype, np.dtype)
            return self._from_numbers(
                column.to_numpy() if is_plain else column.to_numpy(float, na_value=np.nan)
            )
        if dtype.kind == "O" and pd.api.types.infer_dtype(column) in _NUMBERS:
            return self._from_numbers(column.to_numpy(float, na_value=np.nan))
        return None

    def _from_numbers(self, values: np.ndarray) -> np.ndarray:
        if self.kind == "number":
            return self.spelling.in_training_units(values)
        codes, numbers = pd.factorize(values)  # as a date, 20210304 has a reading and 44259 none
        return np.append(self.spelling.read(_texts(numbers)), np.nan)[codes]

    def _written(self, values: np.ndarray, exact: bool) -> Any:
        dtype = self.dtype
        if self.kind == "ignore":
            return np.full(len(values), None)
        if self.kind == "category" or self.holds == "string":
            return pd.array(self.spelling.write(values), object)
        if self.kind == "date":
            if dtype.kind in "iuf":
                return np.array(self.spelling.write(values)).astype(float).astype(dtype)
            moments = self.spelling.moments(values, dtype)
            if isinstance(dtype, pd.PeriodDtype):
                return moments.to_period(dtype.freq)
            return moments.date if self.holds == "date" else moments
        if self.kind == "duration":
            if self.holds == "time":
                return pd.to_datetime(values.clip(0, 86_399.999_999), unit="s").time
            return pd.to_timedelta(values, "s").astype(dtype if dtype.kind == "m" else "m8[us]")
        if self.holds in ("integer", "boolean") and exact:
            return values.round().astype(bool if self.holds == "boolean" else np.int64)
        if dtype.kind not in "biuf" or (dtype.kind != "f" and not exact):
            return values
        bare = getattr(dtype, "numpy_dtype", dtype)
        if dtype.kind == "b":
            return pd.array(values > 0.5).astype(dtype)
        limits = np.finfo(bare) if dtype.kind == "f" else np.iinfo(bare)
        values = values.clip(float(limits.min), np.nextafter(float(limits.max) + 0.5, 0))
        return pd.array((values if dtype.kind == "f" else values.round()).astype(bare)).astype(
            dtype
        )


def infer_column(name: Any, column: pd.Series, given: str | None) -> Column:
    """The kind that the user has ``given``, or else the one that the values show."""
    dtype = column.dtype
    holds = pd.api.types.infer_dtype(column) if dtype.kind in "OUS" else ""
    holds = "" if isinstance(dtype, pd.PeriodDtype) else holds
    blank = Column(name, dtype=dtype, holds=holds)
    if given == "ignore":
        return blank._replace(kind="ignore", why_ignored="kinds says so")
    if dtype.kind == "c":
        raise Unreadable(column.iloc[0], "is complex", "Pass its two parts as two columns")
    kind = _kind_of_type(dtype, holds) if given is None else _kind_given(given)
    is_text = holds not in ("", *_NUMBERS, "date", "datetime", "timedelta", "time")
    if kind == "number" and not is_text and dtype.kind not in "mM":
        if given is None and _IDENTIFIER.fullmatch(str(name)) and _all_differ_and_are_whole(column):
            return blank._replace(kind="ignore", why_ignored="identifier")
        return blank
    if kind == "date" and (dtype.kind == "M" or isinstance(dtype, pd.PeriodDtype)):
        return blank._replace(kind=kind, spelling=Calendar().aligned(_moments(column)))
    if kind == "duration" and dtype.kind == "m":
        return blank._replace(kind=kind, spelling=Durations())
    codes, values = distinct(column)
    counts = np.bincount(codes + 1, minlength=len(values) + 1)[1:]
    kind = kind or _kind_of_text(name, values, counts)
    if kind == "category":
        if given is None and _are_identifiers(counts):
            return blank._replace(kind="ignore", why_ignored="identifier")
        return blank._replace(kind=kind, spelling=Categories.of(values, counts))
    texts = _texts(values if kind != "number" else [v for v in values if not _is_number(v)])
    spelling = _spelling(kind, given).learn(texts)
    if kind == "date" and (parsed := spelling.parse(texts)):
        spelling = spelling.aligned(max((moments for _, moments in parsed), key=len))
    return blank._replace(kind=kind, spelling=spelling, holds="string" if is_text else holds)


def _kind_given(given: str) -> str:
    return "date" if "%" in given else given if given in KINDS[:4] else "number"


def _kind_of_type(dtype: Any, holds: str) -> str | None:
    """``None`` for text, whose values must decide."""
    if isinstance(dtype, pd.CategoricalDtype):
        return "category"
    if dtype.kind == "M" or isinstance(dtype, pd.PeriodDtype) or holds in ("date", "datetime"):
        return "date"
    if dtype.kind == "m" or holds in ("timedelta", "time"):
        return "duration"
    return "number" if dtype.kind in "biuf" or holds in _NUMBERS else None


def _kind_of_text(name: Any, values: np.ndarray, counts: np.ndarray) -> str:
    surveyed = _texts(values[:: 1 + len(values) // _SURVEYED])
    if numerals.is_yes_or_no(surveyed):
        return "number"
    if not (texts := [text for text in surveyed if not is_marker(text)]):
        return "category"
    counted = {"date": dates.count_dates(texts)}
    if counted["date"] < len(texts) and _are_codes(name, texts, counts):
        return "category"
    counted |= {"number": numerals.count_numerals(texts), "duration": dates.count_durations(texts)}
    kind, count = max(counted.items(), key=lambda item: item[1])
    # Reading then names the first of the rest, for the user to decide.
    mostly = 2 * count > len(texts) and (count > FEW_LEVELS or _are_identifiers(counts))
    return kind if count == len(texts) or mostly else "category"


def _are_codes(name: Any, texts: list[str], counts: np.ndarray) -> bool:
    """Digits that count nothing: with leading zeros, a code's name, or one width and repeats."""
    digits = [text.strip() for text in texts if text.strip().isdecimal()]
    if 2 * len(digits) <= len(texts):
        return False
    if _CODE.search(str(name)) or any(len(each) > 1 and each[0] == "0" for each in digits):
        return True
    if _IDENTIFIER.fullmatch(str(name)):
        return True
    is_round = all(each[-1] == "0" for each in digits)
    widths, repeat = {*map(len, digits)}, 2 * len(counts) <= counts.sum()
    return len(widths) == 1 and min(widths) >= 5 and repeat and not is_round


def _are_identifiers(counts: np.ndarray) -> bool:
    return len(counts) >= max(MIN_IDENTIFIERS, 0.9 * counts.sum()) and counts.max() < 3


def _all_differ_and_are_whole(column: pd.Series) -> bool:
    present = column.dropna()
    return len(present) >= MIN_IDENTIFIERS and present.is_unique and (present % 1 == 0).all()


def _spelling(kind: str, given: str | None) -> Any:
    if kind == "date":
        return Calendar(given, is_given=True) if given and "%" in given else Calendar()
    return Durations() if kind == "duration" else Numerals(numerals.MARKS.get(given or "", ""))


def _moments(column: pd.Series) -> pd.DatetimeIndex:
    is_period = isinstance(column.dtype, pd.PeriodDtype)
    return pd.DatetimeIndex(column.dt.to_timestamp() if is_period else column)


def _is_number(value: Any) -> bool:
    return not isinstance(value, str | dt.timedelta | np.timedelta64) and hasattr(
        value, "__float__"
    )


def _texts(values: Any) -> np.ndarray:
    return np.fromiter(map(plain, map(as_text, values)), object, len(values))
