"""Tables and images, as read, to an autoencoder's rows and back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyroflow.nn.standardizer import MAX_ROWS, RobustStandardizer, Standardizer
from pyroflow.nn.support import Support
from pyroflow.nn.table import RowLayout
from pyroflow.tables.schema import Schema
from pyroflow.tables.supports import CHOICES, chosen_support

FEW_CELLS = 256
BIT = Support(step=1.0, low=0.0, high=1.0, spread=0.5)
_PRECISION = 1e-5  # of the model's float32, with room to spare
_LIMIT = 1e12  # standard deviations; squares stay finite


@dataclass(eq=False)
class Codec:
    """A *matrix* is a table as its schema reads it. *Rows* are standardised, and sorted by kind.

    Attributes:
        schema: With the columns' supports.
        likelihood: The estimator's.
        numbers: The positions of such columns in a matrix, as are ``bits`` and ``labelled``.
        units: Those of the numbers, as are ``heavy`` and ``support``.
        unwatched: The places in a row that novelty does not look at.
    """

    schema: Schema
    likelihood: str
    numbers: np.ndarray
    bits: np.ndarray
    labelled: np.ndarray
    units: Standardizer
    heavy: Tensor
    support: Support
    unwatched: list[int] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        schema: Schema,
        matrix: np.ndarray,
        likelihood: str,
        pooled: bool,
        kinds: Mapping[Any, str],
    ) -> "Codec":
        """For training rows. If ``pooled``, all columns are alike, as the pixels of an image."""
        columns = schema.columns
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
        numbers, bits, labelled = map(np.flatnonzero, (numeric & ~is_bit, is_bit, ~numeric))
        if pooled and len(numbers):
            found = [_survey(_pixels(matrix), likelihood, {}, columns[0])] * len(numbers)
        else:
            found = [_survey(matrix[:, at], likelihood, kinds, columns[at]) for at in numbers]
        centres, scales, heavy, supports = ([each[k] for each in found] for k in range(4))
        if likelihood == "auto":
            by_place = dict.fromkeys(bits, BIT) | dict(zip(numbers, supports, strict=True))
            schema = schema.with_supports(by_place)
        units = Standardizer.fixed(*torch.tensor([centres, scales], dtype=torch.float64))
        of_numbers = units, torch.tensor(heavy, dtype=torch.bool), Support.stack(supports)
        return cls(schema, likelihood, numbers, bits, labelled, *of_numbers)

    @property
    def levels(self) -> list[int]:
        """For each column of labels, its common ones and one more for all the rest."""
        columns = (self.schema.columns[at] for at in self.labelled)
        return [1 + (c.spelling.common if c.kind == "category" else 0) for c in columns]

    def layout(self) -> RowLayout:
        return RowLayout(self._standard_support, self.heavy, len(self.bits), self.levels)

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
        return (outside - in_units @ self.units.scale.log()).numpy()

    def log_penalty(self, matrix: np.ndarray) -> np.ndarray:
        """The cost of values that the model makes impossible, and sees as the nearest possible."""
        return self.schema.support.log_penalty(self.schema.supported(matrix)).sum(1).numpy()

    def to_matrix(self, rows: Tensor, *, drawn: bool) -> np.ndarray:
        """If the rows were ``drawn``, numbers go on their grids, and a rare label is drawn too."""
        sizes = [len(self.numbers), len(self.bits), len(self.labelled)]
        standard, bits, labels = rows.detach().cpu().split(sizes, -1)
        support, numbers = self.support, self.units.inverse(standard.double())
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
        parts = self.support.standardised(self.units.loc, self.units.scale)
        return Support(*(None if part is None else part.float() for part in parts))

    def _standardised(self, matrix: np.ndarray) -> Tensor:
        numbers = torch.from_numpy(matrix[:, self.numbers]).clamp(
            self.support.low, self.support.high
        )
        return self.units(numbers).clamp(-_LIMIT, _LIMIT).float()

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


def _survey(
    values: np.ndarray, likelihood: str, kinds: Mapping[Any, str], column: Any
) -> tuple[Any, ...]:
    """A column's centre and scale, whether its tails are heavy, and its support."""
    if likelihood == "counts":
        return 0.0, 1.0, False, Support()
    values = values[~np.isnan(values)]
    sample = values[torch.randint(len(values), (MAX_ROWS,))] if len(values) > MAX_ROWS else values
    tails = RobustStandardizer.of(torch.tensor(sample)[:, None])
    centre, scale, heavy = float(tails.loc), float(tails.scale), bool(tails.heavy)
    if likelihood != "auto":
        return centre, scale, heavy, Support()
    support = chosen_support("X", column.name, values, kinds, "auto", precision=_PRECISION)
    if values.min() - support.floor < 100 * _PRECISION * abs(centre) and not support.step:
        centre = support.floor  # so that float32 keeps the digits of values near it
    if column.dtype == np.uint8:
        support = support._replace(high=min(support.high, 255.0))
    if np.ptp(values) < FEW_CELLS * support.step:  # if mostly one value, its spread says little
        return centre, max(scale, np.ptp(values) / 6), False, support
    return centre, scale, heavy, support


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
