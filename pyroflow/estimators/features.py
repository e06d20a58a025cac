"""X as the estimators' networks take it, made from a table as read a block at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyroflow.core.rows import blocks, collect
from pyroflow.nn.standardizer import MAX_ROWS, RobustStandardizer, Standardizer
from pyroflow.tables.outliers import ordinary_range
from pyroflow.tables.schema import Matrix, Schema

BLOCK_ENTRIES = 2**22
MAX_HELD_ENTRIES = 2**26  # past this, training converts each batch as it needs it
DONORS = 16
FEW_CATEGORIES = 63  # of a column, for a model with a dense layer or a Gaussian over all features
HALF_TRUSTED = 10  # training rows with a gap, or with rare categories, in one column
USUAL_UNSEEN_RATE = 0.01  # where new categories come this often, one is half as strange
_LEVELS = (np.arange(DONORS) + 0.5) / DONORS
_LIMIT = 1e4  # standard deviations; nothing further is any stranger, and squares stay finite


class Batch(NamedTuple):
    """Some rows' features ``x``, and equally likely ways to complete what those leave in doubt."""

    positions: np.ndarray
    x: Tensor
    completions: list[Tensor]


class Inputs:
    """Base of the converters. ``shape`` is that of one converted row."""

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def size(self) -> int:
        """The entries of a row, before or after."""
        return math.prod(self.shape)

    def __call__(self, rows: np.ndarray) -> Tensor:
        raise NotImplementedError

    def surprise(self, rows: np.ndarray) -> np.ndarray:
        """From 0 to 1: what is strange about each row, but lost in its features."""
        return np.zeros(len(rows))

    def blocks(self, rows: int, most: int = 2**16) -> Iterator[slice]:
        return blocks(rows, min(most, BLOCK_ENTRIES // self.size))

    def over_rows(self, matrix: Matrix, work: Callable[[Batch], Any], most: int) -> list[Any]:
        """``work`` on batches of about ``most`` completions, with its tensors joined in order."""
        results: list[np.ndarray] = []
        positions = np.arange(len(matrix))
        for part in self.blocks(len(matrix), most):
            for batch in self._batches(positions[part], matrix[part], most):
                found = [tensor.numpy() for tensor in work(batch)]
                results = results or [np.empty((len(matrix), *a.shape[1:]), a.dtype) for a in found]
                for result, block in zip(results, found, strict=True):
                    result[batch.positions] = block
        return results

    def _batches(self, positions: np.ndarray, rows: np.ndarray, most: int) -> Iterator[Batch]:
        yield Batch(positions, x := self(rows), [x])


class Converted:
    """The rows of ``matrix`` by position, converted at once if they are few."""

    def __init__(self, inputs: Inputs, matrix: Matrix) -> None:
        self.inputs, self.matrix, self.held = inputs, matrix, None
        if len(self) * inputs.size <= MAX_HELD_ENTRIES:
            parts = ([self[part]] for part in inputs.blocks(len(self)))
            (self.held,) = collect(parts, len(self))

    def __len__(self) -> int:
        return len(self.matrix)

    def __getitem__(self, index: Any) -> Tensor:
        if self.held is not None:
            return self.held[index]
        return self.inputs(self.matrix[index.numpy() if isinstance(index, Tensor) else index])


@dataclass(eq=False)
class Images(Inputs):
    """Images ``(n, channels, height, width)``, with each channel standardised."""

    image_shape: tuple[int, ...]
    units: Standardizer

    @classmethod
    def of(cls, matrix: Matrix) -> "Images":
        shape = matrix.shape[1:]
        sample = _whole_images(matrix[_sample(len(matrix), math.prod(shape))])
        return cls(shape, Standardizer(shape[0], 1, 1).double().observe(sample))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.image_shape

    def __call__(self, rows: np.ndarray) -> Tensor:
        if rows.shape[1:] != self.shape:
            raise ValueError(f"X has shape {rows.shape}. Pass images of shape {self.shape}.")
        return self.units(_whole_images(rows)).clamp(-_LIMIT, _LIMIT).float()


def _whole_images(rows: np.ndarray) -> Tensor:
    if not (images := torch.from_numpy(rows)).isfinite().all():
        raise ValueError("X holds NaN or infinity, but images must be whole. Fill them in.")
    return images


class OneHot(NamedTuple):
    """A column of categories. The arrays run over its labels, then an unseen one, then a gap.

    Attributes:
        slots: The feature that each sets; -1 for none.
        trust: How far training can vouch for that feature.
        surprise: How strange an unseen label is.
    """

    slots: np.ndarray
    trust: np.ndarray
    surprise: float


class Scaling(NamedTuple):
    """Standardises some ``columns``, with heavy ``tails`` drawn in.

    Columns with such tails also come in any ``linear_units``, so that trends can be followed.
    """

    columns: list[int]
    tails: RobustStandardizer
    units: Standardizer
    linear_units: Standardizer | None

    @classmethod
    def of(cls, columns: list[int], sample: Tensor, extent: Tensor) -> "Scaling":
        tails = RobustStandardizer.of(sample)
        # Mostly-zero columns are like bits: scaled up, only the rare ones would count.
        rare = (sample == tails.loc).double().mean(0) > 0.9
        tails.spread = extent.where(rare, tails.spread)
        tails.heavy &= ~rare
        units = Standardizer(len(rare), only=~rare).double().observe(tails(sample))
        return cls(columns, tails, units, Standardizer(len(rare)).double().observe(sample))

    def __call__(self, x: Tensor) -> Tensor:
        given = x[:, self.columns]
        x[:, self.columns] = self.units(self.tails(given))
        if self.linear_units is None:
            return x
        return torch.cat([x, self.linear_units(given)[:, self.tails.heavy]], 1)


@dataclass(eq=False)
class Features(Inputs):
    """A table's numbers with their gaps filled, flags for those gaps, and categories as 0/1.

    What a network learns of a gap or a rare category is trusted by degrees, as more training rows
    show it. The rest of the weight goes to completions by the values of other rows, the donors.

    Attributes:
        values: The positions of the columns of numbers that vary.
        fills: What stands in their gaps.
        limits: What they are clipped to.
        flags: The positions of the columns whose gaps get a feature.
        categories: By position.
        constants: By position, the one value of a column that had no other.
        gap_trust: For each column.
        sources: For each feature before any scaling, the position of its column.
        scaled: Whether the features are standardised, and in float32.
        donors: Their features.
    """

    values: np.ndarray
    fills: np.ndarray
    limits: tuple[np.ndarray, np.ndarray]
    flags: np.ndarray
    categories: dict[int, OneHot]
    constants: dict[int, float]
    gap_trust: np.ndarray
    sources: np.ndarray
    scaled: bool
    scaling: Scaling | None = None
    donors: Any = None

    @classmethod
    def of(
        cls, schema: Schema, matrix: Matrix, *, scaled: bool, most_categories: int = 999
    ) -> "Features":
        """For training rows. Up to ``most_categories`` labels of a column get a feature each."""
        columns = dict(enumerate(schema.columns))
        numeric = {at: c for at, c in columns.items() if c.kind not in ("category", "ignore")}
        gap_trust = _trust(np.array([column.gaps for column in schema.columns]))
        values = np.array([at for at, c in numeric.items() if c.low < c.high], int)
        flags = np.array([at for at in numeric if gap_trust[at] > _LEVELS[0]], int)
        constants = {at: c.low for at, c in numeric.items() if c.low == c.high}
        sources, categories = [*values, *flags], {}
        for at, column in columns.items():
            if column.kind == "category":
                categories[at] = hot = _one_hot(column, len(sources), most_categories)
                sources += [at] * max(0, hot.slots.max() + 1 - len(sources))
        sample = matrix[_sample(len(matrix), max(len(sources), len(columns)))]
        ranges = np.reshape([(numeric[at].low, numeric[at].high) for at in values], (-1, 2)).T
        numbers = np.ma.masked_invalid(sample[:, values])
        fills = np.ma.median(numbers, 0).filled(ranges[0])
        limits = ordinary_range(np.vstack([numbers.filled(fills), ranges]))
        parts = flags, categories, constants, gap_trust
        # A network needs one input, if only of zeros.
        features = cls(values, fills, limits, *parts, np.array(sources or [0]), scaled)
        if scaled:
            features.scaling = features._scaling(sample, *ranges.clip(*limits))
        features.donors = features(sample[np.linspace(0, len(sample) - 1, DONORS).astype(int)])
        return features

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self._all_sources),)

    @property
    def size(self) -> int:
        return max(len(self.sources), len(self.gap_trust))

    @property
    def continuous(self) -> list[int]:
        """The features that are neither bits nor one-hot."""
        return [] if self.scaling is None else self.scaling.columns

    @property
    def clipped(self) -> dict[int, tuple[float, float]]:
        """By position, the limits of the columns that had remote values."""
        columns = zip(self.values, *np.broadcast_arrays(*self.limits, self.values)[:2], strict=True)
        return {int(at): (low, high) for at, low, high in columns if np.isfinite(high)}

    @property
    def _all_sources(self) -> np.ndarray:
        if self.scaling is None or self.scaling.linear_units is None:
            return self.sources
        linear = self.sources[self.continuous][self.scaling.tails.heavy.numpy()]
        return np.concatenate([self.sources, linear])

    def _scaling(self, sample: np.ndarray, low: np.ndarray, high: np.ndarray) -> Scaling | None:
        values = self._expanded(sample)[:, : len(self.values)]
        are_bits = (low == 0) & (high == 1) & ((values % 1 == 0) | (values == self.fills)).all(0)
        if not (columns := np.flatnonzero(~are_bits).tolist()):
            return None
        return Scaling.of(columns, *map(torch.tensor, (values[:, columns], (high - low)[columns])))

    def __call__(self, rows: np.ndarray) -> Tensor:
        return self._features(rows, self.trust(rows))

    def trust(self, rows: np.ndarray) -> np.ndarray | None:
        """From 0 to 1 for each feature of each row, or ``None`` if nothing is in doubt."""
        if not ((gaps := np.isnan(rows)).any() or self.categories):
            return None
        trust = np.where(gaps, self.gap_trust, 1.0)
        for at, hot in self.categories.items():
            trust[:, at] = hot.trust[_states(rows[:, at])]
        return None if trust.min() > _LEVELS[-1] else trust[:, self._all_sources]

    def surprise(self, rows: np.ndarray) -> np.ndarray:
        """A constant that has changed, or an unseen category."""
        found = np.zeros(len(rows))
        if self.constants:
            given, usual = rows[:, [*self.constants]], [*self.constants.values()]
            found += (~np.isclose(given, usual, 1e-6, 0) & ~np.isnan(given)).any(1)
        for at, hot in self.categories.items():
            found = np.maximum(found, hot.surprise * (rows[:, at] == len(hot.slots) - 2))
        return found

    def meaning(self, schema: Schema) -> Any:
        """Equal for two converters if their features mean the same, up to scaling and order."""
        labels = {
            at: {text for text, place in spelling.folded.items() if 0 <= place < spelling.common}
            for at in self.categories
            if (spelling := schema.columns[at].spelling).common > 1
        }
        return schema.names, [*self.values], [*self.flags], self.continuous, labels

    def _expanded(self, rows: np.ndarray) -> np.ndarray:
        count, flags = len(self.values), len(self.flags)
        x = np.zeros((len(rows), len(self.sources)))
        numbers = rows if count == rows.shape[1] else rows[:, self.values]
        x[:, :count] = np.where(np.isnan(numbers), self.fills, numbers).clip(*self.limits)
        x[:, count : count + flags] = np.isnan(rows[:, self.flags])
        for at, hot in self.categories.items():
            slots = hot.slots[_states(rows[:, at])]
            x[slots >= 0, slots[slots >= 0]] = 1
        return x

    def _features(self, rows: np.ndarray, trust: np.ndarray | None) -> Tensor:
        x = torch.from_numpy(self._expanded(rows))
        if not self.scaled:
            return x
        x = (x if self.scaling is None else self.scaling(x)).clamp_(-_LIMIT, _LIMIT).float()
        return x if trust is None else x.masked_fill_(torch.from_numpy(trust < _LEVELS[0]), 0)

    def _batches(self, positions: np.ndarray, rows: np.ndarray, most: int) -> Iterator[Batch]:
        x = self._features(rows, trust := self.trust(rows))
        if trust is None:
            yield Batch(positions, x, [x])
            return
        doubtful = trust.min(1) < _LEVELS[-1]
        chosen = np.flatnonzero(doubtful)
        for part in blocks(len(chosen), max(1, most // 4)) if len(chosen) else ():
            at = chosen[part]
            kept = (torch.from_numpy(trust[at] > level) for level in _LEVELS)
            yield Batch(positions[at], x[at], [*map(x[at].where, kept, self.donors)])
        if not doubtful.all():
            yield Batch(positions[~doubtful], x[~doubtful], [x[~doubtful]])


def _trust(rows: Any) -> Any:
    """It rises smoothly with the training rows, so that no one row decides."""
    return rows**2 / (rows**2 + HALF_TRUSTED**2)


def _one_hot(column: Any, start: int, most: int) -> OneHot:
    categories = column.spelling
    common, count = min(categories.common, most), len(categories.labels)
    rare, gap = _trust(categories.counts[common:].sum()), _trust(column.gaps)
    has_rare, has_gap = rare > _LEVELS[0], gap > _LEVELS[0]
    slots = np.full(count + 2, -1)
    if common + has_rare + has_gap > 1:
        slots[:common] = start + np.arange(common)
        slots[common:-1] = start + common if has_rare else -1
        slots[-1] = start + common + has_rare if has_gap else -1
    trust = np.r_[np.ones(common), np.full(count + 1 - common, rare), gap]
    return OneHot(slots, trust, 1 / (1 + (categories.unseen_rate / USUAL_UNSEEN_RATE) ** 2))


def _states(positions: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(positions), -1, positions).astype(int)


def _sample(rows: int, size: int) -> np.ndarray:
    """Random positions, as many as a block holds."""
    return torch.randperm(rows)[: min(MAX_ROWS, max(200, BLOCK_ENTRIES // size))].numpy()
