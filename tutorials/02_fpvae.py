# %% [markdown]
# # 2. An FP-VAE with a flow prior
#
# An FP-VAE is a variational autoencoder whose prior is made of training rows, so you can point at
# the rows that you want more of. We build `pf.FPVAE` from its parts, train it with `SVI`, and check
# it in ArviZ.
#
# The data are digits. Their pixels have 17 grey levels, and a little noise makes them continuous,
# as a Normal decoder needs.

# %%
import copy

import arviz as az
import matplotlib.pyplot as plt
import pyro
import torch
from pyro.infer import SVI, Trace_ELBO
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC

import pyroflow as pf

pyro.set_rng_seed(0)
levels, labels = load_digits(return_X_y=True)
pixels = (torch.tensor(levels).float() + torch.rand(levels.shape)) / 17
train, test, train_labels, _ = train_test_split(pixels, labels, random_state=0)
read = SVC().fit(train, train_labels).predict  # only to check our claims


def show(rows):
    images = torch.stack([images[:12].clamp(0, 1) for images in rows.values()])
    pf.plot_images(images.unflatten(-1, (8, 8))).set_yticks(range(len(rows)), rows)


# %% [markdown]
# ## Build it
#
# A row has two latents. Its embedding $u$ comes from the prior, here a flow, and picks its parents
# among the references. Its $z$ is drawn near the code of one of them. The decoder sees both.

# %%
U, Z = 4, 8
reference, leaves = pf.split_reference(train, 80)
vae = pf.FPVAE(
    encoder=pf.nn.MLP(64, 128, hidden=(128,)),
    decoder=pf.nn.NormalHead(64, context=Z + U, hidden=(128, 128), min_scale=0.3),
    reference_x=reference,
    num_data=len(leaves),
    prior=pf.Flow(U, hidden=64),
    u_features=U,
    z_features=Z,
)

# %% [markdown]
# ## Train it
#
# A flow's exact density takes an ODE solve. `pf.matching` puts a flow matching bound in its place,
# so a step solves nothing and the loss is still a negative ELBO.

# %%
adam = pyro.optim.ClippedAdam({"lr": 0.006, "lrd": 0.998})
svi = SVI(pf.matching(vae.model), vae.guide, adam, Trace_ELBO())
for _ in range(800):
    svi.step(leaves[torch.randperm(len(leaves))[:128]])

# %% [markdown]
# Outside `pf.matching`, the flow has its exact density. It fits the embeddings of held-out digits
# better than the standard Normal that it started as.

# %%
with torch.no_grad():
    u = vae.embed(test)
    gain = vae.prior().log_prob(u) - torch.distributions.Normal(0, 1).log_prob(u).sum(1)
print(f"The flow gains {gain.mean():.2f} nats a digit")
assert gain.mean() > 1

# %% [markdown]
# ## New digits, and the references behind them
#
# `generate` returns the decoder's distribution, whose mean leaves out the pixel noise. With `like`,
# it gives variations on your examples.

# %%
samples = vae.generate(300).mean
parents = reference[vae.parents(samples, k=1).indices[:, 0]]
variations = vae.generate(100, like=test[:100]).mean
show({"samples": samples, "parents": parents, "examples": test, "variations": variations})

like_parent = (read(samples) == read(parents)).mean()
like_example = (read(variations) == read(test[:100])).mean()
print(f"The same digit as the parent: {like_parent:.0%}; as the example: {like_example:.0%}")
assert like_parent > 0.5
assert like_example > 0.7

# %% [markdown]
# ## Other references, with no retraining
#
# Give a copy twenty 4s as its references. The networks stay as they are, and it draws 4s.
# `set_reference` also [calibrates](../docs/fpvae.md#the-calibrated-prior): it fits the prior to the
# new references, and keeps the flow only if that scores better.

# %%
fours, steered = train[train_labels == 4][:20], copy.deepcopy(vae)
steered.set_reference(fours)
new = steered.generate(300).mean
show({"before": samples, "references": fours, "after": new})

before, after = ((read(images) == 4).mean() for images in (samples, new))
print(f"Samples read as a 4: {before:.0%} before, {after:.0%} after")
assert before < 0.3
assert after > 0.8

# %% [markdown]
# ## Check it in ArviZ
#
# In the export, `posterior` holds each held-out row's latents, and `posterior_predictive` its
# reconstructions. `predictions` holds new rows from the prior, which is the harder test.

# %%
data = pf.to_arviz(vae, test, num_samples=40, dims={"x": ["row", "pixel"]})
print(az.summary(data, var_names="u", coords={"row": [0]}, kind="stats"))

# %% [markdown]
# New digits have as much ink as real ones on average. But the check also finds a flaw that the
# pictures hide: the amount varies too little.

# %%
ink = az.extract(data, group="predictions", var_names="x").sum("pixel")
real_ink = data.observed_data["x"].sum("pixel")
_, ax = plt.subplots(figsize=(5, 3), layout="constrained")
ax.hist(real_ink, 25, density=True, color="0.7", label="held-out digits")
ax.hist(ink.to_numpy().ravel(), 60, density=True, histtype="step", label="new digits")
ax.set(xlabel="ink: the sum of the pixels", ylabel="density")
ax.legend()
assert abs(ink.mean() - real_ink.mean()) < 0.3 * real_ink.std()
assert 0.6 < ink.std() / real_ink.std() < 0.95
plt.show()
