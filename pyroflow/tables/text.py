"""What the readers of text share: gap markers, folded spellings, and layouts."""

import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

# Among numbers and dates these are gaps. Among categories, NA may be Namibia.
WORDS_FOR_GAPS = {"none", "missing", "unknown"}
MARKERS = {"", "-", "--", "---", "\N{EN DASH}", "\N{EM DASH}", ".", "..", "...", "?", "\\n"}
MARKERS |= {"na", "n/a", "n.a.", "nan", "nat", "null", "nil", "<na>", "(blank)", *WORDS_FOR_GAPS}
MARKERS |= {"#n/a", "#na", "#div/0!", "#value!", "#num!", "#ref!", "#null!", "#name?"}

_ANY_DIGIT = str.maketrans("123456789", "000000000")
_INVISIBLE = dict.fromkeys([0xFEFF, 0x200B, 0x200E, 0x200F, 0xAD])
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}


class Unreadable(ValueError):
    """A value has no reading, or two.

    Args:
        value: The one at fault.
        fault: Goes on from "which".
        remedy: What to do to the column.
        kinds: Entries of ``kinds=`` that would settle it in ``fit``.
        rule: What the column must hold, if the value is nothing of the kind.
    """

    def __init__(self, value: Any, fault: str, remedy: str, *kinds: str, rule: str = "") -> None:
        start = f"must hold {rule}, but holds" if rule else "holds"
        super().__init__(f"{start} {value!r}, which {fault}. {remedy}")
        self.kinds = kinds


def plain(text: str) -> str:
    """Without invisible characters, full-width forms, or accents as characters of their own."""
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", text).translate(_INVISIBLE).translate(_FULL_WIDTH)


def tidy(text: str) -> str:
    """Also without stray spaces: all that cannot have been meant to tell two labels apart."""
    return " ".join(plain(text).split())


def fold(text: str) -> str:
    """Also without letter case, Unicode's variant forms, and a code's leading zeros."""
    text = unicodedata.normalize("NFKC", tidy(text)).casefold()
    return text.lstrip("0") or "0" if text.isdecimal() else text


def is_marker(text: str) -> bool:
    return tidy(text).casefold() in MARKERS


def as_text(value: Any) -> str:
    # A gap turns a column of whole numbers into floats, which must stay the same categories.
    return str(int(value) if isinstance(value, float | np.floating) and value % 1 == 0 else value)


def as_texts(values: Any) -> np.ndarray:
    return np.fromiter(map(plain, map(as_text, values)), object, len(values))


def is_number(value: Any) -> bool:
    return isinstance(value, Real | Decimal | np.bool_) and not isinstance(value, np.timedelta64)


def distinct(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Each row's position among the column's different values, -1 for a gap; and those values."""
    try:
        codes, values = column.factorize()
    except TypeError:  # lists and dicts have no hash
        codes, values = column.map(str, na_action="ignore").factorize()
    return codes, np.asarray(values.astype(object))


def layouts(texts: np.ndarray) -> Iterator[np.ndarray]:
    """Positions of the texts that differ only in their digits, less the gap markers."""
    seen: dict[str, int] = {}
    found = (seen.setdefault(text.translate(_ANY_DIGIT), len(seen)) for text in texts)
    codes = np.fromiter(found, np.int32, len(texts))
    groups = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1])
    return (group for group in groups if len(group) and not is_marker(texts[group[0]]))
