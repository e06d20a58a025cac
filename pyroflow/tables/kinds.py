"""Which kind a column is, from its dtype, its name and its text."""

import re
from typing import Any

import numpy as np
import pandas as pd

from pyroflow.tables import dates, numerals, supports
from pyroflow.tables.categories import Categories
from pyroflow.tables.columns import NUMBERS, Column
from pyroflow.tables.dates import Calendar, as_moments, has_dates
from pyroflow.tables.durations import Durations, count_durations
from pyroflow.tables.numerals import Numerals
from pyroflow.tables.text import Unreadable, as_texts, distinct, is_marker, is_number

KINDS = "number", "category", "date", "duration", "ignore", *numerals.MARKS, *supports.CHOICES
FEW_LEVELS = 10  # so few numbers beside other text, as in 1, 2 and "3+", are categories
MIN_IDENTIFIERS = 5
_SURVEYED = 300
_OBJECTS = *NUMBERS, "date", "datetime", "datetime64", "timedelta", "timedelta64", "time"
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?id|index|row|rownames|unnamed: \d+)|.*[a-z]I[dD]")
_CODE = re.compile(r"(?i:zip|postal|plz|(code|phone)$)")


def infer_column(name: Any, column: pd.Series, given: str | None) -> Column:
    """The kind that the user has ``given``, or else the one that the values show."""
    dtype, holds = column.dtype, _holds(column)
    blank = Column(name, dtype=dtype, holds=holds)
    if given == "ignore":
        return blank._replace(kind="ignore", why_ignored="kinds says so")
    if dtype.kind == "c":
        raise Unreadable(column.iloc[0], "is complex", "Pass its two parts as two columns")
    kind = _kind_of_type(dtype, holds) if given is None else _kind_given(given)
    if kind == "number" and holds != "string" and dtype.kind not in "mM":
        if given is None and _IDENTIFIER.fullmatch(str(name)) and _all_differ_and_are_whole(column):
            return blank._replace(kind="ignore", why_ignored="identifier")
        return blank
    if kind == "date" and has_dates(dtype):
        return blank._replace(kind=kind, spelling=Calendar().aligned(as_moments(column)))
    if kind == "duration" and dtype.kind == "m":
        return blank._replace(kind=kind, spelling=Durations())
    codes, values = distinct(column)
    counts = np.bincount(codes + 1, minlength=len(values) + 1)[1:]
    kind = kind or _kind_of_text(name, values, counts)
    if kind == "category":
        if given is None and _are_identifiers(counts):
            return blank._replace(kind="ignore", why_ignored="identifier")
        return blank._replace(kind=kind, spelling=Categories.of(values, counts))
    texts = _spelled(kind, values)
    spelling = _spelling(kind, given).learn(texts)
    if kind == "date" and (parsed := spelling.parse(texts)):
        spelling = spelling.aligned(max((moments for _, moments in parsed), key=len))
    return blank._replace(kind=kind, spelling=spelling)


def spelled_as(column: Column, own: pd.Series) -> Column:
    """``column`` with the dtype and spelling of some later values, and the same readings."""
    column = column._replace(dtype=own.dtype, holds=_holds(own))
    if column.holds != "string":
        return column
    return column._replace(spelling=column.spelling.learn(_spelled(column.kind, distinct(own)[1])))


def _holds(column: pd.Series) -> str:
    """What a column of objects has, gap markers aside. Any other text makes it ``"string"``."""
    if column.dtype.kind not in "OUS" or has_dates(column.dtype):
        return ""
    if (found := pd.api.types.infer_dtype(column)).startswith("mixed"):
        rest = [v for v in distinct(column)[1] if not (isinstance(v, str) and is_marker(v))]
        found = pd.api.types.infer_dtype(rest)
    return found if found in _OBJECTS else "string"


def _spelled(kind: str, values: np.ndarray) -> np.ndarray:
    return as_texts([value for value in values if kind != "number" or not is_number(value)])


def _kind_given(given: str) -> str:
    return "date" if "%" in given else given if given in KINDS[:4] else "number"


def _kind_of_type(dtype: Any, holds: str) -> str | None:
    """``None`` for text, whose values must decide."""
    if isinstance(dtype, pd.CategoricalDtype):
        return "category"
    if has_dates(dtype) or holds.startswith("date"):
        return "date"
    if dtype.kind == "m" or holds.startswith("time"):
        return "duration"
    return "number" if dtype.kind in "biuf" or holds in NUMBERS else None


def _kind_of_text(name: Any, values: np.ndarray, counts: np.ndarray) -> str:
    surveyed = as_texts(values[:: 1 + len(values) // _SURVEYED])
    if numerals.is_yes_or_no(surveyed):
        return "number"
    if not (texts := [text for text in surveyed if not is_marker(text)]):
        return "category"
    counted = {"date": dates.count_dates(texts)}
    if counted["date"] < len(texts) and _are_codes(name, texts, counts, len(texts) < len(surveyed)):
        return "category"
    counted |= {"number": numerals.count_numerals(texts), "duration": count_durations(texts)}
    kind, count = max(counted.items(), key=lambda item: item[1])
    # Reading then names the first of the rest, for the user to decide.
    mostly = 2 * count > len(texts) and (count > FEW_LEVELS or _are_identifiers(counts))
    return kind if count == len(texts) or mostly else "category"


def _are_codes(name: Any, texts: list[str], counts: np.ndarray, has_markers: bool) -> bool:
    """Digits that count nothing. Gap markers would explain why numbers came as text."""
    digits = [text.strip() for text in texts if text.strip().isdecimal()]
    if 2 * len(digits) <= len(texts):
        return False
    if _IDENTIFIER.fullmatch(str(name)) or any(len(each) > 1 and each[0] == "0" for each in digits):
        return True
    if len(widths := {*map(len, digits)}) > 1:
        return False
    is_round, repeat = all(each[-1] == "0" for each in digits), 2 * len(counts) <= counts.sum()
    return bool(_CODE.search(str(name))) or (
        min(widths) >= 5 and repeat and not (is_round or has_markers)
    )


def _are_identifiers(counts: np.ndarray) -> bool:
    return len(counts) >= max(MIN_IDENTIFIERS, 0.9 * counts.sum()) and counts.max() < 3


def _all_differ_and_are_whole(column: pd.Series) -> bool:
    present = column.dropna()
    return len(present) >= MIN_IDENTIFIERS and present.is_unique and (present % 1 == 0).all()


def _spelling(kind: str, given: str | None) -> Any:
    if kind == "date":
        return Calendar(given, is_given=True) if given and "%" in given else Calendar()
    return Durations() if kind == "duration" else Numerals(numerals.MARKS.get(given or "", ""))
