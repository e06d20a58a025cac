"""The time of an FNP's training step and prediction, beside its encoder alone."""

import pyro
import torch
from common import compare, record, speed_arguments
from pyro.infer import SVI, Predictive, Trace_ELBO
from torch import nn

import pyroflow as pf
from pyroflow.nn.images import laid_out_for

CASES = [("lenet", 300, 100), ("mlp", 300, 512), ("mlp", 1000, 512), ("mlp", 60, 32)]


def lenet():
    return nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU()),
    )


def build(kind, references, leaves):
    rows = references + leaves
    if kind == "lenet":
        x, y = torch.rand(rows, 1, 28, 28), torch.randint(10, (rows,))
        encoder, head = lenet(), pf.nn.CategoricalHead(10, context=96, hidden=())
        sizes = {"u_features": 32, "z_features": 64}
    else:
        x, y = torch.randn(rows, 8), torch.randn(rows)
        encoder, head = pf.nn.MLP(8, 100, (100,)), pf.nn.NormalHead(context=40, hidden=(100,))
        sizes = {}
    reference, data = pf.split_reference((x, y), references)
    return pf.FNP(encoder, head, *reference, num_data=leaves, plus=True, **sizes), *data


def steps(kind, references):
    """Steps in a round, and in a whole call of fit, which is timed with all its setting up."""
    return (8, 30) if kind == "lenet" else (30, 1000 if references < 100 else 400)


def training(kind, references, batch, steps, fit_steps):
    fnp, x, y = build(kind, references, batch * 10)
    svi = SVI(fnp.model, fnp.guide, pyro.optim.Adam({"lr": 1e-4}), Trace_ELBO())
    encoder, both = fnp.process.encoder, torch.cat([fnp.process.reference_x, x[:batch]])
    both = laid_out_for(encoder, both)
    adam = torch.optim.Adam(encoder.parameters(), 1e-9, fused=True)

    def encoder_alone():
        for _ in range(steps):
            encoder(both).square().mean().backward()
            adam.step()
            adam.zero_grad()
        return steps

    def stock_svi():
        return len([svi.step(x[:batch], y[:batch]) for _ in range(steps)])

    def fit(replay=None):
        options = {"batch_size": batch, "learning_rate": 1e-4, "progress": False, "replay": replay}
        pf.fit(fnp, (x, y), epochs=fit_steps // 10, **options)
        return fit_steps

    return {"encoder": encoder_alone, "SVI": stock_svi, "fit": fit, "no replay": lambda: fit(False)}


def prediction(kind, references, rows):
    fnp, x, _ = build(kind, references, rows)
    predictive = Predictive(
        fnp.model, guide=fnp.guide, num_samples=100, parallel=True, return_sites=["y"]
    )
    return {
        "encoder": torch.no_grad()(
            lambda: fnp.process.encoder(laid_out_for(fnp.process.encoder, x))
        ),
        "predict": lambda: fnp.predict(x, num_samples=100),
        "Predictive": lambda: predictive(x),
    }


if __name__ == "__main__":
    quick = speed_arguments(__doc__).quick
    torch.manual_seed(0)
    for kind, references, batch in CASES[-1:] if quick else CASES:
        work = training(kind, references, batch, *((1, 10) if quick else steps(kind, references)))
        record(
            "fnp_speed",
            f"step, {kind}, R {references}, B {batch}",
            compare(work, 1 if quick else 5),
            not quick,
        )
    for kind, rows in [("mlp", 1)] if quick else [("lenet", 1000), ("mlp", 1000), ("mlp", 1)]:
        work = prediction(kind, 300, rows)
        record(
            "fnp_speed",
            f"prediction, {kind}, R 300, {rows} rows",
            compare(work, 1 if quick else 5),
            not quick,
        )
