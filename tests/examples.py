"""Small models, and exact answers, that several test files use."""

import pyro
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO

import pyroflow as pf
from pyroflow.flows import bound


class GaussianField(pf.nn.Field):
    """The exact field for data N(loc + context, scale^2), by conditioning two joint Normals."""

    def __init__(self, loc, scale):
        super().__init__()
        self.register_buffer("loc", torch.as_tensor(loc))
        self.register_buffer("scale", torch.as_tensor(scale))

    def forward(self, x, t, embedding):
        loc = self.loc if embedding is None else self.loc + embedding
        s2, variance = t**2 + (1 - t) ** 2, (t * self.scale) ** 2 + (1 - t) ** 2
        return (t * (self.scale**2 - 1) * x / s2 + loc) / variance / bound.gain(t)


def perturbed(module, size=0.1):
    """A new flow is exactly N(0, I), which would let a broken one pass."""
    with torch.no_grad():
        for weight in module.parameters():
            weight.add_(size * torch.randn_like(weight) / weight.numel() ** 0.1)
    return module


def small_fnp(references=6, leaves=8, features=3, classes=None, **options):
    x = torch.randn(references + leaves, features)
    y = torch.arange(len(x)) % classes if classes else x[:, 0] + 0.1 * torch.randn(len(x))
    options = {"u_features": 2, "z_features": 4, **options}
    context = options["z_features"] + options["u_features"] * options.get("plus", False)
    if classes:
        head = pf.nn.CategoricalHead(classes, context=context, hidden=(8,))
    else:
        head = pf.nn.NormalHead(context=context, hidden=(8,))
    encoder = options.pop("encoder", None) or pf.nn.MLP(features, 8, (8,))
    fnp = pf.FNP(encoder, head, x[:references], y[:references], num_data=leaves, **options)
    return fnp, x[references:], y[references:]


def small_vae(references=6, leaves=8, prior="normal", decoder="normal", **options):
    x = torch.randn(references + leaves, 3)
    x = (x > 0).float() if decoder == "bernoulli" else x
    head = {
        "normal": lambda: pf.nn.NormalHead(3, context=4, hidden=(16,)),
        "bernoulli": lambda: pf.nn.BernoulliHead(3, context=4, hidden=(16,)),
        "flow": lambda: pf.Flow(3, 4, hidden=16),
    }[decoder]()
    vae = pf.FPVAE(
        pf.nn.MLP(3, 8, (8,)),
        head,
        x[:references],
        num_data=leaves,
        prior=pf.Flow(2, hidden=16) if prior == "flow" else None,
        u_features=2,
        z_features=2,
        **options,
    )
    return vae, x[references:]


def no_guide(*args, **kwargs):
    pass


def train(model, guide, *args, steps=3, lr=0.01, elbo=None):
    svi = SVI(pf.matching(model), guide, pyro.optim.Adam({"lr": lr}), elbo or Trace_ELBO())
    return [svi.step(*args) for _ in range(steps)]


def traces(model, guide, *args):
    guide_trace = poutine.trace(guide).get_trace(*args)
    return poutine.trace(poutine.replay(model, guide_trace)).get_trace(*args), guide_trace


def flat_weights(module):
    return torch.cat([weight.detach().flatten() for weight in module.parameters()])


def assert_mean(draws, expected, sigmas=4.5):
    """The mean over the first dimension is ``expected``, to within its Monte Carlo error."""
    error = draws.std(0) / len(draws) ** 0.5
    assert ((draws.mean(0) - expected).abs() <= sigmas * error + 1e-6).all(), (
        draws.mean(0),
        expected,
        error,
    )
