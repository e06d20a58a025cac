"""Numbers as people write them: with separators, currencies and units, or as yes and no."""

import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from pyroflow.tables.text import WORDS_FOR_GAPS, Unreadable, fold, is_marker, layouts, tidy

MARKS = {"decimal point": ".", "decimal comma": ","}
_PAIRS = ("no", "yes"), ("false", "true"), ("n", "y"), ("f", "t")
_TRUTH = {word: float(truth) for pair in _PAIRS for truth, word in enumerate(pair)}
_CURRENCY = r"[A-Z]{0,2}[$€£¥₹₩₽₺₪₫฿₴₦]|USD|EUR|GBP|CHF|JPY|CAD|AUD|INR|CNY|kr\.?"
_UNIT = r"\s?(?:[kcm]?m|[km]?g|m?[lLs]|lbs?|oz|ft|mi|min|h)|\s[^\W\d][\w/]{0,7}"
_SIGN, _SPACE = "[-+\N{MINUS SIGN}\N{EN DASH}]", "\\s'\N{RIGHT SINGLE QUOTATION MARK}"
_NUMERAL = re.compile(
    rf"\s*(?P<sign>{_SIGN}|\()?(?P<before>(?:{_CURRENCY})\s*)?(?P<late>{_SIGN}|\()?"
    rf"(?P<digits>[.,]?\d(?:[\d.,]|[{_SPACE}]\d)*)(?P<power>[eE][-+]?\d+)?(?P<last>-|\))?"
    rf"(?P<after>\s*(?:{_CURRENCY}|%|°[CF]?)|{_UNIT})?\)?\s*"
)
_NOTHING = re.compile(rf"\s*(?:{_CURRENCY})\s*-\s*")  # an accountant's zero
# By decimal mark. Groups of two are India's.
_DIGITS = {
    mark: re.compile(rf"(?:\d*|[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}})(?:[{mark}]\d*)?")
    for mark, group in {".": f"[,{_SPACE}]", ",": f"[.{_SPACE}]"}.items()
}


class _Layout(NamedTuple):
    """Texts that differ only in their digits, and the parts of the least of them."""

    positions: np.ndarray
    parts: Any

    @property
    def unit(self) -> str:
        return _unit(self.parts["before"], self.parts["after"])

    @property
    def marks(self) -> set[str]:
        return _marks(self.parts["digits"])


class Numerals(NamedTuple):
    """How the training rows wrote a number, and what settles later ones that could be read twice.

    Attributes:
        decimal: The decimal mark; empty if they did not show it.
        places: The most decimal places; ``None`` in scientific notation.
        words: Their spellings of no and yes.
        sizes: Their least and greatest absolute value.
    """

    decimal: str = ""
    thousands: str = ""
    places: int | None = None
    before: str = ""
    after: str = ""
    words: tuple[str, ...] = ()
    sizes: tuple[float, ...] = ()

    @property
    def example(self) -> str:
        return " or ".join(self.words) or self.write(np.array([1234.5]))[0]

    def learn(self, texts: np.ndarray) -> "Numerals":
        """With the spelling of these different texts."""
        found, words = self._layouts(texts)
        if not found:
            spelled = {_TRUTH.get(fold(texts[at[0]])): tidy(texts[at[0]]) for at in words}
            pair = spelled.get(0, "no"), spelled.get(1, "yes")
            return self._replace(words=pair) if spelled.keys() - {None} else self
        decimal = self._decimal(found)
        separators = Counter(c for each in found for c in re.findall(r"\D", each.parts["digits"]))
        usual = max(found, key=lambda each: (bool(each.unit), len(each.positions))).parts
        places = max(len(each.parts["digits"].partition(decimal)[2]) for each in found)
        return Numerals(
            decimal if separators.keys() & {".", ","} else self.decimal,
            next((mark for mark, _ in separators.most_common() if mark != decimal), ""),
            None if any(each.parts["power"] for each in found) else places,
            usual["before"] or "",
            usual["after"] or "",
        )

    def read(self, texts: np.ndarray) -> np.ndarray:
        """The values of these different texts, with NaN for a gap marker."""
        values, (found, words) = np.full(len(texts), np.nan), self._layouts(texts)
        for positions in words:
            values[positions] = _TRUTH.get(fold(texts[positions[0]]), 0.0)
        decimal, unit = self._decimal(found), self._common_unit(found)
        for positions, parts in found:
            plain = {
                ord(c): "." if c == decimal else None for c in re.findall(r"\D", parts["digits"])
            }
            (start, end), power = parts.span("digits"), slice(*parts.span("power"))
            numerals = (text[start:end].translate(plain) + text[power] for text in texts[positions])
            signs = {parts[name] for name in ("sign", "late", "last")} - {None, "+"}
            values[positions] = np.fromiter(map(float, numerals), float) * (-1 if signs else 1)
        bare = [each for each in found if not each.unit]
        if unit == "%" and bare:
            self._check_bare_beside_percent(values, bare)
        return self._in_training_units(values, unit)

    def read_numbers(self, values: np.ndarray) -> np.ndarray:
        """Of values that are numbers already."""
        if self.thousands == "." and self.places == 0 and (values % 1 > 0).any():
            fault = "may be a whole number whose point was taken for a decimal one"
            raise Unreadable(float(values[values % 1 > 0][0]), fault, 'Read it with thousands="."')
        return self._in_training_units(values)

    def _in_training_units(self, values: np.ndarray, unit: str = "") -> np.ndarray:
        """12% may be 12 or 0.12. If only training or only these have the sign, sizes decide."""
        if (had_sign := self._is_percent) == (unit == "%") or not self.sizes:
            return values
        if not len(sizes := np.abs(values[np.isfinite(values) & (values != 0)])):
            return values
        low, high = self.sizes
        factors = 1, 100 if had_sign else 0.01
        fitting = [f for f in factors if low / 2 <= f * np.median(sizes) <= 2 * high]
        if len(fitting) == 1:
            return values * fitting[0]
        if (sizes.max() if had_sign else high) > (2 if fitting else 10):  # too large for shares
            return values
        fault = "may be a percentage or a share"
        raise Unreadable(f"{sizes[0]:g}{unit}", fault, "Write it as the training rows do")

    def write(self, values: np.ndarray) -> list[str]:
        if self.words:
            return [self.words[int(value > 0.5)] for value in values]
        form = (
            "{:" + "," * bool(self.thousands) + ("" if self.places is None else f".{self.places}f")
        )
        marks = str.maketrans({",": self.thousands, ".": self.decimal or "."})
        numerals = ((form + "}").format(size).translate(marks) for size in np.abs(values))
        pairs = zip(values, numerals, strict=True)
        return [f"{'-' * int(v < 0)}{self.before}{numeral}{self.after}" for v, numeral in pairs]

    @property
    def _is_percent(self) -> bool:
        return _unit(self.before, self.after) == "%"

    def _layouts(self, texts: np.ndarray) -> tuple[list[_Layout], list[np.ndarray]]:
        """Those of the numerals, and the positions of each spelling of yes or no."""
        found, words = [], []
        for positions in layouts(texts):
            text = texts[positions].min()  # if any has a leading 0, this has
            if parts := _numeral(text):
                found.append(_Layout(positions, parts))
            elif _NOTHING.fullmatch(text) or (
                fold(text) in _TRUTH and max(self.sizes, default=1) <= 1
            ):
                words.append(positions)
            else:
                raise _no_number(text)
        answers = [texts[at[0]] for at in words if fold(texts[at[0]]) in _TRUTH]
        if answers and not self.sizes and any(len(each.parts[0].strip()) > 1 for each in found):
            raise _no_number(answers[0])
        return found, words

    def _decimal(self, found: list[_Layout]) -> str:
        """The decimal mark of a whole column."""
        votes = Counter[str]()
        for each in found:
            votes.update(dict.fromkeys(each.marks, len(each.positions)))
        if fits := {".", ","}.intersection(*(each.marks for each in found)):
            doubtful = [each for each in found if re.search("[.,]", each.parts["digits"])]
            if len(fits) == 1 or not doubtful:
                return max(fits)
            return self.decimal or _likelier_mark(doubtful, found, self.sizes)
        odd = next(each for each in found if votes.most_common()[0][0] not in each.marks)
        raise Unreadable(odd.parts[0], "has another decimal mark than the rest", "Use one for all")

    def _common_unit(self, found: list[_Layout]) -> str:
        own = _unit(self.before, self.after)
        unit = own or next((each.unit for each in found if each.unit), "")
        is_plain = own or not self.sizes or unit == "%" or re.fullmatch(_CURRENCY, unit)
        for each in found:
            if each.unit and (each.unit != unit or not is_plain):
                fault = "is in another unit than the rest"
                raise Unreadable(each.parts[0], fault, "Convert them to one", "category")
        return unit if any(each.unit for each in found) else ""

    def _check_bare_beside_percent(self, values: np.ndarray, bare: list[_Layout]) -> None:
        sizes = np.abs(values[np.concatenate([each.positions for each in bare])])
        if 0 < sizes.max() <= 1:
            fault = "may be a percentage or a share"
            raise Unreadable(f"{sizes.max():g}", fault, "Write all of them with % or none")


def count_numerals(texts: list[str]) -> int:
    """How many of the texts are numbers in one unit, or in any currency."""
    units = (_unit(parts["before"], parts["after"]) for parts in map(_numeral, texts) if parts)
    counts = Counter(re.sub(_CURRENCY, "", unit) for unit in units)
    return counts.pop("", 0) + max(counts.values(), default=0)


def is_yes_or_no(texts: np.ndarray) -> bool:
    """Whether these different texts are both answers and nothing else. N and T are no pair."""
    words = {fold(text) for text in texts if not is_marker(text) or fold(text) in WORDS_FOR_GAPS}
    return words <= {*_TRUTH, "0", "1"} and any(words.issuperset(pair) for pair in _PAIRS)


def _numeral(text: str) -> re.Match[str] | None:
    parts = _NUMERAL.fullmatch(text)
    return (
        parts if parts and _marks(parts["digits"]) and text.count("(") == text.count(")") else None
    )


def _no_number(text: str) -> Unreadable:
    remedy = "Correct it, or make it a gap"
    return Unreadable(text, "is not one", remedy, "category", "ignore", rule="numbers")


def _unit(before: str | None, after: str | None) -> str:
    return tidy((before or "") + (after or ""))


def _marks(digits: str) -> set[str]:
    return {mark for mark, pattern in _DIGITS.items() if pattern.fullmatch(digits)}


def _likelier_mark(doubtful: list[_Layout], found: list[_Layout], sizes: tuple[float, ...]) -> str:
    """For a column in which every separator could be either, as in 1,234."""
    separators = {c for each in doubtful for c in each.parts["digits"] if c in ".,"}
    units = "".join({each.unit for each in found})
    hundreds = sum(len(e.positions) for e in found if re.fullmatch(r"\d{3}", e.parts["digits"]))
    if len(separators) == 1:
        # Beside whole hundreds, three decimals on all the rest and on nothing else are thousands.
        if hundreds >= max(3, 0.05 * sum(len(each.positions) for each in doubtful)):
            return "." if separators == {","} else ","
        is_plain = separators == {"."} and not (hundreds or re.search(_CURRENCY, units))
        if units in ("$", "£") or (is_plain and min(sizes, default=0) < 500):
            return "."
    fault = "may have decimals or thousands"
    raise Unreadable(doubtful[0].parts[0], fault, "Convert the column to numbers", *MARKS)
