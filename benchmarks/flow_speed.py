"""The time of a flow's log_prob and sample, beside flow_matching and zuko with the same weights."""

import copy

import torch
from common import compare, record, speed_arguments
from flow_matching.solver import ODESolver
from mixtures import mixture
from zuko.transforms import FreeFormJacobianTransform

import pyroflow as pf
from pyroflow.flows import bound

TOLERANCES = [10 ** (-k / 2) for k in range(6, 16)]


def trained_flow(dimension, depth, epochs):
    x = mixture(dimension).sample((12_000,))
    x = ((x - x.mean(0)) / x.std(0)).float()
    flow = pf.Flow(dimension, depth=depth)
    flow.units.settle()  # the peers have no units
    pf.fit(flow, x[:10_000], epochs=epochs, batch_size=256, progress=False)
    return flow.requires_grad_(False), x[10_000:]


def peers(flow):
    """By task and package, a function of points and of the solver's settings."""

    def velocity(t, x):
        t = t.clamp(0, 1)  # dopri5 steps past the end unless it is told not to
        return bound.velocity(bound.gain(t) * flow.field(x, t.expand(len(x), 1), None), x, t)

    solver, source = ODESolver(velocity), flow.source.log_prob

    def zuko(start, tolerance):
        ends = {"t0": start, "t1": 1 - start, "atol": tolerance, "rtol": tolerance}
        return FreeFormJacobianTransform(velocity, exact=True, **ends)

    def zuko_log_prob(x, tolerance):
        noise, log_volume = zuko(1.0, tolerance).call_and_ladj(x)
        return source(noise) + log_volume

    def settings(tolerance=None, steps=None):
        if steps:
            return {"method": "rk4", "step_size": 1 / steps}
        return {"method": "dopri5", "step_size": None, "atol": tolerance, "rtol": tolerance}

    return {
        "log_prob": {
            "flow_matching": lambda x, **how: solver.compute_likelihood(
                x, source, exact_divergence=True, **settings(**how)
            )[1],
            "zuko": zuko_log_prob,
        },
        "sample": {
            "flow_matching": lambda x, **how: solver.sample(x, **settings(**how)),
            "zuko": lambda x, tolerance: zuko(0.0, tolerance)(x),
        },
    }


def run(flow, task, points, solver):
    flow.solver = solver
    return flow().log_prob(points) if task == "log_prob" else flow().decode(points)


def measure(flow, task, points, rounds):
    """Our default against each peer at the loosest tolerance that is as accurate on average."""
    exact = run(copy.deepcopy(flow).double(), task, points.double(), pf.Solver())
    work = {"pyroflow": lambda: run(flow, task, points, pf.Solver())}
    errors = {"pyroflow": (work["pyroflow"]() - exact).abs().mean().item()}
    for name, peer in peers(flow)[task].items():
        for tolerance in TOLERANCES:
            work[name] = lambda peer=peer, tolerance=tolerance: peer(points, tolerance=tolerance)
            errors[name] = (work[name]() - exact).abs().mean().item()
            if errors[name] <= 1.5 * errors["pyroflow"]:
                break
    on_grid = peers(flow)[task]["flow_matching"]
    work["pyroflow, rk4"] = lambda: run(flow, task, points, pf.Solver("rk4", 32))
    work["flow_matching, rk4"] = lambda: on_grid(points, steps=32)
    if task == "sample":
        student = copy.deepcopy(flow)  # untrained, which takes the same time
        student.distilled_steps.fill_(4)
        work["pyroflow, distilled"] = lambda: student().decode(points)
    return compare(work, rounds) | {"errors": {k: float(f"{e:.2g}") for k, e in errors.items()}}


if __name__ == "__main__":
    quick = speed_arguments(__doc__).quick
    torch.manual_seed(0)
    for dimension, depth in [(2, 2)] if quick else [(2, 2), (16, 2), (16, 6)]:
        flow, x = trained_flow(dimension, depth, 1 if quick else 40)
        for rows in [10] if quick else [10, 2000 if depth == 2 else 500]:
            for task, points in (("log_prob", x[:rows]), ("sample", flow.source.sample(rows))):
                with torch.no_grad():
                    result = measure(flow, task, points, 1 if quick else 3)
                case = f"{task}, {dimension} dimensions, depth {depth}, {rows} rows"
                record("flow_speed", case, result, not quick)
