"""The support of a column of numbers, read off its training values."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import linalg, stats

from pyroflow.nn.support import COARSE, FEW_LEVELS, Support

CHOICES = "real", "positive", "count"
MAX_CELLS = 10_000  # of a grid with an unusual step; a finer one would fit any numbers
MIN_HEAP, MIN_HEAP_SHARE = 10, 0.02
MIN_ATOM_SHARE = 0.1  # of the rows, for a heap that is neither at 0 nor at an end
MAX_OFF_GRID = 0.01  # of the rows
MIN_MISSED = 8  # rows that a tail would have put past an extreme, for that to be a cap
_USUAL_STEPS = 86_400.0, 3600.0, 60.0, *(10.0**power for power in range(6, -10, -1))
_SOFTNESS = 0.003, 0.03, 0.1, 0.3, 1.0, 4.0  # of the spread


def infer_support(
    values: np.ndarray, choice: str = "auto", context: Any = None, precision: float = 0.0
) -> Support:
    """Only 0, 1 and heaped extremes are taken for bounds.

    Args:
        values: Finite numbers.
        choice: ``"auto"``, or one of ``CHOICES``.
        context: The ``Matrix`` that the values will be predicted from, if any.
        precision: The relative rounding error of the model that will see them.

    >>> describe(infer_support(np.arange(200.0) % 5))
    'from 0 to 4, in steps of 1'
    """
    values = values + 0.0  # no negative zero
    low, high = float(values.min()), float(values.max())
    levels, counts = np.unique(values, return_counts=True)
    support = Support(spread=_spread(values))
    if choice == "real":
        return support
    if low == high and choice == "auto":
        depth = 1e-6 * support.spread
        return support._replace(low=low, high=high, depth_below=depth, depth_above=depth)
    step, anchor = _grid(levels, counts) if choice == "auto" else (float(choice == "count"), 0.0)
    support, heaps = support._replace(step=step, anchor=anchor), _heaps(levels, counts, step)
    if choice != "auto":
        heaps &= levels == 0
    regression = _Regression(values, context)
    for side, end in (-1, 0), (1, -1):
        is_share = choice == "auto" and low >= 0 and high <= 1
        if heaps[end]:
            depth = _tobit_depth(side * (levels[end] - values))
            support = _with_end(support, side, levels[end], side * math.inf, max(depth, step))
        elif choice == "auto" and step and _is_cap(counts[::-side], high - low, step, regression):
            support = _with_end(support, side, levels[end], side * math.inf, step)
        elif low >= 0 if side < 0 else is_share:
            support = _bounded(support, side, float(side > 0), levels, precision)
    inner = counts * (
        heaps & (counts >= MIN_HEAP) & ((levels == 0) | (counts >= MIN_ATOM_SHARE * len(values)))
    )
    if inner[1:-1].any():
        rest = values[values != (atom := float(levels[1 + inner[1:-1].argmax()]))]
        width = 2.5 * _spread(rest) * min(len(values) / len(rest) - 1, 3)
        support = support._replace(atom=atom, atom_width=width)
    if math.isinf(support.floor) and math.isinf(support.ceiling):
        return support
    return _softened(support, regression)


def chosen_support(
    role: str, name: Any, values: np.ndarray, kinds: Mapping[Any, str], target: Any, **options: Any
) -> Support:
    """As ``kinds`` says for this column, or else ``target``, unless the values contradict that."""
    choice = kinds[name] if kinds.get(name) in CHOICES else target
    if not isinstance(choice, str) or choice not in ("auto", *CHOICES):
        raise ValueError(f"target is {choice!r}. Pass one of {('auto', *CHOICES)}.")
    wrong = (values < 0) | (values % 1 > 0) & (choice == "count")
    if choice in ("positive", "count") and wrong.any():
        raise ValueError(
            f"Column {name!r} of {role} holds {values[wrong][0]:g}, which {choice!r} rules out. "
            'Correct it, or use "auto".'
        )
    return infer_support(values, choice, **options)


def describe(support: Support) -> str:
    """In words, for ``schema_``."""
    low, high = (
        limit if limit in (0, 1) and not support.step else end
        for end, limit in ((support.low, support.floor), (support.high, support.ceiling))
    )
    if low == high:
        return f"only {low:.10g}"
    ends = [f"from {low:.10g}"] * math.isfinite(low) + [f"to {high:.10g}"] * math.isfinite(high)
    parts = [" ".join(ends)] * bool(ends) + [f"in steps of {support.step:.6g}"] * bool(support.step)
    sides = (low, support.depth_below, support.floor), (high, support.depth_above, support.ceiling)
    heaps = [end for end, depth, limit in sides if depth > support.step and math.isinf(limit)]
    heaps += [support.atom] * bool(support.atom_width)
    parts += [f"a mass at {heap:.10g}" for heap in heaps]
    return ", ".join(parts) or "real"


def _spread(values: np.ndarray) -> float:
    """Half the range of the middle 68%; if those are one value, the usual distance from it."""
    low, middle, high = np.quantile(values, [0.16, 0.5, 0.84])
    apart = np.abs(values - middle)
    usual = np.median(apart[apart > 0]) if apart.any() else abs(middle) or 1.0
    return float((high - low) / 2 or usual)


def _grid(levels: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """The step and anchor of the widest grid that the values lie on, but for a stray few."""
    repeated, evident = counts > 1, len(levels) >= 8 or np.sort(counts)[-2] > 1
    if repeated.sum() > 2 and (step := _grid_step(levels[repeated], evident)):
        places = (levels - levels[repeated][0]) / step
        if counts[np.abs(places - places.round()) > 0.02].sum() <= MAX_OFF_GRID * counts.sum():
            levels = levels[np.abs(places - places.round()) <= 1e-3]
    if len(levels) < 2 or not (step := _grid_step(levels, evident)):
        return 0.0, 0.0
    anchor = float(levels[0] - round(levels[0] / step) * step)
    return step, anchor if abs(anchor) > 1e-6 * min(np.abs(levels).max(), 2e4 * step) else 0.0


def _grid_step(levels: np.ndarray, evident: bool) -> float:
    """A few levels may line up by chance. Unless they are ``evident``, only whole steps count."""
    extent, smallest = levels[-1] - levels[0], np.diff(levels).min()
    unusual = [smallest / parts for parts in range(1, 6) if smallest / parts >= extent / MAX_CELLS]
    finest = np.abs(levels).max() * 1e-13  # or rounding would put any number on the grid
    for guess in sorted([*unusual, *_USUAL_STEPS] if evident else [1.0], reverse=True):
        if finest < guess < 1.01 * smallest:
            step = extent / round(extent / guess)
            drift = 0.02 * step / extent  # that a usual step may have, for float32's rounding
            step = next((usual for usual in _USUAL_STEPS if abs(usual / step - 1) < drift), step)
            places, rounding = (levels - levels[0]) / step, 1e-6 * np.abs(levels).max() / step
            is_on = np.abs(places - places.round()).max() < min(0.02, rounding)
            if is_on and abs(step / guess - 1) < 0.02:
                return float(step)
    return 0.0


def _heaps(levels: np.ndarray, counts: np.ndarray, step: float) -> np.ndarray:
    """Which values have far more rows than the usual one, and than their neighbours on a grid."""
    adjacent = np.diff(levels) < 1.5 * step
    neighbours = np.maximum(np.r_[0, counts[:-1] * adjacent], np.r_[counts[1:] * adjacent, 0])
    usual = np.sort(counts)[(len(counts) - 1) // 2] * ((levels != 0) | (step > 0))
    enough = np.where(levels == 0, 2, MIN_HEAP).clip(MIN_HEAP_SHARE * counts.sum())
    return (counts >= enough) & (counts > 3 * np.maximum(neighbours, usual))


def _is_cap(counts: np.ndarray, extent: float, step: float, regression: "_Regression") -> bool:
    """Whether a grid's counts, from an extreme inward, stop where a tail would have gone on.

    With no pile there, only a short scale has ends, and not if it just follows a trend.
    """
    missed = counts[0] * min(1, counts[0] / counts[1])
    if counts[0] < max(MIN_HEAP, MIN_HEAP_SHARE * counts.sum()) or missed < MIN_MISSED:
        return False
    if counts[0] > 1.5 * counts[1] + 2 * counts[1] ** 0.5:
        return True
    y = regression.y
    return bool(extent <= FEW_LEVELS * step and regression.residuals(y).std() > 0.35 * y.std())


def _tobit_depth(distances: np.ndarray) -> float:
    """The mean depth of the censored part of a Normal, given all rows' distances from the bound."""
    share = np.mean(distances == 0)
    if share == 1:
        return 1.0
    edge = stats.norm.ppf(share)
    scale = np.median(distances[distances > 0]) / (stats.norm.ppf((1 + share) / 2) - edge)
    return float(scale * (stats.norm.pdf(edge) / share + edge))


def _bounded(
    support: Support, side: int, bound: float, levels: np.ndarray, precision: float
) -> Support:
    """With a ``bound`` at which the values do not pile up."""
    step, distances = support.step, side * (bound - levels)
    is_remote = distances.min() > 100 * support.spread  # a softplus would change no value
    if step:
        end = support.anchor + side * step * math.floor(
            side * (bound - support.anchor) / step + 1e-6
        )
        if step > COARSE * support.spread or is_remote:
            return _with_end(support, side, end, side * math.inf, step)
        if end == bound and distances.min() > step / 2 and step != 1:  # it takes a count to reach 0
            end -= side * step
        return _with_end(support, side, end, end + side * step / 2, 0.0)
    if is_remote:
        return _with_end(support, side, bound, side * math.inf, 0.0)
    nearest = distances[distances > 0].min(initial=support.spread)
    # A model can keep its digits near 0, by centring there.
    least = precision * (support.spread + np.median(distances)) * (1 if bound else 1e-25)
    if distances.min() == 0:
        return _with_end(support, side, bound, bound + side * max(nearest, least), 0.0)
    margin = max(min(1e-6 * support.spread, nearest / 10), least, bound * 1e-15)
    return _with_end(support, side, bound - side * margin, bound, 0.0)


def _with_end(support: Support, side: int, end: float, limit: float, depth: float) -> Support:
    if side < 0:
        return support._replace(low=float(end), floor=float(limit), depth_below=depth)
    return support._replace(high=float(end), ceiling=float(limit), depth_above=depth)


class _Regression:
    """Least squares for some of the values ``y``, on a constant and some columns of the context."""

    def __init__(self, values: np.ndarray, context: Any) -> None:
        self.some, self.context = slice(0, None, math.ceil(len(values) / 2000)), context
        self.y = torch.tensor(values[self.some])[:, None]

    def residuals(self, y: torch.Tensor) -> torch.Tensor:
        return y - self._basis @ (self._basis.T @ y)

    @cached_property
    def _basis(self) -> torch.Tensor:
        inputs = np.ones((len(self.y), 1))
        if self.context is not None and len(self.context.shape) == 2:
            columns = self.context.corner(self.some, max(1, min(50, len(self.y) // 5)))
            columns = np.nan_to_num(columns - np.nan_to_num(columns[0]))
            inputs = np.c_[inputs, columns / np.abs(columns).max(0, initial=1e-300)]
        return torch.tensor(linalg.orth(inputs))


def _softened(support: Support, regression: _Regression) -> Support:
    """With the softness that makes the latents likeliest under least squares, as in Box-Cox."""
    options = [support._replace(softness=share * support.spread) for share in _SOFTNESS]
    cells = Support.stack(options).cells(regression.y)
    scores = cells.log_slope.mean(0) - regression.residuals(cells.point).abs().mean(0).log()
    best = options[int(scores.argmax())]
    return best._replace(
        depth_below=best.depth_below or best.softness * math.isfinite(best.floor),
        depth_above=best.depth_above or best.softness * math.isfinite(best.ceiling),
    )
