# %% [markdown]
# # 8. A flow prior and a flow decoder in your own model
#
# We start from an ordinary VAE in Pyro, and swap its prior and its decoder for flows. The data are
# hard for Normals: three clusters, with skewed noise in each.

# %%
import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO

import pyroflow as pf

pyro.set_rng_seed(0)
centres = torch.tensor([[-2.0, -1.0], [0.0, 1.0], [1.5, -1.5]])
data = centres[torch.randint(3, (4200,))] + dist.Gamma(2.0, 5.0).sample((4200, 2))
train, test = data[:4000], data[4000:]


class VAE(pf.Module):  # like PyroModule, but two instances never share weights
    def __init__(self):
        super().__init__()
        self.encoder = pf.nn.NormalHead(1, context=2)
        self.prior = lambda: dist.Normal(torch.zeros(1), 1.0).to_event(1)
        self.decoder = pf.nn.NormalHead(2, context=1, hidden=(64, 64))

    def model(self, x=None, size=1):
        with pyro.plate("data", size if x is None else len(x)):
            z = pyro.sample("z", self.prior())
            return pyro.sample("x", self.decoder(z), obs=x)

    def guide(self, x):
        with pyro.plate("data", len(x)):
            pyro.sample("z", self.encoder(x))


# %% [markdown]
# ## The two lines that change
#
# A `Flow` is called as a head is, and returns a distribution. The model and guide stay as they are.


# %%
class FlowVAE(VAE):
    def __init__(self):
        super().__init__()
        self.prior = pf.Flow(1, hidden=32)
        self.decoder = pf.Flow(2, context=1, hidden=64, depth=3)


# %% [markdown]
# ## Stock SVI
#
# `pf.matching` scores the flows by a bound that needs no ODE solve, so the loss is still a negative
# ELBO. It does nothing to a model with no flow.

# %%
models = {"Normal": VAE(), "flows": FlowVAE()}
for vae in models.values():
    adam = pyro.optim.ClippedAdam({"lr": 0.01, "lrd": 0.998})
    svi = SVI(pf.matching(vae.model), vae.guide, adam, Trace_ELBO())
    for _ in range(1500):
        svi.step(train[torch.randint(len(train), (256,))])

# %% [markdown]
# ## Everything else uses the model itself
#
# Without `pf.matching`, a flow has its exact density and samples by its ODE. So `Predictive`
# works, and so does the importance sampling in `pf.compare`.

# %%
_, axes = plt.subplots(1, 3, figsize=(10, 3.2), sharex=True, sharey=True, layout="constrained")
samples = {
    name: Predictive(m.model, num_samples=1)(size=2000)["x"][0] for name, m in models.items()
}
for (name, points), ax in zip(({"data": train[:2000]} | samples).items(), axes, strict=True):
    ax.scatter(*points.T, s=2)
    ax.set(title=name, xlim=(-3, 4), ylim=(-2.5, 3.5))

print(table := pf.compare(models, test, num_samples=50, parallel=True))
assert table.difference["Normal"] < -2 * table.difference_error["Normal"]
plt.show()
