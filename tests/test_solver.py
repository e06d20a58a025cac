import math

import pytest
import torch

import pyroflow as pf


@pytest.mark.parametrize(
    ("method", "order"), [("euler", 1), ("midpoint", 2), ("heun3", 3), ("rk4", 4)]
)
@pytest.mark.parametrize(("start", "end"), [(0.0, 1.0), (1.0, 0.0)])
def test_order_of_convergence(method, order, start, end):
    def error(steps):
        y = pf.Solver(method, steps).integrate(
            lambda t, y: y, torch.ones(1, 1).double(), start, end
        )
        return abs(y.item() - math.exp(end - start))

    assert math.log2(error(16) / error(32)) == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize("steps", [1, 7, 49])
def test_a_fixed_grid_takes_exactly_its_steps(steps):
    times = []
    pf.Solver("euler", steps).integrate(lambda t, y: times.append(t) or y, torch.ones(1, 1), 0, 1)
    assert len(times) == steps


@pytest.mark.parametrize("method", ["dopri5", "dopri8", "bosh3"])
@pytest.mark.parametrize(("start", "end"), [(0.0, 1.0), (1.0, 0.0), (0.0, 0.01)])
def test_the_field_is_only_asked_about_times_inside_the_interval(method, start, end):
    times = []
    pf.Solver(method).integrate(lambda t, y: times.append(t) or 0 * y, torch.ones(1, 1), start, end)
    assert min(start, end) - 1e-7 <= min(times) <= max(times) <= max(start, end) + 1e-7
    assert {t.dtype for t in times} == {torch.float32}


def test_easy_rows_do_not_make_a_hard_row_less_accurate():
    def error(rows):
        rate = torch.zeros(rows, 1)
        rate[0] = 30
        y = pf.Solver().integrate(lambda t, y: rate * (rate * t).cos(), torch.zeros(rows, 1), 0, 1)
        return abs(y[0].item() - math.sin(30))

    assert error(10_000) <= 1.01 * error(1) < 2e-3


def test_a_stiff_field_runs_out_of_budget():
    with pytest.raises(pf.SolverError, match=r"max_evaluations=500.*stiff"):
        pf.Solver(max_evaluations=500).integrate(lambda t, y: -1e5 * y, torch.ones(1, 1), 0, 1)


@pytest.mark.parametrize("solver", [pf.Solver(), pf.Solver("rk4", 4)])
@pytest.mark.parametrize("onset", [-1.0, 0.6])
def test_a_field_that_turns_nan_is_named(solver, onset):
    with pytest.raises(pf.SolverError, match="not finite"):
        solver.integrate(lambda t, y: y * (torch.nan if t > onset else 1), torch.ones(1, 1), 0, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "magic"}, "method is 'magic'"),
        ({"method": "rk4"}, "steps of 'rk4' is None"),
        ({"steps": 4}, "takes tolerance"),
        ({"tolerance": 0}, "tolerance is 0"),
    ],
)
def test_impossible_settings(options, message):
    with pytest.raises(ValueError, match=message):
        pf.Solver(**options)
