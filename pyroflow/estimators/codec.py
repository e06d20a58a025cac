"""Tables and images to an autoencoder's rows, and back."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyroflow.estimators import tables
from pyroflow.estimators.numbers import Number, describe
from pyroflow.nn.table import Schema

OUTSIDE = math.log(1e-4)  # the score of a value just past a bound
FEW_LEVELS = 12  # between so few, a value is impossible and not just unrounded
_LIMIT = 1e12  # standard deviations; squares stay finite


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
            found = [describe(matrix.ravel(), self.dtypes[0], likelihood)] * len(self.numbers)
        else:
            found = [describe(matrix[:, c], self.dtypes[c], likelihood) for c in self.numbers]
        self.units = Number(*np.array(found, float).reshape(-1, len(Number._fields)).T)

    @property
    def counters(self) -> np.ndarray:
        """The positions in the model's rows of row numbers and regular dates."""
        return np.flatnonzero(self.units.counts_rows)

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
            numbers = matrix[:, self.numbers].clip(self.units.low, self.units.high)
            standard = (numbers - self.units.centre) / self.units.scale
            rows[:, :count], rows[:, count:] = standard.clip(-_LIMIT, _LIMIT), matrix[:, rest]
        if self.likelihood == "auto":
            bits = rows[:, count : count + len(self.bits)]
            np.rint(bits.clip(0, 1), out=bits)
        return torch.from_numpy(np.ascontiguousarray(rows))

    def log_offset(self, matrix: np.ndarray) -> np.ndarray:
        """What turns the model's log density of each row into that of the data."""
        numbers, units = matrix[:, self.numbers], self.units
        is_mass = (units.step == 0) & ((numbers == units.low) | (numbers == units.high))
        return self.log_penalty(matrix) - (~np.isnan(numbers) & ~is_mass) @ np.log(units.scale)

    def log_penalty(self, matrix: np.ndarray) -> np.ndarray:
        """The cost of values that the model makes impossible, and sees as the nearest possible."""
        numbers, units = matrix[:, self.numbers], self.units
        bits = matrix[:, self.bits if self.likelihood == "auto" else []]
        possible = numbers.clip(units.low, units.high)
        few = (units.high - units.low) <= FEW_LEVELS * units.step
        possible = np.where(few, self._on_grid(possible), possible)
        apart = np.nan_to_num(np.abs(numbers - possible))
        each = (OUTSIDE - 2 * np.log1p(apart / units.scale)) * (apart > units.step / 20)
        return each.sum(1) + OUTSIDE * (np.abs(bits - np.rint(bits.clip(0, 1))) > 0).sum(1)

    def _on_grid(self, numbers: np.ndarray) -> np.ndarray:
        step = np.where(self.units.step > 0, self.units.step, 1)
        snapped = self.units.centre + np.rint((numbers - self.units.centre) / step) * step
        per_unit = np.rint(1 / step)  # dividing by it gives 6.3, and not 6.300000000000001
        with np.errstate(invalid="ignore"):
            tidy = np.rint(snapped * per_unit) / per_unit
        snapped = np.where(np.abs(tidy - snapped) < 1e-3 * step, tidy, snapped)
        return np.where(self.units.step > 0, snapped, numbers)

    def to_matrix(self, rows: Tensor, *, on_grid: bool) -> np.ndarray:
        values, units, schema = rows.double().numpy(force=True), self.units, self.schema()
        standard = values[..., : len(self.numbers)]
        numbers = units.centre + units.scale * standard
        numbers = self._on_grid(numbers) if on_grid else numbers
        numbers = np.where(standard <= schema.low.numpy(), units.low, numbers)
        numbers = np.where(standard >= schema.high.numpy(), units.high, numbers)
        joined = np.concatenate([numbers, values[..., len(self.numbers) :]], -1)
        return joined[..., self.order.argsort()]

    def table(self, matrix: np.ndarray, *, exact: bool) -> Any:
        """In the form of the training data. If ``exact``, integers and booleans stay such."""
        if not self.is_frame and not any(map(len, self.categories.values())):
            return np.where([kind == "text" for kind in self.kinds], np.nan, matrix)
        columns = {
            place: self._column(place, values, exact) for place, values in enumerate(matrix.T)
        }
        table = pd.DataFrame(columns).set_axis(self.names, axis=1)
        return table if self.is_frame else table.to_numpy()

    def fill(self, X: Any, matrix: np.ndarray, names: list[Any]) -> Any:
        """A copy of ``X`` with the entries of ``matrix`` in its gaps, and all else as it was.

        ``names`` are the fitted columns' names, if they had any.
        """
        if not isinstance(X, pd.DataFrame):
            return np.where(pd.isna(X), np.asarray(self.table(matrix, exact=True)), X)
        X = X.copy()
        for place, at in enumerate(X.columns.get_indexer(names) if names else range(X.shape[1])):
            if (own := X.iloc[:, at]).hasnans:
                new = self._column(place, matrix[:, place], True).astype(object).set_axis(X.index)
                merged = own.astype(object).where(own.notna().to_numpy(), new.to_numpy())
                same = own.dtype == self.dtypes[place]
                X.isetitem(at, merged.astype(own.dtype) if same else merged.infer_objects())
        return X

    def _column(self, place: int, values: np.ndarray, exact: bool) -> pd.Series:
        dtype = self.dtypes[place]
        if (known := self.categories.get(place)) is None:
            return _restored(values, self.kinds[place], dtype, exact)
        column = pd.Series([*known, None], dtype=object).take(values.astype(int)).to_numpy()
        return pd.Series(column, dtype=dtype if isinstance(dtype, pd.CategoricalDtype) else None)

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


def _restored(values: np.ndarray, kind: str, dtype: Any, exact: bool) -> pd.Series:
    column = pd.Series(values)
    if kind == "date":
        dates = pd.Series(np.rint(values * 1e6).astype(np.int64).view("datetime64[us]"))
        if isinstance(dtype, pd.PeriodDtype):
            return dates.dt.to_period(dtype.freq)
        zone = getattr(dtype, "tz", None)
        return dates if zone is None else dates.dt.tz_localize("UTC").dt.tz_convert(zone)
    if dtype.kind == "m":
        return pd.to_timedelta(column, unit="s")
    if exact and dtype.kind in "biu":
        return column.round().astype(bool if dtype.kind == "b" else np.int64)
    return column
