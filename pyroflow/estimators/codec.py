"""Tables and images, as read, to an autoencoder's rows and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyroflow.nn.support import Support
from pyroflow.nn.table import RowLayout
from pyroflow.recipes.gaussian import MAX_ROWS, Tails
from pyroflow.tables.schema import Schema
from pyroflow.tables.supports import CHOICES, chosen_support

FEW_CELLS = 256
BIT = Support(step=1.0, low=0.0, high=1.0, spread=0.5)
_PRECISION = 1e-5  # of the model's float32, with room to spare
_LIMIT = 1e12  # standard deviations; squares stay finite


class Codec:
    """A *matrix* is a table as its schema reads it. *Rows* are standardised, and sorted by kind.

    Args:
        schema: That of ``matrix``. The attribute of this name has the columns' supports too.
        matrix: The training rows.
        likelihood: The estimator's.
        pooled: Treat all columns alike, as the pixels of an image.
        kinds: The estimator's.
    """

    def __init__(
        self,
        schema: Schema,
        matrix: np.ndarray,
        likelihood: str,
        pooled: bool,
        kinds: Mapping[Any, str],
    ) -> None:
        self.likelihood, columns = likelihood, schema.columns
        numeric = np.array([column.kind not in ("category", "ignore") for column in columns])
        if likelihood != "auto" and not numeric.all():
            raise ValueError(
                f"Columns {[columns[at].name for at in np.flatnonzero(~numeric)]} of X hold no "
                f'numbers, which likelihood="{likelihood}" needs. Drop them, or use "auto".'
            )
        if all(column.kind == "ignore" for column in columns):
            raise ValueError("X holds nothing but gaps and identifiers. Pass some values.")
        is_bit = numeric & (likelihood == "bernoulli")
        if likelihood == "auto":
            is_bit = numeric & ((matrix == 0) | (matrix == 1) | np.isnan(matrix)).all(0)
            is_open = np.array([kinds.get(column.name) not in CHOICES for column in columns])
            is_bit &= is_open & (is_bit.all() or not pooled)
        self.numbers, self.bits = np.flatnonzero(numeric & ~is_bit), np.flatnonzero(is_bit)
        self.labelled = np.flatnonzero(~numeric)
        self.unwatched: list[int] = []  # places in a row that novelty does not look at
        if pooled and len(self.numbers):
            found = [self._units(_pixels(matrix), {}, columns[0])] * len(self.numbers)
        else:
            found = [self._units(matrix[:, at], kinds, columns[at]) for at in self.numbers]
        self.centre, self.scale, self.heavy = (
            torch.tensor([each[:3] for each in found], dtype=torch.float64).view(-1, 3).T.clone()
        )
        self.support = Support.stack([each[3] for each in found])
        supports = dict.fromkeys(self.bits, BIT) | dict(
            zip(self.numbers, (f[3] for f in found), strict=True)
        )
        self.schema = schema.with_supports(supports if likelihood == "auto" else {})

    @property
    def levels(self) -> list[int]:
        """For each column of labels, its common ones and one more for all the rest."""
        columns = (self.schema.columns[at] for at in self.labelled)
        return [1 + (c.spelling.common if c.kind == "category" else 0) for c in columns]

    def layout(self) -> RowLayout:
        return RowLayout(self._standard_support, self.heavy > 0, len(self.bits), self.levels)

    def rows(self, matrix: np.ndarray) -> Tensor:
        self._check(matrix)
        if len(self.bits) == matrix.shape[1]:
            parts = [bits := torch.tensor(matrix, dtype=torch.float32)]
        else:
            bits = torch.tensor(matrix[:, self.bits], dtype=torch.float32)
            labels = np.minimum(matrix[:, self.labelled], np.subtract(self.levels, 1))
            parts = [self._standardised(matrix), bits, torch.tensor(labels, dtype=torch.float32)]
        if self.likelihood == "auto":
            bits.clamp_(0, 1).round_()
        return (torch.cat(parts, 1) if len(parts) > 1 else bits).contiguous()

    def log_offset(self, matrix: np.ndarray) -> np.ndarray:
        """What turns the model's log density of each row into that of the data."""
        standard = self._standardised(matrix)
        has_no_unit = self._standard_support.is_mass(standard) & (self.support.step == 0)
        in_units = (~standard.isnan() & ~has_no_unit).double()
        outside = self.schema.support.log_outside(self.schema.supported(matrix)).sum(1)
        return (outside - in_units @ self.scale.log()).numpy()

    def log_penalty(self, matrix: np.ndarray) -> np.ndarray:
        """The cost of values that the model makes impossible, and sees as the nearest possible."""
        return self.schema.support.log_penalty(self.schema.supported(matrix)).sum(1).numpy()

    def to_matrix(self, rows: Tensor, *, drawn: bool) -> np.ndarray:
        """If the rows were ``drawn``, numbers go on their grids, and a rare label is drawn too."""
        sizes = [len(self.numbers), len(self.bits), len(self.labelled)]
        standard, bits, labels = rows.detach().cpu().split(sizes, -1)
        support, numbers = self.support, self.centre + self.scale * standard.double()
        numbers = support.on_grid(numbers) if drawn else numbers.clamp(support.low, support.high)
        ends = self._standard_support.ends(standard.float())
        for is_there, exact in zip(ends, (support.low, support.high, support.atom), strict=True):
            numbers = numbers.where(~is_there, exact)
        matrix = np.empty(rows.shape)
        matrix[..., self.numbers], matrix[..., self.bits] = numbers, bits.double()
        for at, positions in zip(self.labelled, labels.double().unbind(-1), strict=True):
            matrix[..., at] = _some_label(self.schema.columns[at], positions, drawn)
        return matrix

    @property
    def _standard_support(self) -> Support:
        parts = self.support.standardised(self.centre, self.scale)
        return Support(*(None if part is None else part.float() for part in parts))

    def _standardised(self, matrix: np.ndarray) -> Tensor:
        numbers = torch.from_numpy(matrix[:, self.numbers]).clamp(
            self.support.low, self.support.high
        )
        return ((numbers - self.centre) / self.scale).clamp(-_LIMIT, _LIMIT).float()

    def _units(self, values: np.ndarray, kinds: Mapping[Any, str], column: Any) -> tuple[Any, ...]:
        """A column's centre and scale, whether its tails are heavy, and its support."""
        if self.likelihood == "counts":
            return 0.0, 1.0, False, Support()
        values = values[~np.isnan(values)]
        sample = (
            values[torch.randint(len(values), (MAX_ROWS,))] if len(values) > MAX_ROWS else values
        )
        tails = Tails(torch.tensor(sample)[:, None])
        centre, scale, heavy = float(tails.centre), float(tails.width), bool(tails.heavy)
        if self.likelihood != "auto":
            return centre, scale, heavy, Support()
        support = chosen_support("X", column.name, values, kinds, "auto", precision=_PRECISION)
        if values.min() - support.floor < 100 * _PRECISION * abs(centre) and not support.step:
            centre = support.floor  # so that float32 keeps the digits of values near it
        if column.dtype == np.uint8:
            support = support._replace(high=min(support.high, 255.0))
        if np.ptp(values) < FEW_CELLS * support.step:  # if mostly one value, its spread says little
            return centre, max(scale, np.ptp(values) / 6), False, support
        return centre, scale, heavy, support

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
                f"Column {self.schema.names[place]!r} of X holds {matrix[row, place]:g}, but "
                f'likelihood="{self.likelihood}" takes {rules[self.likelihood][1]}, or use "auto".'
            )


def _pixels(matrix: np.ndarray) -> np.ndarray:
    """All of few, or a random part with the extremes."""
    if matrix.size <= 10 * MAX_ROWS:
        return matrix.ravel()
    some = matrix.ravel()[torch.randint(matrix.size, (10 * MAX_ROWS,))]
    return np.r_[some, np.nanmin(matrix), np.nanmax(matrix)]


def _some_label(column: Any, positions: Tensor, drawn: bool) -> Tensor:
    """The position that stands for all rare labels becomes one of them; with none, any label."""
    if column.kind == "ignore" or not (categories := column.spelling).labels:
        return torch.full_like(positions, torch.nan)
    first = categories.common % len(categories.labels)
    if not (count := int((is_rare := positions == categories.common).sum())) or not drawn:
        return positions.masked_fill(is_rare, first)
    chosen = torch.tensor(categories.counts[first:]).double().multinomial(count, replacement=True)
    return positions.masked_scatter(is_rare, first + chosen.double())
