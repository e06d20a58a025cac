"""Amortised posteriors of sbibm's two moons and SLCP, against its reference posteriors."""

import argparse
import math
import time
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from common import c2st, record

import pyroflow as pf


def two_moons():
    first, second = pyro.sample("theta", dist.Uniform(-torch.ones(2), 1).to_event(1)).unbind(-1)
    angle = pyro.sample("angle", dist.Uniform(-math.pi / 2, math.pi / 2))
    radius = pyro.sample("radius", dist.Normal(0.1, 0.01))
    across = radius * angle.cos() + 0.25 - (first + second).abs() / 2**0.5
    along = radius * angle.sin() + (second - first) / 2**0.5
    pyro.deterministic("x", torch.stack([across, along], -1), event_dim=1)


def slcp():
    theta = pyro.sample("theta", dist.Uniform(-3 * torch.ones(5), 3).to_event(1))
    first, second, correlation = theta[..., 2] ** 2, theta[..., 3] ** 2, theta[..., 4].tanh()
    root = [first, 0 * first, correlation * second, (1 - correlation**2).sqrt() * second]
    root = torch.stack(root, -1).unflatten(-1, (2, 2))
    with pyro.plate("points", 4):
        pyro.sample(
            "x", dist.MultivariateNormal(theta[..., :2], scale_tril=root, validate_args=False)
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds sbibm/")
    parser.add_argument("task", choices=["two_moons", "slcp"])
    parser.add_argument("simulations", type=int)
    options = parser.parse_args()
    torch.manual_seed(0)
    start = time.process_time()
    guide = pf.amortize(
        {"two_moons": two_moons, "slcp": slcp}[options.task],
        num_simulations=options.simulations,
        latents=["theta"],
        observed=["x"],
        parallel=True,
        progress=False,
    )
    seconds = round(time.process_time() - start)
    truth = np.load(options.data / "sbibm" / f"{options.task}.npz")
    observations = truth["observation"].reshape(-1, *guide.simulator.shapes["x"])
    scores = [
        round(
            c2st(
                reference, guide.sample(num_samples=len(reference), observation={"x": x})["theta"]
            ),
            4,
        )
        for x, reference in zip(observations, truth["posterior"], strict=True)
    ]
    result = {"c2st": round(np.mean(scores), 4), "by observation": scores, "seconds": seconds}
    record("posteriors", f"{options.task}, {options.simulations}", result)
