"""Lengths of time and times of day, as text."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from pyroflow.tables.text import Unreadable, layouts, tidy

_CLOCK = re.compile(r"(\d\d?)(:[\d:.]+) ?([ap])m", re.IGNORECASE)
_DURATION = re.compile(r"(-?\d+ days?,? )?\+?\d+:[0-5]\d(:[0-5]\d(\.\d+)?)?")


class Durations(NamedTuple):
    """Lengths of time, or times of day."""

    has_seconds: bool = True

    @property
    def example(self) -> str:
        return self.write(np.array([45296.0]))[0]

    def learn(self, texts: np.ndarray) -> "Durations":
        return Durations(any(texts[at[0]].count(":") > 1 for at in layouts(texts)))

    def read(self, texts: np.ndarray) -> np.ndarray:
        values = np.full(len(texts), np.nan)
        for positions in layouts(texts):
            given = [_on_24_hours(text) for text in texts[positions]]
            if not (parts := _DURATION.fullmatch(given[0])):
                fault, remedy = "is no duration", "Write it as hours:minutes:seconds"
                raise Unreadable(texts[positions[0]], fault, remedy, "category")
            given = [text + ":00" * (not parts[2]) for text in given]
            values[positions] = pd.to_timedelta(given).to_numpy() / np.timedelta64(1, "s")
        return values

    def write(self, seconds: np.ndarray) -> list[str]:
        texts = []
        for length in pd.to_timedelta(seconds.round(6), "s"):
            days, clock = re.split(r" days \+?", str(length))
            whole = f"{24 * int(days) + int(clock[:2]):02d}{clock[2:]}"
            texts.append(str(length) if int(days) < 0 else whole)
        return [text if self.has_seconds else text.rpartition(":")[0] for text in texts]


def count_durations(texts: list[str]) -> int:
    return sum(bool(_DURATION.fullmatch(_on_24_hours(text))) for text in texts)


def _on_24_hours(text: str) -> str:
    if not (parts := _CLOCK.fullmatch(text := tidy(text))):
        return text
    return f"{int(parts[1]) % 12 + 12 * (parts[3] in 'pP')}{parts[2]}"
