"""The values that a number can take, as the image of a latent number that can take any."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

OUTSIDE = math.log(1e-4)  # the score of a value just past a bound, beside that of the bound
COARSE = 1 / 8  # of the spread; across a narrower cell, a density hardly changes
END_TAIL = 0.1  # of a cell
FEW_LEVELS = 12  # between so few, a value is impossible and not just unrounded


class Cells(NamedTuple):
    """The latent interval that gives each value.

    Its score is the interval's log probability less ``log_unit``; or, where the interval is too
    narrow for that, the log density at ``point`` plus ``log_slope``.
    """

    lower: Tensor
    upper: Tensor
    point: Tensor
    log_slope: Tensor
    log_unit: Tensor


class Support(NamedTuple):
    r"""Bounds, a grid and heaps: floats for one column, or after :meth:`stack`, tensors ``(T,)``.

    A latent v is squeezed between ``floor`` and ``ceiling`` by softplus,

    .. math:: y = a + s \log(1 + e^{(v - a) / s}) - s \log(1 + e^{(v - b) / s}),

    rounded to the grid, and censored at ``low`` and ``high`` as in a Tobit model. So any density of
    v gives y masses and a density that total 1.

    Attributes:
        step: The spacing of the grid through ``anchor``; 0 for none.
        low: The least value. It takes all the probability beyond it.
        floor: What the softplus tends to, if values thin out at ``low`` in place of piling up.
        softness: The s above.
        depth_below: How far the latents of ``low`` reach: a step, or at a heap, more.
        atom: A value inside the range that has a mass: that of ``atom_width`` of the latent.
        spread: A robust standard deviation of the values.

    >>> counts = Support.stack([Support(step=1, low=0)])
    >>> counts.observe(torch.tensor([[-3.0], [0.4], [2.7]])).ravel().tolist()
    [0.0, 0.0, 3.0]
    """

    step: Any = 0.0
    anchor: Any = 0.0
    low: Any = -math.inf
    high: Any = math.inf
    floor: Any = -math.inf
    ceiling: Any = math.inf
    softness: Any = 0.0
    depth_below: Any = 0.0
    depth_above: Any = 0.0
    atom: Any = 0.0
    atom_width: Any = 0.0
    spread: Any = 1.0

    @classmethod
    def stack(cls, columns: Sequence["Support"]) -> "Support":
        """In float64. ``softness`` and ``atom_width`` are ``None`` if no column needs them."""
        fields = torch.tensor(columns, dtype=torch.float64).view(-1, len(cls._fields))
        whole = cls(*(field.clone() for field in fields.T))
        softness, width = whole.softness, whole.atom_width
        return whole._replace(
            softness=softness.where(softness > 0, 1) if softness.any() else None,
            atom_width=width if width.any() else None,
        )

    def standardised(self, centre: Tensor, scale: Tensor) -> "Support":
        """That of ``(y - centre) / scale``."""
        places = "anchor", "low", "high", "floor", "ceiling", "atom"
        return Support(
            *(
                None if value is None else (value - centre * (name in places)) / scale
                for name, value in self._asdict().items()
            )
        )

    @property
    def is_real(self) -> bool:
        """Whether every value is its own latent."""
        restricted = (self.step > 0) | self.low.isfinite() | self.high.isfinite()
        return self.atom_width is None and not restricted.any()

    def observe(self, latent: Tensor) -> Tensor:
        """The value that each latent gives. It never decreases, and so carries quantiles."""
        return self.on_grid(self.unrounded(latent))

    def unrounded(self, latent: Tensor) -> Tensor:
        y, at_atom = latent, None
        if self.atom_width is not None:
            apart = y - self._stretched(self.atom)
            at_atom = apart.abs() < self.atom_width / 2
            y = y - apart.sign() * self.atom_width / 2
        if self.softness is not None:
            near, far = ((-(y - end).abs() / self.softness).exp().log1p() for end in self._limits)
            y = y.clamp(*self._limits) + self.softness * (near - far)
        return (y if at_atom is None else y.where(~at_atom, self.atom)).clamp(self.low, self.high)

    def on_grid(self, y: Tensor) -> Tensor:
        step = self.unit
        snapped = self.anchor + ((y - self.anchor) / step).round() * step
        per_unit = (1000 / step).round()  # dividing by it gives 6.3, and not 6.300000000000001
        tidy = (snapped * per_unit).round() / per_unit
        snapped = tidy.where((tidy - snapped).abs() < 1e-3 * step, snapped) + 0.0
        return snapped.where(self.step > 0, y).clamp(self.low, self.high)

    def cells(self, y: Tensor) -> Cells:
        """A value past a bound counts as the bound, and one off the grid centres its own cell."""
        y = y.clamp(self.low, self.high)
        at_low, at_high, at_atom = self.ends(y)
        lower, upper = (self._latent(y + side * self.step / 2) for side in (-1, 1))
        if self.atom_width is not None:
            half = self.atom_width / 2 * (at_atom & (self.step == 0))
            lower, upper = lower - half, upper + half
        lower, upper = lower.masked_fill(at_low, -math.inf), upper.masked_fill(at_high, math.inf)
        return Cells(lower, upper, self._latent(y), self._log_slope(y), self.unit.log())

    def threshold(self, y: Tensor) -> Tensor:
        """The greatest latent that gives a value of at most ``y``."""
        below = self.anchor + ((y - self.anchor) / self.unit + 1e-6).floor() * self.unit
        y = self.on_grid(below).where((self.step > 0) & (y >= self.low), y)
        return self.cells(y).upper.masked_fill(y < self.low, -math.inf)

    def dequantise(self, y: Tensor, uniform: Tensor, focus: float = 1) -> tuple[Tensor, Tensor]:
        """A latent that gives ``y``, and what to add to its log density to estimate y's score.

        It is uniform in a cell and exponential past a heap. A ``focus`` over 1 keeps it from the
        cell's ends, for training alone: the estimate then no longer holds.
        """
        y = y.clamp(self.low, self.high)
        cells, (at_low, at_high, at_atom) = self.cells(y), self.ends(y)
        inside = y + (uniform - 0.5) * self.step / focus
        latent, log_weight = self._latent(inside), self._log_slope(inside)
        width = cells.upper - cells.lower
        latent = latent.where(~at_atom, cells.lower + uniform * width)
        log_weight = log_weight.where(~at_atom, width.log() - cells.log_unit)
        exponential = -(-uniform).log1p()
        for is_there, depth, side in (at_low, self.depth_below, -1), (at_high, self.depth_above, 1):
            # An end that is no heap is filled like the other cells, but for a short tail.
            is_heap, edge = depth > self.step, self._latent(y - side * self.step / 2)
            as_cell = 0.5 + (uniform.lerp(exponential, END_TAIL) - 0.5) / focus
            beyond = depth * (exponential ** (1 / focus)).where(is_heap, as_cell)
            log_slope = exponential.where(is_heap, (1 + END_TAIL * uniform / (1 - uniform)).log())
            is_there = is_there & (depth > 0)
            latent = latent.where(~is_there, edge + side * beyond)
            log_weight = log_weight.where(~is_there, depth.log() + log_slope - cells.log_unit)
        return latent, log_weight

    def moments(
        self, latent: Tensor, weights: Tensor, spacing: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The mean and variance of y, by quadrature over the first dimension.

        Given the nodes' ``spacing``, one that straddles two cells of the grid is shared by them.
        """
        y, within = self.unrounded(latent), 0.0
        if spacing is None:
            y = self.on_grid(y)
        elif (self.step > 1e-3 * self.spread).any():
            place = (y - self.anchor) / self.unit
            fraction, reach = place - place.floor(), (spacing / self.unit).clamp(max=1)
            up = ((fraction - 0.5) / reach + 0.5).clamp(0, 1)
            y, within = y + (up - fraction) * self.step, up * (1 - up) * self.step.square()
        mean = (weights * y).sum(0).clamp(self.low, self.high)
        return mean, (weights * ((y - mean).square() + within)).sum(0)

    def is_mass(self, y: Tensor) -> Tensor:
        """Whether each value's score is far from a density: at a heap, or in a wide cell."""
        at_low, at_high, at_atom = self.ends(y)
        return at_low | at_high | at_atom | (self.step > COARSE * self.spread) & ~y.isnan()

    def is_outside(self, y: Tensor) -> Tensor:
        """Whether each value is past a bound, or plainly off a coarse grid."""
        off_grid = (y - self.on_grid(y)).abs() > self.step / 20
        return (self._miss(y) > 0) | off_grid & (self.step > COARSE * self.spread)

    def log_penalty(self, y: Tensor) -> Tensor:
        """What an impossible value scores below the nearest possible one; 0 for the others."""
        miss = self._miss(y)
        return (OUTSIDE - 2 * (miss / self.spread).log1p()) * (miss > 0)

    def log_outside(self, y: Tensor) -> Tensor:
        """:meth:`log_penalty`, with the nearest value's probability spread out into a density."""
        stretch = (self.spread.maximum(self.step) / self.unit).log()
        return self.log_penalty(y) - stretch * (self._miss(y) > 0)

    def _miss(self, y: Tensor) -> Tensor:
        # A bound that the softplus only tends to is as good as reached.
        low = self.floor.where(self.floor.isfinite() & (self.step == 0), self.low)
        high = self.ceiling.where(self.ceiling.isfinite() & (self.step == 0), self.high)
        few = self.high - self.low <= FEW_LEVELS * self.step
        miss = (y - self.on_grid(y).where(few, y.clamp(low, high))).abs().nan_to_num()
        return miss * (miss > self.step / 20)

    def ends(self, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Whether each value is at ``low``, at ``high``, and at the ``atom``."""
        at_low, at_high = y <= self.low + self.step / 4, y >= self.high - self.step / 4
        if self.atom_width is None:
            return at_low, at_high, torch.zeros_like(at_low)
        return at_low, at_high, ((y - self.atom).abs() <= self.step / 4) & (self.atom_width > 0)

    def _latent(self, y: Tensor) -> Tensor:
        if self.atom_width is None:
            return self._stretched(y)
        return self._stretched(y) + (y - self.atom).sign() * self.atom_width / 2

    def _stretched(self, y: Tensor) -> Tensor:
        """The inverse of the softplus."""
        if self.softness is None:
            return y
        near, far = ((-(-each).expm1()).log() for each in self._clearances(y))
        return y + self.softness * (near - far)

    def _log_slope(self, y: Tensor) -> Tensor:
        if self.softness is None:
            return torch.zeros_like(y)
        near, far = self._clearances(y)
        return (1 / near.expm1() + 1 / far.expm1()).log1p()

    def _clearances(self, y: Tensor) -> list[Tensor]:
        tiny = torch.finfo(y.dtype).tiny
        return [(gap / self.softness).clamp(min=tiny) for gap in (y - self.floor, self.ceiling - y)]

    @property
    def _limits(self) -> tuple[Tensor, Tensor]:
        return self.floor, self.ceiling

    @property
    def unit(self) -> Tensor:
        """What a cell's probability is divided by."""
        return self.step.where(self.step > 0, 1)
