"""What a default flow costs: as the prior of a user's VAE, and as `FlowDensity`."""

import pyro
import pyro.distributions as dist
import torch
import zuko
from common import compare, record, speed_arguments
from mixtures import mixture
from pyro.infer import SVI, Trace_ELBO

import pyroflow as pf

VAES = [(784, 400, 20), (20, 64, 4)]  # the sizes of x, of a hidden layer, and of z
BATCH = 128


def vae_steps(size, hidden, latents, has_flow, count):
    encoder, flow = pf.nn.NormalHead(latents, context=size, hidden=(hidden,)), pf.Flow(latents)
    decoder = pf.nn.BernoulliHead(size, context=latents, hidden=(hidden,))
    x = torch.rand(BATCH, size).round()

    def model(x):
        with pyro.plate("data", len(x)):
            prior = flow() if has_flow else dist.Normal(torch.zeros(latents), 1).to_event(1)
            pyro.sample("x", decoder(pyro.sample("z", prior)), obs=x)

    def guide(x):
        with pyro.plate("data", len(x)):
            pyro.sample("z", encoder(x))

    trained = pf.matching(model) if has_flow else model
    svi = SVI(trained, guide, pyro.optim.Adam({"lr": 1e-4}), Trace_ELBO())
    return lambda: len([svi.step(x) for _ in range(count)])


def densities(rows, max_steps):
    """A spline flow takes the same time whether or not it is trained."""
    x, test = mixture(8).sample((rows + 1000,)).tensor_split([rows])
    ours = pf.FlowDensity(max_steps=max_steps, random_state=0).fit(x)
    spline = zuko.flows.NSF(8, transforms=4, hidden_features=(128, 128)).requires_grad_(False)
    points = torch.randn(test.shape)
    return {
        "FlowDensity.score_samples": lambda: ours.score_samples(test),
        "FlowDensity.sample": lambda: ours.sample(1000),
        "spline log_prob": lambda: spline().log_prob(points),
        "spline sample": lambda: spline().sample((1000,)),
    }


if __name__ == "__main__":
    quick = speed_arguments(__doc__).quick
    torch.manual_seed(0)
    for sizes in VAES:
        work = {
            name: vae_steps(*sizes, name == "flow", 1 if quick else 40)
            for name in ("Normal", "flow")
        }
        record("flow_defaults", f"step, VAE {sizes}", compare(work, 1 if quick else 9), not quick)
    work = densities(*((50, 1) if quick else (5000, None)))
    record("flow_defaults", "1,000 rows, 8 dimensions", compare(work, 1 if quick else 3), not quick)
