"""Labels, and the spellings that stand for each."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from pyroflow.tables.text import Unreadable, as_text, fold, tidy

MIN_ROWS = 3  # for a category to be learned apart from the other rare ones
_AMBIGUOUS = -1


class Categories(NamedTuple):
    """A value reads as its label's position, or if it is unseen, as the number of labels.

    Attributes:
        labels: The commonest first.
        counts: Their rows in training.
        common: How many of them have rows enough to be learned apart.
        positions: By text: as it stood in training, and tidied.
        folded: By folded text, which stands for no label if training told two of them apart.
    """

    labels: list[Any]
    counts: np.ndarray
    common: int
    positions: dict[str, int]
    folded: dict[str, int]

    @classmethod
    def of(cls, values: np.ndarray, counts: np.ndarray) -> "Categories":
        """From a column's different values, and the rows of each."""
        texts = [as_text(value) for value in values]
        names, totals = [*map(tidy, texts)], Counter[str]()
        labels: dict[str, Any] = {}
        for place in np.argsort(-counts, kind="stable"):  # the usual spelling is the label
            if name := names[place]:
                totals[name] += int(counts[place])
                labels.setdefault(name, values[place])
        ranked = sorted(totals, key=lambda name: (-totals[name], fold(name), name))
        positions = {name: place for place, name in enumerate(ranked)}
        positions |= {text: positions[n] for text, n in zip(texts, names, strict=True) if n}
        rows = np.array([totals[name] for name in ranked], np.int64)
        enough = max(2, min(MIN_ROWS, rows.max(initial=0)))
        common = min(int((rows >= enough).sum()), max(63, min(int(rows.sum()) // 5, 999)))
        return cls([labels[name] for name in ranked], rows, common, positions, folded(positions))

    @property
    def unseen_rate(self) -> float:
        """The Good-Turing estimate of the chance that a new row has a new label."""
        return float((self.counts == 1).sum() / max(1, self.counts.sum()))

    @property
    def example(self) -> str:
        alike = [name for name, place in self.folded.items() if place == _AMBIGUOUS]
        apart = f"; the spellings of {alike[0]!r} are kept apart" if alike else ""
        rare = len(self.labels) - self.common
        return f"{len(self.labels)} labels" + f", {rare} of them pooled" * bool(rare) + apart

    def read(self, values: np.ndarray) -> np.ndarray:
        """The positions of these different values, with NaN for a blank."""
        return np.fromiter(map(self._position, map(as_text, values)), float, len(values))

    def write(self, positions: np.ndarray) -> list[Any]:
        return [self.labels[place] for place in positions.astype(int)]

    def _position(self, text: str) -> float:
        for spelling in text, tidy(text):
            if spelling in self.positions:
                return self.positions[spelling]
        if not spelling:
            return np.nan
        if (position := self.folded.get(_key(text), len(self.labels))) == _AMBIGUOUS:
            alike = sorted({tidy(name) for name in self.positions if _key(name) == _key(text)})
            raise Unreadable(text, f"may be any of {alike}", "Spell it as one of those")
        return position


def folded(positions: dict[str, int]) -> dict[str, int]:
    found: dict[str, int] = {}
    for text, position in positions.items():
        if found.setdefault(_key(text), position) != position:
            found[_key(text)] = _AMBIGUOUS
    return found


def _key(text: str) -> str:
    return {"true": "yes", "false": "no"}.get(name := fold(text), name)
