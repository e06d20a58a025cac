"""Tables and images to an autoencoder's rows, and back."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyroflow.estimators import tables
from pyroflow.inference.gaussian import MAX_ROWS, Tails
from pyroflow.nn.table import OUTSIDE, Schema

MAX_CELLS = 10_000  # a finer grid counts as continuous
FEW_CELLS = 256
MIN_PILE, MIN_PILE_SHARE = 10, 0.02
_LIMIT = 1e12  # standard deviations; squares stay finite


class _Number(NamedTuple):
    """How one column of numbers is modelled, in its own units."""

    centre: float = 0.0
    scale: float = 1.0
    step: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    heavy: bool = False


class Codec:
    """Learns what each column is from the training rows.

    A *matrix* is float64, in the data's own units and order, with each category as its position
    and NaN for gaps. *Rows* are what the model takes: standardised, and sorted by kind.

    Args:
        X: A DataFrame or a two-dimensional array.
        likelihood: The estimator's.
        pooled: Treat all columns alike, as the pixels of an image.
    """

    def __init__(self, X: Any, likelihood: str, pooled: bool) -> None:
        self.likelihood, self.names = likelihood, list(getattr(X, "columns", range(X.shape[1])))
        self.is_frame, table = isinstance(X, pd.DataFrame), pd.DataFrame(X).infer_objects()
        self.dtypes = list(table.dtypes)
        self.kinds = [
            tables.column_kind(c) if c.notna().any() else "text" for _, c in table.items()
        ]
        if pooled:
            self.kinds = ["number"] * len(self.kinds)
        self.categories = {
            place: _categories(table.iloc[:, place])
            for place, kind in enumerate(self.kinds)
            if kind == "text"
        }
        if self.categories and likelihood != "auto":
            raise ValueError(
                f"Columns {[self.names[c] for c in self.categories]} of X hold no numbers, which "
                f'likelihood="{likelihood}" needs. Drop them, or use "auto".'
            )
        matrix = self.matrix(X)
        numeric = np.array([kind != "text" for kind in self.kinds])
        is_bit = numeric & (likelihood == "bernoulli")
        if likelihood == "auto":
            is_bit = numeric & ((matrix == 0) | (matrix == 1) | np.isnan(matrix)).all(0)
            is_bit &= is_bit.all() or not pooled
        self.numbers, self.bits = np.flatnonzero(numeric & ~is_bit), np.flatnonzero(is_bit)
        self.order = np.concatenate([self.numbers, self.bits, np.flatnonzero(~numeric)])
        if pooled and len(self.numbers):
            found = [self._number(matrix.ravel())] * len(self.numbers)
        else:
            found = [self._number(matrix[:, place]) for place in self.numbers]
        self.units = _Number(*np.array(found, float).reshape(-1, len(_Number._fields)).T)

    def schema(self) -> Schema:
        units = self.units
        edges = (
            torch.tensor((end - units.centre) / units.scale) for end in (units.low, units.high)
        )
        step, dtype = torch.tensor(units.step / units.scale), torch.float32
        levels = [len(known) + 1 for known in self.categories.values()]
        low, high = (edge.to(dtype) for edge in edges)
        return Schema(
            step.to(dtype), low, high, torch.tensor(units.heavy > 0), len(self.bits), levels
        )

    def matrix(self, X: Any) -> np.ndarray:
        if set(self.kinds) == {"number"}:
            return tables.numeric_matrix(X)
        columns = []
        for place, (name, column) in enumerate(pd.DataFrame(X).items()):
            if (known := self.categories.get(place)) is None:
                columns.append(tables.as_numbers(name, tables.parsed(column, self.kinds[place])))
            else:  # rare and unseen categories share the last position
                found = known.index.get_indexer(tables.as_text(column)) % (len(known) + 1)
                columns.append(np.where(column.isna(), np.nan, found))
        return np.array(columns, np.float64).T

    def rows(self, matrix: np.ndarray) -> Tensor:
        self._check(matrix)
        rows = matrix.astype(np.float32) if not len(self.numbers) else np.empty(matrix.shape, "f")
        rest, count = self.order[len(self.numbers) :], len(self.numbers)
        if count or self.categories:
            standard = (matrix[:, self.numbers] - self.units.centre) / self.units.scale
            rows[:, :count], rows[:, count:] = standard.clip(-_LIMIT, _LIMIT), matrix[:, rest]
        if self.likelihood == "auto":
            bits = rows[:, count : count + len(self.bits)]
            np.rint(bits.clip(0, 1), out=bits)
        return torch.from_numpy(np.ascontiguousarray(rows))

    def log_offset(self, matrix: np.ndarray) -> np.ndarray:
        """What turns the model's log density of each row into that of the data."""
        numbers, units = matrix[:, self.numbers], self.units
        has_units = ~np.isnan(numbers) & (
            (units.step > 0) | (numbers > units.low) & (numbers < units.high)
        )
        return self.log_penalty(matrix) - has_units @ np.log(units.scale)

    def log_penalty(self, matrix: np.ndarray) -> np.ndarray:
        """The cost of other values in 0/1 columns, which the model sees rounded."""
        bits = matrix[:, self.bits if self.likelihood == "auto" else []]
        return OUTSIDE * (np.abs(bits - np.rint(bits.clip(0, 1))) > 0).sum(1)

    def to_matrix(self, rows: Tensor, *, on_grid: bool) -> np.ndarray:
        values, units, schema = rows.double().numpy(force=True), self.units, self.schema()
        standard = values[..., : len(self.numbers)]
        numbers = units.centre + units.scale * standard
        if on_grid:
            cells = np.rint((numbers - units.centre) / np.where(units.step > 0, units.step, 1))
            numbers = np.where(units.step > 0, units.centre + cells * units.step, numbers)
        numbers = np.where(standard <= schema.low.numpy(), units.low, numbers)
        numbers = np.where(standard >= schema.high.numpy(), units.high, numbers)
        joined = np.concatenate([numbers, values[..., len(self.numbers) :]], -1)
        return joined[..., self.order.argsort()]

    def table(self, matrix: np.ndarray, *, exact: bool, source: Any = None) -> Any:
        """In the form of the training data. ``source`` gives the index, and its own categories.

        With ``exact``, whole numbers and booleans get their dtype back.
        """
        if not self.is_frame and set(self.kinds) == {"number"}:
            return matrix
        given = None if source is None else pd.DataFrame(source)
        columns = {}
        for place, (values, dtype) in enumerate(zip(matrix.T, self.dtypes, strict=True)):
            if (known := self.categories.get(place)) is None:
                columns[place] = _restored(values, self.kinds[place], dtype, exact)
                continue
            column = pd.Series([*known, None], dtype=object).take(values.astype(int)).to_numpy()
            if given is not None:
                own = given.iloc[:, place]
                column = np.where(own.isna(), column, own.astype(object))
            fits = isinstance(dtype, pd.CategoricalDtype) and set(
                pd.Series(column).dropna()
            ) <= set(dtype.categories)
            columns[place] = pd.Series(column, dtype=dtype if fits else None)
        table = pd.DataFrame(columns).set_axis(self.names, axis=1)
        table = table if given is None else table.set_axis(given.index)
        return table if self.is_frame else table.to_numpy()

    def _number(self, values: np.ndarray) -> _Number:
        if self.likelihood == "counts":
            return _Number()
        if not len(values := values[~np.isnan(values)]):
            raise ValueError("X holds nothing but gaps. Pass some values.")
        sample = (
            values[torch.randint(len(values), (MAX_ROWS,))] if len(values) > MAX_ROWS else values
        )
        tails = Tails(torch.tensor(sample)[:, None])
        plain = _Number(float(tails.centre), float(tails.width), heavy=bool(tails.heavy))
        if self.likelihood != "auto":
            return plain
        low, high = values.min(), values.max()
        if low == high:
            return plain._replace(low=low, high=high)
        step, pile = _grid_step(sample), max(MIN_PILE, MIN_PILE_SHARE * len(values))
        at_low, at_high = (values == low).sum(), (values == high).sum()
        number = plain._replace(
            step=step,
            centre=low + round((plain.centre - low) / step) * step if step else plain.centre,
            low=low if at_low >= pile or (low == 0 and at_low > 1) else -math.inf,
            high=high if at_high >= pile else math.inf,
        )
        if step and (high - low) / step < FEW_CELLS:  # mostly one value, its spread says little
            return number._replace(scale=max(plain.scale, (high - low) / 6), heavy=False)
        return number

    def _check(self, matrix: np.ndarray) -> None:
        rules = {
            "bernoulli": (lambda: (matrix < 0) | (matrix > 1), "values from 0 to 1. Rescale X"),
            "counts": (
                lambda: (matrix < 0) | (matrix % 1 > 0),
                "whole numbers from 0. Pass counts",
            ),
            "flow": (lambda: np.isnan(matrix), "no gaps. Fill them in"),
        }
        if self.likelihood in rules and (wrong := rules[self.likelihood][0]()).any():
            row, place = np.argwhere(wrong)[0]
            raise ValueError(
                f"Column {self.names[place]!r} of X holds {matrix[row, place]:g}, but "
                f'likelihood="{self.likelihood}" takes {rules[self.likelihood][1]}, or use "auto".'
            )


def _categories(column: pd.Series) -> pd.Series:
    """The frequent values, indexed by their text."""
    present = column.dropna()
    values = pd.Series(present.to_numpy(object), index=tables.as_text(present), dtype=object)
    counts = values.index.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    frequent = counts[counts >= tables.MIN_CATEGORY_ROWS][: tables.most_categories(len(column))]
    return values[~values.index.duplicated()].loc[frequent.index]


def _grid_step(values: np.ndarray) -> float:
    """The spacing of the grid that rounded values lie on, or 0."""
    levels = np.unique(values)
    if len(levels) < 2:
        return 0.0
    extent, whole = levels[-1] - levels[0], (levels % 1 == 0).all()
    smallest = np.diff(levels).min()
    evident = len(levels) < len(values) or len(levels) >= 8  # a few may line up by chance
    for guess in [smallest] * evident + [1.0] * bool(whole):
        if (cells := round(min(extent / guess, 2 * MAX_CELLS))) <= MAX_CELLS:
            places = (levels - levels[0]) / extent * cells
            if np.abs(places - np.rint(places)).max() < 0.02:
                return extent / cells
    return 0.0


def _restored(values: np.ndarray, kind: str, dtype: Any, exact: bool) -> pd.Series:
    column = pd.Series(values)
    if kind == "date":
        dates = pd.to_datetime(column.round(6 if (values % 1).any() else 0) * 1e6, unit="us")
        if isinstance(dtype, pd.PeriodDtype):
            return dates.dt.to_period(dtype.freq)
        zone = getattr(dtype, "tz", None)
        return dates if zone is None else dates.dt.tz_localize("UTC").dt.tz_convert(zone)
    if dtype.kind == "m":
        return pd.to_timedelta(column, unit="s")
    if exact and dtype.kind in "biu":
        return column.round().astype(bool if dtype.kind == "b" else np.int64)
    return column
