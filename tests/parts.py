"""Each public layer, head, manifold and option, with arguments that are not the defaults.

At the commit of format 1, `python tests/parts.py` wrote `pickles/parts.*`.
"""

import json
import lzma
import pickle
from pathlib import Path

import pandas as pd
import pyro.distributions as dist
import torch
from torch import nn

import pyroflow as pf

OLD = Path(__file__).parent / "pickles"


def ramp(*shape):
    return (torch.arange(torch.Size(shape).numel()) * 7 % 11 - 5).view(shape) / 8


X, IMAGES, LABELS = ramp(9, 3), ramp(2, 1, 5, 6), torch.arange(9) % 2
NAMED = pd.DataFrame(X.numpy(), columns=["a", "b", "c"])
HEAD = {"context": 3, "hidden": (2,)}
SIZES = {"num_data": 9, "u_features": 2, "z_features": 1}


class Scaled(pf.Flow):
    """A user's subclass, with a weight and a setting of its own."""

    def __init__(self):
        super().__init__(3, hidden=2, solver=pf.Solver("rk4", 16))
        self.factor, self.shift = nn.Parameter(torch.ones(())), 0.25

    def forward(self):
        return dist.Normal(self.factor * super().forward().decode(X) + self.shift, 1)


def call(*inputs):
    return lambda part: part(*inputs)


def score(value):
    return lambda head: head(X).log_prob(value)


def draw(*context):
    return lambda flow: flow(*context).sample((2,))


def residual(likelihood, y):
    encoder = pf.nn.PeriodicMLP(3, (2,), members=2)
    return pf.ResidualFNP(encoder, likelihood, X, y, num_data=9, neighbours=3, prefix="r")


def flow(*arguments, **options):
    return pf.Flow(*arguments, hidden=2, **options)


# By name: how to build it, and what to ask it.
PARTS = {
    "MLP": (lambda: pf.nn.MLP(3, 2, (4, 3)), call(X)),
    "SetEncoder": (lambda: pf.nn.SetEncoder(3), call(X[None])),
    "Encoder": (lambda: pf.nn.Encoder(3, 3, hidden=2, depth=2), call(X, X)),
    "image Encoder": (lambda: pf.nn.Encoder((1, 5, 6), hidden=2, convolutional=True), call(IMAGES)),
    "Decoder": (lambda: pf.nn.Decoder(3, (2, 2), hidden=2, depth=1), call(X)),
    "image Decoder": (lambda: pf.nn.Decoder(3, (1, 5, 6), hidden=2, convolutional=True), call(X)),
    "ConvEncoder": (lambda: pf.nn.ConvEncoder((1, 5, 6), 2, jitter=0.27), call(IMAGES)),
    "PeriodicMLP": (
        lambda: pf.nn.PeriodicMLP(3, (2, 3), members=2, periodic=[2], waves=1, strength=0.5),
        lambda part: part(X) + part.penalty(),
    ),
    "Standardizer": (lambda: pf.nn.Standardizer(3, only=X[0] < 0).observe(X), call(X)),
    "NormalHead": (lambda: pf.nn.NormalHead(3, min_scale=0.5, **HEAD), score(X)),
    "StudentTHead": (lambda: pf.nn.StudentTHead(**HEAD), score(X[:, 0])),
    "CountHead": (lambda: pf.nn.CountHead(context=3, network=nn.Linear(3, 1)), score(LABELS)),
    "BernoulliHead": (lambda: pf.nn.BernoulliHead(3, **HEAD), score(X.sign().abs())),
    "CategoricalHead": (lambda: pf.nn.CategoricalHead(3, **HEAD), score(LABELS)),
    "ConvField": (
        lambda: flow((1, 5, 6), 3, field=pf.nn.ConvField((1, 5, 6), 3, hidden=4)),
        draw(X[0]),
    ),
    "Sphere": (
        lambda: flow(pf.Sphere(), field=pf.nn.DenseField(3, hidden=4, outputs=3, max_frequency=3)),
        draw(),
    ),
    "Product": (lambda: flow(pf.Product(pf.Torus(1), pf.Euclidean(2)), depth=3), draw()),
    "RigidFrames": (lambda: flow(pf.RigidFrames(2)), draw()),
    "source rows": (lambda: flow(3, source=X, coupling=pf.OptimalTransport(4)), draw()),
    "path": (
        lambda: flow(2, 3, path=pf.LinearPath(0.1), encoder=nn.Linear(3, 2), times=2),
        lambda part: part(X).at(0.5).sample(),
    ),
    "times": (
        lambda: flow(3, path=pf.TrigonometricPath(), time_distribution=dist.Beta(1.0, 0.5)),
        lambda part: part().at(0.5).log_prob(X) + part.time_distribution.mean,
    ),
    "FunctionalProcess": (
        lambda: pf.FunctionalProcess(
            nn.Linear(3, 2), NAMED, LABELS, classes=2, free_bits=0, **SIZES
        ),
        lambda part: part.draw(NAMED, 2)[1],
    ),
    "FNP on dicts": (
        lambda: pf.FNP(Summed(), pf.nn.NormalHead(context=1), {"a": X, "b": X}, X[:, 0], **SIZES),
        lambda part: part.predict({"b": X, "a": -X}, 2).mean,
    ),
    "FPVAE": (
        lambda: pf.FPVAE(
            pf.nn.MLP(6, 2, ()),
            pf.nn.CountHead(3, context=6, hidden=()),
            (8 * X).abs(),
            reference_covariates=X,
            reference_exposure=1 + X[:, 0].abs(),
            reference_batch=4,
            **SIZES,
        ),
        lambda part: (
            part.decode(*part.codes().loc.split([2, 1], 1), part.conform(X, X, X[:, 0] + 1)).mean
        ),
    ),
    "Numbers": (
        lambda: residual(
            pf.Numbers(3, context=2, members=2, components=2, skewed=True), X
        ).double(),
        lambda part: part.predict(-X).mean,
    ),
    "Classes": (
        lambda: residual(pf.Classes(2, context=2, members=2, hidden=(3,)), LABELS),
        lambda part: part.predict(-X).probs,
    ),
    "any conditional": (
        lambda: residual(pf.nn.NormalHead(**HEAD), X[:, 0]),
        lambda part: part.predict(-X).mean,
    ),
    "subclass": (Scaled, lambda part: part().mean),
}


class Summed(nn.Module):
    def forward(self, x):
        return x["a"] + 2 * x["b"]


def built():
    """All of them, with weights that compress well."""
    torch.manual_seed(0)
    parts = nn.ModuleDict({name: build() for name, (build, _) in PARTS.items()})
    for weight in parts.parameters():
        weight.data.copy_(ramp(*weight.shape) / max(1, weight.numel()) ** 0.25)
    return parts


def own_code():
    return Summed(), Scaled()


@torch.no_grad()
def answers(parts):
    found = {}
    for name, (_, ask) in PARTS.items():
        torch.manual_seed(0)
        found[name] = ask(parts[name]).flatten()[-6:].tolist()
    return found


if __name__ == "__main__":
    import parts

    pf.save(saved := parts.built(), path := OLD / "parts")
    (OLD / "parts.safetensors.xz").write_bytes(lzma.compress(path.read_bytes()))
    (OLD / "parts.pickle.xz").write_bytes(lzma.compress(pickle.dumps(saved)))
    (OLD / "parts.json").write_text(json.dumps(parts.answers(saved)) + "\n")
    path.unlink()
