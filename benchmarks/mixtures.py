"""KL divergence from mixtures of known density, beside zuko's spline flow for the same time."""

import argparse
import copy
import math
import time

import torch
import zuko
from common import record
from torch import distributions as dist

import pyroflow as pf

ROWS, COMPONENTS = 20_000, 8


def mixture(dimension):
    """Turned, stretched Gaussians, in columns whose scales run from 1e-3 to 1e3."""
    options = {"dtype": torch.float64}
    turns = torch.linalg.qr(torch.randn(COMPONENTS, dimension, dimension, **options))[0]
    roots = turns * (0.2 + 0.6 * torch.rand(COMPONENTS, 1, dimension, **options))
    means = torch.randn(COMPONENTS, dimension, **options) * 3 / dimension**0.25
    parts = dist.MultivariateNormal(means, roots @ roots.mT)
    plain = dist.MixtureSameFamily(dist.Categorical(torch.ones(COMPONENTS, **options)), parts)
    scales = torch.logspace(-3, 3, dimension, **options)
    return dist.TransformedDistribution(plain, dist.AffineTransform(0, scales, event_dim=1))


def spline_flow(x, seconds):
    """zuko's NSF, helped as ours is: standardised columns, a cosine schedule, averaged weights,
    and the checkpoint that does best on a tenth of the rows."""
    loc, scale = x.mean(0), x.std(0)
    validation, train = ((x - loc) / scale).float().tensor_split([len(x) // 10])
    flow = zuko.flows.NSF(x.shape[1], transforms=4, hidden_features=(128, 128))
    average, best, best_score = copy.deepcopy(flow), None, -math.inf
    adam = torch.optim.Adam(flow.parameters(), fused=True)
    start, steps = time.process_time(), 0
    while (done := (time.process_time() - start) / seconds) < 1:
        adam.param_groups[0]["lr"] = 1e-3 * (1 + math.cos(math.pi * done))
        for batch in train[torch.randperm(len(train))].split(256):
            adam.zero_grad()
            (-flow().log_prob(batch).mean()).backward()
            adam.step()
            steps += 1
            with torch.no_grad():
                torch._foreach_lerp_(
                    [*average.parameters()], [*flow.parameters()], 10 / (9 + steps)
                )
        with torch.no_grad():
            if (score := average().log_prob(validation).mean()) > best_score:
                best, best_score = copy.deepcopy(average), score
    return lambda x: best().log_prob(((x - loc) / scale).float()) - scale.log().sum()


def divergence(truth, log_prob, test):
    with torch.no_grad():
        gaps = truth.log_prob(test) - torch.as_tensor(log_prob(test))
    return [round(gaps.mean().item(), 4), round(gaps.std().item() / len(gaps) ** 0.5, 4)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dimensions", type=int, nargs="+")
    for dimension in parser.parse_args().dimensions:
        torch.manual_seed(dimension)
        truth = mixture(dimension)
        x, test = truth.sample((ROWS,)), truth.sample((10_000,))
        start = time.process_time()
        ours = pf.FlowDensity(random_state=0).fit(x)
        seconds = time.process_time() - start
        result = {
            "pyroflow": divergence(truth, ours.score_samples, test),
            "zuko": divergence(truth, spline_flow(x, seconds), test),
            "seconds": round(seconds),
        }
        record("mixtures", f"{dimension} dimensions", result)
