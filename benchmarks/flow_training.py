"""CPU seconds until a flow has the test NLL that a tuned torchcfm model ends with."""

import copy
import itertools
import math
import time

import torch
from common import record, speed_arguments, time_to_reach
from flow_matching.solver import ODESolver
from mixtures import ROWS, mixture
from torch import nn
from torchcfm import ConditionalFlowMatcher

import pyroflow as pf

GRID = [*itertools.product((128, 256), (3e-3, 1e-2))]  # widths and learning rates


class Velocity(nn.Module):
    """Three hidden layers on x and waves of t."""

    def __init__(self, dimension, width):
        super().__init__()
        self.network = pf.nn.MLP(dimension + 9, dimension, (width,) * 3)

    def forward(self, x, t):
        t = t.clamp(0, 1).expand(len(x))[:, None]
        angles = t * torch.arange(1, 5) * torch.pi
        return self.network(torch.cat([x, t, angles.cos(), angles.sin()], 1))


def train_peer(x, seconds, width, rate):
    """With our help: standardised columns, a cosine schedule, fused Adam and averaged weights."""
    matcher, network = ConditionalFlowMatcher(), Velocity(x.shape[1], width)
    average = copy.deepcopy(network).requires_grad_(False)
    adam = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99), fused=True)
    weights, averages = [*network.parameters()], [*average.parameters()]
    start, steps = time.process_time(), 0
    while (done := (time.process_time() - start) / seconds) < 1:
        adam.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * done)) / 2
        batch = x[torch.randint(len(x), (256,))]
        t, points, wanted = matcher.sample_location_and_conditional_flow(
            torch.randn_like(batch), batch
        )
        adam.zero_grad()
        (network(points, t) - wanted).square().mean().backward()
        adam.step()
        steps += 1
        with torch.no_grad():
            torch._foreach_lerp_(averages, weights, 10 / (9 + steps))
    return average


@torch.no_grad()
def peer_nll(network, x):
    source = pf.Euclidean(x.shape[1]).noise_log_prob
    how = {"method": "dopri5", "step_size": None, "atol": 1e-4, "rtol": 1e-4}
    solved = ODESolver(network).compute_likelihood(x, source, exact_divergence=True, **how)
    return -solved[1].mean().item()


def measure(dimension, seed, seconds, rows, grid):
    torch.manual_seed(seed)
    truth = mixture(dimension)
    raw = truth.sample((ROWS + 2 * rows,))
    x, validation, test = ((raw - raw.mean(0)) / raw.std(0)).float().split([ROWS, rows, rows])
    best = min(grid, key=lambda how: peer_nll(train_peer(x, seconds / 2, *how), validation))
    target = peer_nll(train_peer(x, seconds, *best), test)

    def through_fit(epochs):
        pf.fit(flow := pf.Flow(dimension), x, epochs=epochs, progress=False)
        return torch.no_grad()(lambda: flow().log_prob(test).mean().item())

    def estimator(steps):
        model = pf.FlowDensity(max_steps=steps, random_state=0).fit(x)
        return lambda: model.score(test)

    true_nll = -(truth.log_prob(raw[-rows:]).mean() + raw.std(0).log().sum()).item()
    return {
        "true NLL": round(true_nll, 3),
        "torchcfm": {"settings": best, "seconds": seconds, "NLL": round(target, 3)},
        "fit": time_to_reach(-target, through_fit, 2 if rows < 100 else 10, seconds),
        "FlowDensity": time_to_reach(-target, estimator, 1 if rows < 100 else 600, seconds),
    }


if __name__ == "__main__":
    quick = speed_arguments(__doc__).quick
    torch.set_num_threads(1)
    for dimension in [2] if quick else [2, 8, 16]:
        budget = (0.05, 50, GRID[:1]) if quick else (30, 2000, GRID)
        result = measure(dimension, 100 + dimension, *budget)
        record("flow_training", f"{dimension} dimensions", result, not quick)
