"""A small model of each kind that can be saved, and the answers that it must keep giving.

`python tests/kinds.py` adds the files of the current format version to `saved/`, for its release.
"""

import json
import lzma
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from examples import perturbed, small_fnp, small_vae
from pyro.infer.autoguide import AutoNormal
from torch.distributions import constraints

import pyroflow as pf
from pyroflow.core import archive

SAVED = Path(__file__).parent / "saved"
STEPS = np.arange(40.0)
NUMBERS = np.c_[np.sin(STEPS), np.cos(3 * STEPS) ** 3]
POINTS = torch.tensor(np.c_[NUMBERS, np.sin(7 * STEPS)]).float()
TABLE = pd.DataFrame(
    {
        "size": np.where(STEPS % 7 == 0, np.nan, NUMBERS[:, 0]),
        "count": pd.array(STEPS % 5, dtype="Int64"),
        "town": np.array(["Århus", "Bern", "Cork"])[STEPS.astype(int) % 3],
        "band": pd.cut(NUMBERS[:, 1], [-2, 0, 2]),
        "day": pd.Timestamp("2020-01-01", tz="Europe/Paris") + pd.to_timedelta(STEPS**2, "D"),
    }
)
LABELS = np.where(NUMBERS[:, 0] > 0, "up", "down")
FEW = {"max_steps": 1, "random_state": 0}


def simulator(x=None):
    pyro.sample("x", dist.Normal(pyro.sample("mean", dist.Normal(0, 1)), 0.5), obs=x)


def own_program():
    """Plain functions, with a flow, a ``pyro.param`` and an autoguide."""
    flow = pf.Flow(2, 1, hidden=4)

    def model(x):
        shift = pyro.sample("shift", dist.Normal(0, 1))
        stretch = pyro.param("stretch", torch.ones(()), constraint=constraints.positive)
        with pyro.plate("data", len(x)):
            pyro.sample("x", flow(shift + stretch * x[:, 2:]), obs=x[:, :2])

    return model, AutoNormal(model)


def _own_fitted():
    pf.fit(program := own_program(), POINTS, epochs=10, learning_rate=0.05, progress=False)
    return program


def _own_answers(program):
    model, guide = program
    guide(POINTS)
    given = pyro.condition(model, guide.median())
    return [pf.log_likelihood(given, POINTS[:3]), pyro.param("stretch"), guide.scales.shift]


def _residual():
    encoder = pf.nn.PeriodicMLP(3, (4,), members=2)
    fnp = pf.ResidualFNP(
        encoder, pf.Numbers(context=4, members=2), POINTS, POINTS[:, 0], num_data=40
    )
    fnp.set_reference(POINTS[:20], POINTS[:20, 1], weight=1 + POINTS[:20, 2] ** 2)
    return fnp


def _vae():
    vae = perturbed(small_vae(prior="flow", decoder="bernoulli", augment=torch.bernoulli)[0])
    vae.set_reference(POINTS.abs().round())
    return vae


def _images():
    layers = torch.nn.Conv2d(1, 2, 2), torch.nn.BatchNorm2d(2), torch.nn.Flatten()
    x, y = POINTS.view(10, 1, 4, 3), torch.arange(10) % 2
    head = pf.nn.CategoricalHead(2, context=32, hidden=())
    return pf.FNP(torch.nn.Sequential(*layers), head, x, y, num_data=1)


def _flow_density():
    model = pf.FlowDensity(pf.Torus(2), **FEW).fit(NUMBERS)
    perturbed(model.density_.flow.field.last, 1.0)
    return model


def _flow_regressor():
    model = pf.FlowRegressor(**FEW).fit(TABLE, pd.DataFrame(NUMBERS, columns=["a", "b"]))
    perturbed(model.density_.flow.field.last, 1.0)
    return model


# By name: how to build it, its answers that need no random numbers, and what load needs.
KINDS = {
    "FNPRegressor": (
        lambda: pf.FNPRegressor(**FEW).fit(TABLE, NUMBERS[:, 1]),
        lambda m: [
            *m.predict(TABLE[:3], True),
            m.parents(TABLE[:3], 1)[0],
            m.novelty_threshold(0.3),
        ],
    ),
    "FNPClassifier": (
        lambda: pf.FNPClassifier(**FEW).fit(NUMBERS, LABELS),
        lambda m: [m.log_prob(NUMBERS[:3], LABELS[:3])],
    ),
    "FPAutoencoder": (
        lambda: pf.FPAutoencoder(**FEW).fit(TABLE, covariates=LABELS),
        lambda m: [m.transform(TABLE[:3], covariates=LABELS[:3]), m.program_.calibration.widths],
    ),
    "FlowDensity": (_flow_density, lambda m: [m.score_samples(NUMBERS[:3])]),
    "FlowRegressor": (_flow_regressor, lambda m: [m.log_prob(TABLE[:3], NUMBERS[:3])]),
    "Flow": (
        lambda: perturbed(
            pf.Flow(2, 1, hidden=4, support=constraints.interval(-2, 2), source=dist.Laplace(0, 1))
        ),
        lambda m: [m(POINTS[:3, 2:]).log_prob(POINTS[:3, :2])],
    ),
    "FNP": (lambda: small_fnp(plus=True)[0], lambda m: [*m.parents(POINTS[:3], 2)]),
    "FNP on images": (_images, lambda m: [m.process.embed(POINTS.view(10, 1, 4, 3))]),
    "ResidualFNP": (_residual, lambda m: [m.predict(POINTS[-3:]).log_prob(POINTS[-3:, 1])]),
    "FPVAE": (_vae, lambda m: [m.calibrated_prior().of_u().log_prob(POINTS[:3, :2])]),
    "AmortizedGuide": (
        lambda: pf.amortize(
            simulator, (torch.zeros(()),), num_simulations=50, steps=1, progress=False
        ),
        lambda m: [m.density.log_prob(POINTS[:3, :1].double(), POINTS[:3, 1:2].double())],
        lambda: simulator,
    ),
    "own program": (_own_fitted, _own_answers, own_program),
}


def answers(kind, model):
    with torch.no_grad():
        found = KINDS[kind][1](model)
        return np.concatenate([np.ravel(torch.as_tensor(part).detach()) for part in found]).tolist()


def load(kind, path):
    return pf.load(path, *(make() for make in KINDS[kind][2:]))


if __name__ == "__main__":
    (folder := SAVED / str(archive.VERSION)).mkdir()
    expected = {}
    for kind, (build, *_) in KINDS.items():
        torch.manual_seed(0)
        pyro.clear_param_store()
        pf.save(build(), path := folder / kind)
        _, tree, tensors = archive.read(path, "model of pf.save")
        for name, tensor in tensors.items():  # coarse weights compress well
            if tensor.numel() > (500 if tree["entries"][int(name)]["weight"] else 5000):
                tensor.copy_((tensor * 4).round() / 4 * (torch.rand_like(tensor) < 0.1) + 0.0)
        archive.write(path, "model of pf.save", tree, tensors)
        pyro.clear_param_store()
        expected[kind] = answers(kind, load(kind, path))
        (folder / f"{kind.replace(' ', '_')}.xz").write_bytes(lzma.compress(path.read_bytes()))
        path.unlink()
    (folder / "answers.json").write_text(json.dumps(expected) + "\n")
