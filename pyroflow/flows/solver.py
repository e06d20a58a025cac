"""ODE solves whose accuracy holds for every row, and that fail with a cause."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyroflow.core.checks import check_count, check_positive

ADAPTIVE = ("dopri5", "dopri8", "bosh3")
FIXED = ("euler", "midpoint", "heun3", "rk4")
MAX_CHANGE = 0.1  # in nats, and in standard deviations


class SolverError(RuntimeError):
    """The ODE could not be solved to the accuracy asked for."""


@dataclass(frozen=True)
class Solver:
    """How a flow integrates its ODE, with torchdiffeq.

    Args:
        method: ``"dopri5"``, ``"dopri8"`` or ``"bosh3"``, which adapt their steps, or
            ``"euler"``, ``"midpoint"``, ``"heun3"`` or ``"rk4"``, which take ``steps``.
        steps: The number of equal steps of a fixed-grid method. A density is solved a second
            time on half as many, and raises :class:`SolverError` if it moves by over 0.1.
        tolerance: An adaptive method's error per step, relative and absolute, for every entry
            of every row. The default is 1e-4 in float32 and 1e-7 in float64.
        max_evaluations: An adaptive method raises :class:`SolverError` past this many.

    >>> Solver().integrate(lambda t, y: y, torch.ones(1, 1), 0.0, 1.0).round(decimals=3)
    tensor([[2.7180]])
    """

    method: str = "dopri5"
    steps: int | None = None
    tolerance: float | None = None
    max_evaluations: int = 10_000

    def __post_init__(self) -> None:
        if self.method not in ADAPTIVE + FIXED:
            raise ValueError(f"method is {self.method!r}. Pass one of {ADAPTIVE + FIXED}.")
        needed, unused = ("steps", "tolerance") if self.method in FIXED else ("tolerance", "steps")
        if (value := getattr(self, unused)) is not None:
            raise ValueError(f"{unused} is {value}, but {self.method!r} takes {needed} instead.")
        if self.method in FIXED:
            check_count(f"steps of {self.method!r}", self.steps)
        if self.tolerance is not None:
            check_positive("tolerance", self.tolerance)
        check_count("max_evaluations", self.max_evaluations)

    def integrate(
        self, derivative: Callable[[Tensor, Tensor], Tensor], y: Tensor, start: float, end: float
    ) -> Tensor:
        """Carry ``y`` from ``start`` to ``end``; ``derivative(t, y)`` sees no t outside them."""
        from torchdiffeq import odeint  # it loads SciPy, which is slow

        if not len(y) or start == end:
            return y
        times = y.new_tensor([start, end])
        if self.steps is not None:
            grid = torch.linspace(start, end, self.steps + 1, dtype=y.dtype, device=y.device)
            options = {"grid_constructor": lambda *_: grid}
            result = odeint(derivative, y, times, method=self.method, options=options)[-1]
            if not result.isfinite().all():
                raise SolverError(
                    f"The solution is not finite after {self.steps} steps of {self.method!r}. "
                    "Check the weights for NaN, or use the adaptive default, Solver()."
                )
            return result
        tolerance = self.tolerance or (1e-7 if y.dtype == torch.float64 else 1e-4)
        return odeint(
            _Budgeted(derivative, self.max_evaluations),
            y,
            times,
            rtol=tolerance,
            atol=tolerance,
            method=self.method,
            options={
                "norm": _worst_entry,
                "step_t": times[1:],
                "first_step": 0.1,
                "safety": 0.75,  # the field stiffens toward the data, so bolder steps are rejected
                "dtype": y.dtype,
            },
        )[-1]

    def check_converged(self, result: Tensor, solve: Callable[["Solver"], Tensor]) -> None:
        """Raise unless a fixed grid's ``result`` is about what ``solve`` gives on another grid.

        A grid that is too coarse gives a number that is no density, and that training exploits.
        """
        if self.steps is None or not result.numel():
            return
        steps = self.steps // 2 or 2
        with torch.no_grad():
            change = (solve(replace(self, steps=steps)) - result).nan_to_num().abs().max()
        if change > MAX_CHANGE:
            raise SolverError(
                f"A density has not converged: its solve moves by {change:.2g} between {steps} "
                f"and {self.steps} steps of {self.method!r}. Take more, or use Solver()."
            )


def _worst_entry(error: Tensor) -> Tensor:
    # torchdiffeq's mean over the batch lets easy rows hide a hard one. NaN rejects the step.
    return error.detach().abs().max().nan_to_num(nan=torch.inf)


class _Budgeted:
    def __init__(self, derivative: Callable[[Tensor, Tensor], Tensor], budget: int) -> None:
        self.derivative = derivative
        self.budget = budget
        self.evaluations = 0

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        self.evaluations += 1
        if self.evaluations > self.budget:
            raise SolverError(
                f"The solver used max_evaluations={self.budget} and is at t={float(t):.4g}: the "
                "field is stiff, as it becomes on discrete or exactly collinear data. Add a little "
                "noise to such data, or pass a Solver with a larger tolerance or max_evaluations."
            )
        return self.derivative(t, y)

    def callback_step(self, t: Tensor, y: Tensor, step: Tensor) -> None:
        if step < torch.finfo(step.dtype).eps:
            raise SolverError(
                f"The solver's step vanished at t={float(t):.4g}: the field is not finite there, "
                f"or too stiff for {y.dtype}. Check the weights for NaN and the input for huge "
                "values, or use float64."
            )
