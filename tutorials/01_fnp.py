# %% [markdown]
# # 1. An FNP under stock SVI
#
# A Functional Neural Process predicts a row from the training rows that resemble it, and is unsure
# where there are none. `pf.FNP` is the published model, with an ordinary Pyro `model` and `guide`.
# We train it with `SVI`, and check it in ArviZ.
#
# The data are a noisy curve, with a gap in the middle.

# %%
import arviz as az
import matplotlib.pyplot as plt
import pyro
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO

import pyroflow as pf

pyro.set_rng_seed(0)
NOISE = 0.2


def simulate(rows):
    x = torch.cat([-2 + 1.5 * torch.rand(rows // 2), 0.5 + 1.5 * torch.rand(rows // 2)])
    return x[:, None], torch.sin(3 * x) + NOISE * torch.randn(rows)


(x_train, y_train), (x_test, y_test) = simulate(300), simulate(400)

# %% [markdown]
# ## Build it
#
# Some training rows become the *references*, which the model keeps. The others are the *leaves*.
# The encoder gives each row an embedding $u$, and the row draws *parents* among the references
# near it. Their messages give it a latent $z$, and the likelihood maps $z$ to a distribution of
# $y$. [Tutorial 5](05_fnp_equations.py) writes all this out in plain Pyro.

# %%
(reference_x, reference_y), (x, y) = pf.split_reference((x_train, y_train), 60)
encoder = pf.nn.MLP(1, 64, hidden=(64,))  # any module from rows to features
likelihood = pf.nn.NormalHead(context=8)  # any module from z to a distribution
fnp = pf.FNP(encoder, likelihood, reference_x, reference_y, num_data=len(x), z_features=8)

# %% [markdown]
# ## Train it
#
# Each step takes all the references and a batch of leaves. The model scales the batch up to
# `num_data`, the number of leaves.

# %%
svi = SVI(fnp.model, fnp.guide, pyro.optim.ClippedAdam({"lr": 0.01, "lrd": 0.998}), Trace_ELBO())
for _ in range(1500):
    batch = torch.randperm(len(x))[:120]
    svi.step(x[batch], y[batch])

# %% [markdown]
# ## Predict
#
# `predict` gives a distribution for each row. Among the data its mean follows the curve. In the gap
# a row has few parents or none. With none, its $z$ comes from the prior, so the band widens.
#
# Outside the data that can fail, because a learned embedding may put a far input next to the
# references. Our variant, [`pf.ResidualFNP`](../docs/residual_fnp.md), keeps the inputs' distances.

# %%
_, ax = plt.subplots(figsize=(7, 3.5), layout="constrained")
pf.plot_regression({"Mean and two standard deviations": fnp}, x_train, y_train, axes=[ax])
ax.set(xlabel="x", ylabel="y", ylim=(-2.5, 2.5))

near, gap = fnp.predict(x_test), fnp.predict(torch.zeros(1, 1), num_samples=500)
error = (near.mean - torch.sin(3 * x_test[:, 0])).square().mean().sqrt()
print(f"Distance from the true curve: {error:.2f}")
print(f"Spread: {near.stddev.mean():.2f} among the data, {gap.stddev.item():.2f} in the gap")
assert error < NOISE
assert gap.stddev > 1.5 * near.stddev.mean()

# %% [markdown]
# The model can name the references behind a prediction. Pyro's `Predictive` gives the same
# predictions as `predict`, as joint draws of any sites that you ask for.

# %%
query = torch.tensor([[1.0]])
parents = reference_x[fnp.parents(query, k=3).indices[0], 0]
print("The likeliest parents of x = 1 lie at", parents.numpy().round(2))
assert (parents - 1).abs().max() < 0.3

draws = Predictive(fnp.model, guide=fnp.guide, num_samples=500, parallel=True)(query)
assert abs(draws["y"].mean() - fnp.predict(query, num_samples=500).mean) < 0.1

# %% [markdown]
# ## Check it in ArviZ
#
# Give `pf.to_arviz` rows that the model has not seen. The group `predictions` holds draws of their
# $y$. Their 90% intervals should hold nine in ten of the observed values, and often hold more.

# %%
data = pf.to_arviz(fnp, x_test, y_test, num_samples=500)
print(az.summary(data, group="predictions", kind="stats").head())

low, high = az.hdi(data, 0.9, group="predictions")["y"].to_numpy().T
observed = data.observed_data["y"].to_numpy()
coverage = ((low < observed) & (observed < high)).mean()
print(f"90% intervals hold {coverage:.0%} of the test rows")
assert 0.83 < coverage < 0.99

# %% [markdown]
# In a posterior predictive check, the observed distribution of $y$ should look like one more of
# the simulated ones. ArviZ renamed this plot in version 1.

# %%
plot_ppc = az.plot_ppc if az.__version__.startswith("0.") else az.plot_ppc_dist
plot_ppc(data)
plt.show()
