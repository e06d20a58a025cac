"""What a column of numbers is like: its units, rounding, bounds and tails."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from pyroflow.estimators.inputs import counts_rows
from pyroflow.inference.gaussian import MAX_ROWS, Tails

MAX_CELLS = 10_000  # a finer grid counts as continuous
FEW_CELLS = 256
MIN_PILE, MIN_PILE_SHARE = 10, 0.02
_USUAL_STEPS = 86_400.0, 3600.0, 60.0, *(10.0**power for power in range(6, -7, -1))


class Number(NamedTuple):
    """In the column's own units. A ``step`` of 0 means no grid; ``centre`` lies on the grid."""

    centre: Any = 0.0
    scale: Any = 1.0
    step: Any = 0.0
    low: Any = -math.inf
    high: Any = math.inf
    heavy: Any = False
    counts_rows: Any = False


def describe(values: np.ndarray, dtype: Any, likelihood: str) -> Number:
    """Read a column, which came as ``dtype``. Only the ``"auto"`` likelihood uses all of it."""
    if likelihood == "counts":
        return Number()
    if not len(values := values[~np.isnan(values)]):
        raise ValueError("X holds nothing but gaps. Pass some values.")
    sample = values[torch.randint(len(values), (MAX_ROWS,))] if len(values) > MAX_ROWS else values
    tails = Tails(torch.tensor(sample)[:, None])
    plain = Number(float(tails.centre), float(tails.width), heavy=bool(tails.heavy))
    if likelihood != "auto":
        return plain
    low, high = values.min(), values.max()
    if low == high:
        return plain._replace(low=low, high=high)
    step, pile = _grid_step(sample), max(MIN_PILE, MIN_PILE_SHARE * len(values))
    at_low, at_high = (values == low).sum(), (values == high).sum()
    floor, ceiling = (0, 255) if dtype == np.uint8 else (-math.inf, math.inf)
    first = values[:MAX_ROWS]
    number = plain._replace(
        step=step,
        centre=low + round((plain.centre - low) / step) * step if step else plain.centre,
        low=low if at_low >= pile or (low == 0 and at_low > 1) else floor,
        high=high if at_high >= pile else ceiling,
        counts_rows=len(first) >= 20 and (first % 1 == 0).all() and counts_rows(first, len(values)),
    )
    if step and (high - low) / step < FEW_CELLS:  # if mostly one value, its spread says little
        return number._replace(scale=max(plain.scale, (high - low) / 6), heavy=False)
    return number


def _grid_step(values: np.ndarray) -> float:
    """The spacing of the widest grid that the values lie on, or 0."""
    levels = np.unique(values)
    if len(levels) < 2:
        return 0.0
    extent, smallest = levels[-1] - levels[0], np.diff(levels).min()
    evident = len(levels) < len(values) or len(levels) >= 8  # a few may line up by chance
    guesses = [smallest / parts for parts in range(1, 6)] + [*_USUAL_STEPS] if evident else [1.0]
    for guess in sorted(g for g in guesses if extent / MAX_CELLS <= g < 1.01 * smallest)[::-1]:
        cells = round(extent / guess)
        places = (levels - levels[0]) / extent * cells
        if max(np.abs(places - np.rint(places)).max(), abs(extent / guess / cells - 1)) < 0.02:
            return extent / cells
    return 0.0
