"""Dates as seconds, from pandas' types or from text."""

import datetime as dt
import functools
import re
from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from pyroflow.tables.text import Unreadable, layouts

_guess = functools.lru_cache(1024)(guess_datetime_format)
_SECOND = np.timedelta64(1, "s")
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)(?![a-z])"
)
_WEEKDAY = r"(?i:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_NUMERIC = re.compile(r"(?<![\d:./-])(\d\d?)([-/.] ?)(\d\d?)\2(\d{4}|\d\d)(?![\d/-]|\.\d)")
_SHORT_YEAR = re.compile(
    rf"^(\d\d?(?:([-/.])\d\d?\2|[-/. ]?{_MONTH}[-/. ]?)|{_MONTH} \d\d?, )(\d\d)(?![\d:,]| \d{{4}})",
    re.IGNORECASE,
)
_LONG_YEAR = re.compile(
    r"\d{4}([-/.])\d\d?\1\d\d?(?!\d).*|[12]\d{3}(?:[-/]\d\d|-?Q[1-4])|\d\d?/[12]\d{3}"
    r"|(?:19|20)\d{6}(?:T.*)?"
    rf"|{_WEEKDAY}(?:\d\d?\w{{0,2}}\W*)?{_MONTH}\W*(?:\d\d?\w*\W+)?(?:[\d:]{{8}} )?\d{{4}}"
    r"(?:\W*(?:at )?\d\d?:.*)?",
    re.IGNORECASE,
)
_RESPELLINGS = (
    (re.compile(r"^(\d{4})年(\d\d?)月(\d\d?)日"), r"\1-\2-\3"),
    (re.compile(r"^(Q[1-4])[ -](\d{4})$|^(\d{4}) (Q[1-4])$"), r"\2\3\1\4"),
    (re.compile(r"(?:GMT|UTC)([-+])(\d)$"), r"\g<1>0\2:00"),  # pandas would turn the sign round
    (re.compile(r"(?:GMT|UTC)([-+]\d\d)"), r"\1"),
)
_LOCAL_ZONE = re.compile(r":.* (?!UTC|GMT|[AP]M)[A-Z]{2,5}$")  # CST is in China and in Chicago
_ISO = re.compile(r"\d{4}-\d\d-\d\d[ T\d:.]*")
_YEARS_1_TO_9999 = -62_135_510_400, 253_402_214_400
_DOUBTFUL_YEARS = range(2040, 2069)  # what two digits are taken for, and as likely a century less


class Calendar(NamedTuple):
    """How the training rows gave a date.

    Attributes:
        format: That of their text, for ``strftime``.
        is_given: Whether the user gave the format.
        zone: Their time zone, which later dates with none are taken to be in.
        clock: The zone whose wall clock is read: their own for midnights, to keep them a day apart.
        origin: The second that reads as 0. It is not 1970 where nanoseconds would be lost.
        unit: ``"M"`` or ``"Y"`` if all are the starts of months or years, or their ends.
        at_end: Whether they are the ends.
        first_year: The earliest of them.
    """

    format: str = ""
    is_given: bool = False
    zone: str = "UTC"
    clock: str = "UTC"
    origin: int = 0
    unit: str = ""
    at_end: bool = False
    first_year: int = 1969

    @property
    def example(self) -> str:
        return self.format

    def learn(self, texts: np.ndarray) -> "Calendar":
        """With the commonest format of these different texts."""
        found = self._formats(texts := _respelled(texts))
        formats = {form: len(at) for form, at in found.items() if form != "mixed"}
        usual = max(formats, key=lambda form: (_is_ordered(form), formats[form]), default="")
        if (zone := self.zone) == "UTC" and "%z" in usual:
            zone = _zone_name(pd.to_datetime(texts[found[usual][0]], format=usual).tz)
        return self._replace(format=self.format if self.is_given else usual, zone=zone)

    def aligned(self, moments: pd.DatetimeIndex) -> "Calendar":
        """With the zone, origin and unit of the training rows."""
        moments = moments.dropna()
        if moments.tz is not None and self.zone != "UTC":
            moments = moments.tz_convert(self.zone)
        zone = "UTC" if moments.tz is None else _zone_name(moments.tz)
        are_days = bool((moments == moments.normalize()).all())
        first_year = int(np.min(moments.year.to_numpy(), initial=self.first_year))
        found = self._replace(zone=zone, clock=zone if are_days else "UTC", first_year=first_year)
        if len(moments) and np.ptp(seconds := found.seconds(moments)) < 1e4:
            return found._replace(origin=int(seconds.min()))
        for unit, edge in ("Y", "year"), ("M", "month"):
            for side in "start", "end":
                if are_days and getattr(moments, f"is_{edge}_{side}").all():
                    return found._replace(unit=unit, at_end=side == "end")
        return found

    def read(self, texts: np.ndarray) -> np.ndarray:
        """The seconds of these different texts, with NaN for a gap marker."""
        values = np.full(len(texts), np.nan)
        for positions, moments in self.parse(texts):
            values[positions] = self.seconds(moments)
        return values

    def parse(self, texts: np.ndarray) -> list[tuple[np.ndarray, pd.DatetimeIndex]]:
        """For each format among the texts, their positions and their dates."""
        found, texts = [], _respelled(texts)
        for form, positions in self._formats(texts).items():
            given = texts[positions]
            has_zone = "%z" in form.lower() or form == "mixed"
            dayfirst = form == "mixed" and self._day_first(texts, list(layouts(texts)))
            options = {"utc": has_zone, "dayfirst": dayfirst, "cache": False}
            moments = pd.to_datetime(given, format=form, errors="coerce", **options)
            if moments.hasnans and all(map(_ISO.fullmatch, given)):
                with suppress(ValueError):  # pandas 2 reads only the years 1678 to 2261
                    moments = pd.DatetimeIndex(given.astype("M8[us]"))
            if moments.hasnans:
                raise _no_date(given[moments.isna().argmax()])
            if "%y" in form and not self.is_given:
                years = moments.year.to_numpy()
                late = np.isin(years, _DOUBTFUL_YEARS) | (years - 100 >= self.first_year)
                if late.any():
                    fault = "may be in either century"
                    raise Unreadable(given[late.argmax()], fault, "Write the years in full", form)
            found.append((positions, moments))
        return found

    def seconds(self, moments: pd.DatetimeIndex) -> np.ndarray:
        if moments.tz is None and self.zone != self.clock:
            moments = _localised(moments, self.zone)
        if moments.tz is not None:
            moments = moments.tz_convert(self.clock).tz_localize(None)
        return (moments.to_numpy() - np.datetime64(self.origin, "s")) / _SECOND

    def moments(self, seconds: np.ndarray, unit: Any = "us") -> pd.DatetimeIndex:
        """The inverse of :meth:`seconds`, in the training rows' zone and the range of ``unit``."""
        ticks = _SECOND // np.timedelta64(1, unit)
        first, last = (-9.2e9, 9.2e9) if unit == "ns" else _YEARS_1_TO_9999
        whole, part = np.divmod(seconds.clip(first - self.origin, last - self.origin), 1)
        digits = 9 if self.origin else 6  # all that float64 holds
        counts = (whole.astype(np.int64) + self.origin) * ticks
        dates = (counts + (part.round(digits) * ticks).round().astype(np.int64)).view(f"M8[{unit}]")
        if self.unit:
            halfway = np.timedelta64(15 if self.unit == "M" else 182, "D")
            starts = (dates + halfway).astype(f"M8[{self.unit}]").astype(dates.dtype)
            dates = starts - np.timedelta64(int(self.at_end), "D")
        return _localised(pd.DatetimeIndex(dates), self.clock).tz_convert(self.zone)

    def write(self, seconds: np.ndarray) -> list[str]:
        plain = "%Y-%m-%d" if self.unit or not (seconds % 86_400).any() else "%Y-%m-%d %H:%M:%S"
        return list(self.moments(seconds).strftime(self.format or plain))

    def _formats(self, texts: np.ndarray) -> dict[str, np.ndarray]:
        """The texts' positions by format. pandas reads those that it cannot name as "mixed"."""
        found, open_groups = defaultdict(list), []
        for positions in layouts(texts):
            if self.is_given and _follows(texts[positions[0]], self.format):
                found[self.format].append(positions)
            else:
                open_groups.append(positions)
        day_first = self._day_first(texts, open_groups)
        for positions in open_groups:
            if not _is_shaped_like_a_date(text := texts[positions[0]]) or _LOCAL_ZONE.search(text):
                raise _no_date(text)
            found[_format_of(text, day_first)].append(positions)
        return {form: np.concatenate(parts) for form, parts in found.items()}

    def _day_first(self, texts: np.ndarray, groups: list[np.ndarray]) -> bool:
        """Whether 03/04/2021 is in April. Any day past the 12th settles it for all."""
        fields, examples = [], []
        for positions in groups:
            if parts := _NUMERIC.search(texts[positions[0]]):
                start, end = parts.span()
                dates = sorted({text[start:end] for text in texts[positions]})
                fields += [[*map(int, re.findall(r"\d+", date))] for date in dates]
                examples += dates
        if not fields:
            return False
        first, second, last = np.array(fields).T
        may_start_with_year = last.min() > 0 and last.max() <= 31 and second.max() <= 12
        may_start_with_year &= len({*first}) <= len({*last}) and not _is_ordered(self.format)
        if may_start_with_year or (first.max() > 31 and last.max() <= 31):
            form = "%y-%m-%d".replace("-", re.findall(r"\D+", examples[0])[0])
            raise _two_dates(examples[0], "may start with the year or the day", form)
        if first.max() > 12 and second.max() > 12:
            odd = min(first > 12, second > 12, key=np.sum).argmax()
            fault = "has its day and month in another order than the rest"
            raise Unreadable(examples[odd], fault, "Write all of them in one")
        was_day_first = self.format.find("%d") < self.format.find("%m")
        if (settling := np.maximum(first, second) > 12).any():
            is_stray = settling.sum() < max(3, len(first) / 5) and not settling.all()
            if _is_ordered(self.format) and (first.max() > 12) != was_day_first and is_stray:
                fault = "has its day and month in another order than the training rows"
                raise Unreadable(examples[settling.argmax()], fault, "Write all of them in one")
            return bool(first.max() > 12)
        if _is_ordered(self.format) or (first == second).all():
            return was_day_first
        text = examples[(first != second).argmax()]
        raise _two_dates(text, "may have the day or the month first", _format_of(text, False))


def count_dates(texts: list[str]) -> int:
    """How many are dates. A long one that cannot be read counts too, so that it will be named."""
    shaped = [text for text in _respelled(texts) if _is_shaped_like_a_date(text)]
    seasons = (re.fullmatch(r"(\d{4})[-/](\d\d)", text) for text in shaped)
    if all(season and (int(season[1]) + 1) % 100 == int(season[2]) for season in seasons):
        return 0
    short = [text for text in shaped if len(text) <= 10]
    return len(shaped) - int(pd.to_datetime(short, format="mixed", errors="coerce").isna().sum())


def has_dates(dtype: Any) -> bool:
    return dtype.kind == "M" or isinstance(dtype, pd.PeriodDtype)


def as_moments(column: pd.Series) -> pd.DatetimeIndex:
    is_period = isinstance(column.dtype, pd.PeriodDtype)
    return pd.DatetimeIndex(column.dt.to_timestamp() if is_period else column)


def _respelled(texts: Any) -> np.ndarray:
    """In forms that pandas knows."""
    found = np.fromiter(map(str.strip, texts), object, len(texts))
    for pattern, replacement in _RESPELLINGS:
        if any(map(pattern.search, found[:: 1 + len(found) // 1000])):
            found[:] = [pattern.sub(replacement, text) for text in found]
    return found


def _is_shaped_like_a_date(text: str) -> bool:
    """It needs a year. pandas would also take "May" and "10:30", and fill in the rest."""
    is_numeric = re.match(_WEEKDAY + _NUMERIC.pattern, text)
    return bool(is_numeric or _SHORT_YEAR.match(text) or _LONG_YEAR.fullmatch(text))


def _format_of(text: str, day_first: bool) -> str:
    """pandas names it from a text with a long year, a morning hour and a month such as "Mar"."""
    plain = re.sub(r"\d\d?(:[\d:.]+ ?)[ap]m\b", r"1\1AM", text, flags=re.IGNORECASE)
    plain = re.sub(_MONTH, lambda m: m[0].title().replace("May", "Mar"), plain, flags=re.IGNORECASE)
    plain, is_short = _SHORT_YEAR.subn(r"\g<1>20\3", plain)
    # A day past the 12th tells pandas the order.
    order = r"23\g<2>11\2\4" if day_first else r"11\g<2>23\2\4"
    plain, is_numeric = _NUMERIC.subn(order, plain)
    form = _guess(plain, dayfirst=day_first and bool(is_numeric))
    if form is None and re.fullmatch(r"\w+\W\d{4}", plain):  # a month, which pandas knows by a day
        day = "23" + plain[-5]
        form = (_guess(day + plain, dayfirst=True) or "")[3:] or None
    if form is None and is_short:
        raise _no_date(text)
    return (form or "mixed").replace("%Y", "%y" if is_short else "%Y")


def _is_ordered(form: str) -> bool:
    """Whether the format has a day and a month as numbers, ahead of the year."""
    return bool(re.search(r"%[dm]\W+%[dm]\W+%[yY]", form))


def _follows(text: str, form: str) -> bool:
    return not pd.isna(pd.to_datetime(text, format=form, errors="coerce", utc=True))


def _localised(moments: pd.DatetimeIndex, zone: str) -> pd.DatetimeIndex:
    """The hour that a change of clocks repeats is taken for the later one."""
    later = np.zeros(len(moments), bool)
    return moments.tz_localize(zone, ambiguous=later, nonexistent="shift_forward")


def _zone_name(zone: dt.tzinfo) -> str:
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    offset = zone.utcoffset(None)
    return name or ("UTC" if offset is None else str(dt.timezone(offset)))


def _no_date(text: str) -> Unreadable:
    remedy = "Correct it, or make it a gap"
    return Unreadable(text, "is not one", remedy, "category", "ignore", rule="dates")


def _two_dates(text: str, fault: str, form: str) -> Unreadable:
    forms = form, _format_of(text, True)
    return Unreadable(text, fault, "Convert the column with pd.to_datetime", *forms)
