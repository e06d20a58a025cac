"""Small programs in the styles of Pyro's examples, each with the answers that mathematics gives."""

from dataclasses import dataclass, field
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import config_enumerate
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal, init_to_mean
from pyro.infer.reparam import LocScaleReparam
from torch.distributions import constraints


@dataclass
class Example:
    """``build`` makes the program. ``scores`` are those of ``test``, which defaults to ``data``.

    ``means`` are the posterior's, and ``observed`` is what the export holds, both for ``data``.
    """

    build: Any
    data: tuple
    scores: Any
    means: dict
    observed: dict
    test: tuple | None = None
    epochs: int = 300
    options: dict = field(default_factory=dict)


def auto(model, guide=AutoNormal):
    return lambda: (model, guide(model))


def positive(name, value):
    return pyro.param(name, torch.as_tensor(value), constraint=constraints.positive)


def beta_guide(flips):
    pyro.sample("fairness", dist.Beta(positive("heads", 10.0), positive("tails", 10.0)))


def coin(observe, flips, observed):
    def model(flips):
        observe(pyro.sample("fairness", dist.Beta(10.0, 10.0)), flips)

    values = torch.as_tensor(flips)
    chance = (10 + values.sum()) / (20 + len(values))
    scores = dist.Bernoulli(chance).log_prob(values)
    return Example(lambda: (model, beta_guide), (flips,), scores, {"fairness": chance}, observed)


def coin_in_a_loop():
    def observe(fairness, flips):
        for i in range(len(flips)):
            pyro.sample(f"flip_{i}", dist.Bernoulli(fairness), obs=flips[i])

    flips = [torch.tensor(float(i % 5 < 4)) for i in range(10)]
    return coin(observe, flips, {"flip_3": flips[3], "flip_4": flips[4]})


def coin_as_one_event():
    def observe(fairness, flips):
        pyro.sample("flips", dist.Bernoulli(fairness).expand([len(flips)]).to_event(1), obs=flips)

    flips = (torch.rand(30) < 0.7).float()
    return coin(observe, flips, {"flips": flips})


def coin_in_a_loop_that_subsamples():
    def observe(fairness, flips):
        for i in pyro.plate("loop", len(flips), subsample_size=4):
            pyro.sample(f"flip_{i}", dist.Bernoulli(fairness), obs=flips[i])

    flips = (torch.arange(10) % 5 < 4).float()
    example = coin(observe, flips, {f"flip_{i}": flips[i] for i in range(10)})
    example.epochs = 150
    return example


def eight_schools():
    @poutine.reparam(config={"theta": LocScaleReparam(0.0)})
    def model(sigma, y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("schools", 8):
            theta = pyro.sample("theta", dist.Normal(mu, 0.6))
            pyro.sample("y", dist.Normal(theta, sigma), obs=y)

    y = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12]) / 10
    sigma = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18]) / 10
    spread = 0.36 + sigma**2
    variance = 1 / (1 + (1 / spread).sum())
    mu = variance * (y / spread).sum()
    means = {"mu": mu, "theta": mu + 0.36 / spread * (y - mu)}
    scores = dist.Normal(mu, (variance + spread).sqrt()).log_prob(y)
    return Example(
        auto(model, AutoMultivariateNormal), (sigma, y), scores, means, {"y": y}, epochs=800
    )


def regression_that_subsamples():
    def model(x, y):
        slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
        with pyro.plate("data", 250, subsample_size=100) as rows:
            mean = pyro.deterministic("mean", slope * x[rows])
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y[rows])

    x = torch.randn(320)
    y = 2 * x + torch.randn(320)
    slope = x[:250] @ y[:250] / (0.01 + x[:250] @ x[:250])
    scores = dist.Normal(slope * x[250:], 1.0).log_prob(y[250:])
    data, means = (x[:250], y[:250]), {"slope": slope, "mean": slope * x[:250]}
    return Example(auto(model), data, scores, means, {"y": y[:250]}, (x[250:], y[250:]), 150)


def latents_that_subsample():
    def model(y):
        with pyro.plate("data", len(y), subsample_size=40):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(z, 1.0), obs=pyro.subsample(y, event_dim=0))

    y, new = 2**0.5 * torch.randn(70), (2**0.5 * torch.randn(90)).clamp(-3, 3)
    scores = dist.Normal(0, 2**0.5).log_prob(new)
    return Example(auto(model), (y,), scores, {"z": y / 2}, {"y": y}, (new,), 600)


def autoencoder_whose_guide_subsamples():
    def build():
        encoder = torch.nn.Linear(2, 1)

        def model(x):
            with pyro.plate("data", len(x)) as rows:
                z = pyro.sample("z", dist.Normal(0.0, 1.0).expand([1]).to_event(1))
                pyro.sample("x", dist.Normal(z.expand(-1, 2), 1.0).to_event(1), obs=x[rows])

        def guide(x):
            pyro.module("encoder", encoder)
            with pyro.plate("data", len(x), subsample_size=64) as rows:
                pyro.sample("z", dist.Normal(encoder(x[rows]), positive("scale", 1.0)).to_event(1))

        return model, guide

    marginal = dist.MultivariateNormal(torch.zeros(2), 1 + torch.eye(2))
    x, new = marginal.sample((200,)), marginal.sample((50,))
    means = {"z": x.sum(1, keepdim=True) / 3}
    return Example(build, (x,), marginal.log_prob(new), means, {"x": x}, (new,), 150)


def hierarchy_with_group_covariates():
    def model(level, group, y):
        with pyro.plate("groups", len(level)):
            effect = pyro.sample("effect", dist.Normal(level, 1.0))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(effect[group], 1.0), obs=y)

    level, group = torch.tensor([-2.0, 0.0, 2.0]), torch.arange(600) // 200
    y = level[group] + 0.5 + torch.randn(600)
    effect = (level + y.view(3, 200).sum(1)) / 201
    scores = dist.Normal(effect[group], 1.0).log_prob(y)
    return Example(auto(model), (level, group, y), scores, {"effect": effect}, {"y": y})


def two_samples():
    def model(a, b):
        mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
        with pyro.plate("first", len(a)):
            pyro.sample("a", dist.Normal(mean, 1.0), obs=a)
        with pyro.plate("second", len(b)):
            pyro.sample("b", dist.Normal(mean, 2.0), obs=b)

    a, b = 1 + torch.randn(60), 1 + 2 * torch.randn(40)
    mean = (a.sum() + b.sum() / 4) / 70.01
    scores, options = dist.Normal(mean, 2.0).log_prob(b), {"plate": "second"}
    return Example(auto(model), (a, b), scores, {"mean": mean}, {"a": a, "b": b}, options=options)


def matrix_that_subsamples_both_ways():
    def model(y):
        columns = pyro.plate("columns", y.shape[1], subsample_size=2, dim=-1)
        rows = pyro.plate("rows", len(y), subsample_size=25, dim=-2)
        with columns as j:
            level = pyro.sample("level", dist.Normal(0.0, 10.0))
            with rows as i:
                pyro.sample("y", dist.Normal(level, 1.0), obs=y[i][:, j])

    y = torch.arange(3.0) + torch.randn(60, 3)
    scores = dist.Normal(y.mean(0), (1 + 1 / 60) ** 0.5).log_prob(y).sum(1)
    return Example(auto(model), (y,), scores, {"level": y.mean(0)}, {"y": y})


def enumerated_mixture():
    @config_enumerate
    def model(y):
        with pyro.plate("components", 2):
            locs = pyro.sample("locs", dist.Normal(torch.tensor([-3.0, 3.0]), 1.0))
        with pyro.plate("data", len(y)):
            assignment = pyro.sample("assignment", dist.Categorical(torch.tensor([0.3, 0.7])))
            pyro.sample("y", dist.Normal(locs[assignment], 1.0), obs=y)

    high = torch.rand(300) < 0.7
    y = torch.where(high, 4.0, -4.0) + torch.randn(300)
    locs = torch.stack([y[~high].mean(), y[high].mean()])
    joint = dist.Normal(locs, 1.0).log_prob(y[:, None]) + torch.tensor([0.3, 0.7]).log()
    means = {"locs": locs, "assignment": joint.softmax(1)[:, 1]}

    def build():
        return model, AutoNormal(
            poutine.block(model, hide=["assignment"]), init_loc_fn=init_to_mean
        )

    return Example(build, (y,), joint.logsumexp(1), means, {"y": y})


def hidden_markov_sequences():
    moves, start = torch.tensor([[0.9, 0.1], [0.2, 0.8]]), torch.tensor([0.5, 0.5])

    def model(series, lengths):
        centres = pyro.param("centres", torch.tensor([-0.5, 0.5]))
        with pyro.plate("sequences", len(series), subsample_size=40) as rows:
            state, lengths = None, lengths[rows]
            for t in pyro.markov(range(lengths.max())):
                with poutine.mask(mask=t < lengths):
                    chances = dist.Categorical(start if state is None else moves[state])
                    state = pyro.sample(f"state_{t}", chances, infer={"enumerate": "parallel"})
                    pyro.sample(f"y_{t}", dist.Normal(centres[state], 1.0), obs=series[rows, t])

    states = [dist.Categorical(start).sample((60,))]
    for _ in range(2):
        states.append(dist.Categorical(moves[states[-1]]).sample())
    series = 3 * torch.stack(states, 1) - 1.5 + torch.randn(60, 3)
    lengths = torch.where(torch.arange(60) < 40, 2, 3)

    def scores():  # at the fitted centres, which have no closed form
        def forward(rows):
            emissions = dist.Normal(pyro.param("centres").detach(), 1.0)
            steps = torch.stack([start.expand(2, 2), *[moves] * (rows.shape[1] - 1)])
            return dist.DiscreteHMM(torch.zeros(2), steps.log(), emissions).log_prob(rows)

        return torch.cat([forward(series[:40, :2]), forward(series[40:])])

    observed = {"y_0": series[:, 0], "y_2": series[:, 2].where(lengths > 2, torch.nan)}
    return Example(lambda: model, (series, lengths), scores, {}, observed, epochs=40)


def autoregression():
    def model(y):
        before = torch.cat([y.new_zeros(1), y[:-1]])
        mean = pyro.deterministic("mean", pyro.param("slope", torch.zeros(())) * before)
        with pyro.plate("time", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    y = torch.randn(700)
    for t in range(1, 700):
        y[t] += 0.8 * y[t - 1]
    before = torch.cat([y.new_zeros(1), y[:-1]])
    mean = before @ y / (before @ before) * before
    return Example(
        lambda: model, (y,), dist.Normal(mean, 1.0).log_prob(y), {"mean": mean}, {"y": y}
    )


def masked_measurements():
    def model(y, present):
        mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
        with pyro.plate("data", 600, subsample=torch.arange(len(y))), poutine.mask(mask=present):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    present = torch.rand(600) < 0.6
    y = (2 + torch.randn(600)).where(present, -99.0)
    mean = y[present].mean()
    scores, observed = dist.Normal(mean, 1.0).log_prob(y) * present, y.where(present, torch.nan)
    return Example(auto(model), (y, present), scores, {"mean": mean}, {"y": observed}, epochs=100)


def gaussian_process():
    def covariance(x):
        return (-(x[:, None] - x).square()).exp() + 0.1 * torch.eye(len(x))

    def model(x, y):
        level = pyro.param("level", torch.zeros(())).expand(len(x))
        pyro.sample("y", dist.MultivariateNormal(level, covariance(x)), obs=y)

    x = torch.linspace(0, 3, 40)
    y = dist.MultivariateNormal(torch.ones(40), covariance(x)).sample()
    weights = torch.linalg.solve(covariance(x), torch.ones(40))
    fitted = dist.MultivariateNormal((weights @ y / weights.sum()).expand(40), covariance(x))
    return Example(lambda: model, (x, y), fitted.log_prob(y)[None], {}, {"y": y})


EXAMPLES = [
    coin_in_a_loop,
    coin_as_one_event,
    coin_in_a_loop_that_subsamples,
    eight_schools,
    regression_that_subsamples,
    latents_that_subsample,
    autoencoder_whose_guide_subsamples,
    hierarchy_with_group_covariates,
    two_samples,
    matrix_that_subsamples_both_ways,
    enumerated_mixture,
    hidden_markov_sequences,
    autoregression,
    masked_measurements,
    gaussian_process,
]
