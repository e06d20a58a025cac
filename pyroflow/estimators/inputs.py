"""X as the estimators' networks take it: standardised float32, made a block at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse, stats
from sklearn.ensemble import ExtraTreesRegressor
from torch import Tensor

from pyroflow.estimators.tables import (
    TableEncoder,
    has_only_numbers,
    most_categories,
    numeric_matrix,
)
from pyroflow.inference.gaussian import MAX_ROWS, Tails
from pyroflow.nn.standardizer import Standardizer
from pyroflow.rows import blocks

BLOCK_ENTRIES = 2**22
MAX_HELD_ENTRIES = 2**26  # past this, training converts each batch as it needs it
DONORS = 16
_LIMIT = 1e4  # standard deviations; nothing further is any stranger, and squares stay finite


class Converted:
    """The rows of ``X`` by position, converted at once if they are few."""

    def __init__(self, inputs: "Inputs", X: Any) -> None:
        self.inputs, self.X, self.held = inputs, X, None
        if len(self) * inputs.size <= MAX_HELD_ENTRIES:
            self.held = torch.cat([self[part] for part in inputs.blocks(len(self))])

    def __len__(self) -> int:
        return self.X.shape[0]

    def __getitem__(self, index: Any) -> Tensor:
        if self.held is not None:
            return self.held[index]
        return self.inputs(take(self.X, index)).nan_to_num()


class Inputs:
    """Base of the converters. ``shape`` is that of one converted row."""

    shape: tuple[int, ...]
    size: int  # entries of a row before any are dropped
    continuous: list[int]
    layout: Any  # equal for two converters if their outputs mean the same, up to scaling

    def __call__(self, X: Any) -> Tensor:
        raise NotImplementedError

    def completions(self, x: Tensor) -> list[Tensor]:
        """Ways to fill the gaps and categories that training never showed, which are NaN."""
        return [x]

    def blocks(self, rows: int, most: int = 2**16) -> Iterator[slice]:
        return blocks(rows, max(1, min(most, BLOCK_ENTRIES // self.size)))


class Images(Inputs):
    """Images ``(n, channels, height, width)``, with each channel standardised."""

    def __init__(self, X: np.ndarray) -> None:
        self.shape = self.layout = X.shape[1:]
        self.size, self.continuous = X[0].size, []
        sample = self._finite(X[_sample(len(X), self.size)])
        spread, self.loc = torch.std_mean(sample, (0, 2, 3), keepdim=True)
        self.scale = spread.where(spread > 0, 1)

    def __call__(self, X: Any) -> Tensor:
        if X.shape[1:] != self.shape:
            raise ValueError(f"X has shape {X.shape}. Pass images of shape {self.shape}.")
        return ((self._finite(X) - self.loc) / self.scale).clamp(-_LIMIT, _LIMIT).float()

    def _finite(self, X: np.ndarray) -> Tensor:
        images = torch.tensor(np.ascontiguousarray(X, dtype=np.float64))
        if not images.isfinite().all():
            raise ValueError("X holds NaN or infinity, but images must be whole. Fill them in.")
        return images


class Columns(Inputs):
    """A table. Constants, idle row numbers and dates are dropped, and 0/1 columns stay unscaled.

    Args:
        X: A DataFrame, array or CSR matrix.
        y: ``(n, T)``, the targets or the classes as 0/1 columns, for the rows at a given position.
    """

    def __init__(self, X: Any, y: Callable[[Any], np.ndarray]) -> None:
        rows, self.size = X.shape
        self.table = None
        if not has_only_numbers(X) or any(np.isnan(p).any() for p in self._matrices(X)):
            self.table = TableEncoder(most_categories(rows)).fit(_dense(_telling_rows(X)))
            self.size = self._matrix(take(X, slice(1))).shape[1]
        found = [(p.min(0), p.max(0), (p == p.round()).all(0)) for p in self._matrices(X)]
        lows, highs, wholes = zip(*found, strict=True)
        low, high, whole = np.min(lows, 0), np.max(highs, 0), np.min(wholes, 0)
        chosen = _sample(rows, self.size)
        sample = self._matrix(take(X, chosen))
        keep = low < high
        counters = [c for c in np.flatnonzero(whole & keep) if counts_rows(sample[:, c], rows)]
        for column in {*counters, *(self.table.dates if self.table else ())}:
            others = keep & (np.arange(self.size) != column)
            if keep[column] and others.any():
                keep[column] = _bears_on(sample[:, column], sample[:, others], y(chosen))
        self.keep = np.flatnonzero(keep) if keep.any() else np.arange(1)
        bits = ((whole & (low == 0) & (high == 1)) | (low == high))[self.keep]
        self.continuous = np.flatnonzero(~bits).tolist()
        values = torch.tensor(sample[:, self.keep[self.continuous]])
        self.tails = _Scaling(values, torch.tensor((high - low)[self.keep[self.continuous]]))
        self.shape = (len(self.keep) + self.tails.extra,)
        self.donors = self(take(X, chosen[np.linspace(0, len(chosen) - 1, DONORS).astype(int)]))
        names = self.table.categories if self.table else []
        self.layout = self.size, self.keep.tolist(), self.continuous, names

    def __call__(self, X: Any) -> Tensor:
        x = torch.from_numpy(self._matrix(X)[:, self.keep])
        x[:, self.continuous], linear = self.tails(x[:, self.continuous])
        return torch.cat([x, linear], 1).clamp_(-_LIMIT, _LIMIT).float().contiguous()

    def completions(self, x: Tensor) -> list[Tensor]:
        gaps = x.isnan()
        return [donor.where(gaps, x) for donor in self.donors] if gaps.any() else [x]

    def _matrices(self, X: Any) -> Iterator[np.ndarray]:
        return (self._matrix(take(X, part)) for part in self.blocks(X.shape[0]))

    def _matrix(self, X: Any) -> np.ndarray:
        if self.table is not None:
            return self.table.transform(_dense(X), keep_unknown=True)
        return numeric_matrix(_dense(X))


class Covariates:
    """A table, one column or one row of covariates, as standardised numbers and 0/1 columns."""

    def __init__(self, covariates: Any) -> None:
        table = self._table(covariates)
        self.names, self.table = list(table.columns), TableEncoder().fit(table)
        matrix = torch.tensor(self.table.transform(table))
        self.scaling = _Scaling(matrix, matrix.amax(0) - matrix.amin(0) + (matrix.std(0) == 0))

    def __call__(self, covariates: Any) -> Tensor:
        table = self._table(covariates)
        named = isinstance(covariates, dict) or hasattr(covariates, "columns")
        if not (set(self.names) <= set(table) if named else table.shape[1] == len(self.names)):
            raise ValueError(f"covariates has columns {list(table.columns)}. Pass {self.names}.")
        matrix = self.table.transform(table[self.names] if named else table, keep_unknown=True)
        if (unknown := np.isnan(matrix).any(1)).any():
            raise ValueError(
                f"covariates has {table.iloc[unknown.argmax()].tolist()}, with a category or gap "
                "that training had none of. Pass values like those of training."
            )
        return self.scaling(torch.tensor(matrix))[0].clamp(-_LIMIT, _LIMIT).float()

    def _table(self, covariates: Any) -> pd.DataFrame:
        one_row = isinstance(covariates, dict) and not any(map(np.ndim, covariates.values()))
        return pd.DataFrame(
            [covariates] if one_row or np.isscalar(covariates) else _dense(covariates)
        )


class _Scaling:
    """Standardises, with heavy tails drawn in. Those columns also come as they are, for trends."""

    def __init__(self, sample: Tensor, extent: Tensor) -> None:
        self.tails, self.extra = None, 0
        if sample.numel():
            self.tails = Tails(sample)
            # Mostly-zero columns are like bits: scaled up, only the rare ones would count.
            rare = (sample == self.tails.centre).double().mean(0) > 0.9
            self.tails.width = extent.where(rare, self.tails.width)
            self.tails.heavy &= ~rare
            self.extra = int(self.tails.heavy.sum())
            self.units = Standardizer(len(rare), only=~rare).double().observe(self.tails(sample))
            self.linear_units = Standardizer(len(rare)).double().observe(sample)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.tails is None:
            return x, x
        return self.units(self.tails(x)), self.linear_units(x)[:, self.tails.heavy]


def take(X: Any, index: Any) -> Any:
    index = index.numpy() if isinstance(index, Tensor) else index
    return X.iloc[index] if hasattr(X, "iloc") else X[index]


def _dense(X: Any) -> Any:
    return X.toarray() if sparse.issparse(X) else X


def _telling_rows(X: Any) -> Any:
    """Of a sparse matrix, as many rows as a block holds, and one with each column's gap."""
    if not sparse.issparse(X):
        return X
    entries = X.tocoo()
    gaps = np.isnan(entries.data)
    first = np.unique(entries.col[gaps], return_index=True)[1]
    spread = np.arange(0, X.shape[0], max(1, X.shape[0] // max(200, BLOCK_ENTRIES // X.shape[1])))
    return X[np.union1d(spread, entries.row[gaps][first])]


def _sample(rows: int, size: int) -> np.ndarray:
    """Random positions, as many as a block holds."""
    return torch.randperm(rows)[: min(MAX_ROWS, max(200, BLOCK_ENTRIES // size))].numpy()


def counts_rows(column: np.ndarray, rows: int) -> bool:
    """Whether these integers, a sample of ``rows``, all differ and lie nearly on a regular grid."""
    steps = np.diff(np.sort(column))
    return bool(steps.all() and steps.sum() < 4 * rows * steps.min())


def _bears_on(column: np.ndarray, others: np.ndarray, y: np.ndarray) -> bool:
    """Whether y, or what ``others`` leave of it, changes along a date or row number.

    If not it is dropped, as later rows' values would pass for strange inputs.
    """
    column, others, y = (part[:4000] for part in (column, others, y))
    if len(column) < 20:
        return True
    others = stats.rankdata(others, axis=0)
    trees = ExtraTreesRegressor(
        50,
        min_samples_leaf=2,
        max_features=min(others.shape[1], 30),
        bootstrap=True,
        oob_score=True,
        random_state=0,
    )
    left = y - trees.fit(others, y.squeeze()).oob_prediction_.reshape(y.shape)
    tested = np.hstack([y, left, np.abs(left)])[column.argsort(kind="stable")]
    tested = tested[:, np.ptp(tested, axis=0) > 0]
    if not tested.size:
        return False
    # Few stretches show a trend, and many a season.
    counts = {4, len(y) // 20, len(y) // 3} - {1}
    p_values = np.array([stats.kruskal(*np.array_split(tested, n)).pvalue for n in counts])
    return bool(p_values.min() * p_values.size < 0.01)
