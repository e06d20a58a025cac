# %% [markdown]
# # Quickstart
#
# Three models on data that ship with scikit-learn: an FNP that classifies digits and names the
# training digits behind each answer, an FNP with intervals on a table, and an FP-VAE with a flow
# as its prior. The pictures go to `outputs/`.

# %%
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import pyro
import torch
from pyro.infer import SVI, Trace_ELBO
from sklearn.datasets import load_diabetes, load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from torch import nn
from tqdm.auto import trange

import pyroflow as pf

pyro.set_rng_seed(0)
outputs = Path("outputs")
outputs.mkdir(exist_ok=True)


def save_figure(name):
    plt.savefig(outputs / name, dpi=120, bbox_inches="tight")


# %% [markdown]
# ## 1. Digits, with a plain SVI loop
#
# Some training rows become the *references*; the others, the *leaves*, take parents among them.
# The encoder is any torch module. The likelihood maps z, which sums up the parents, to a label.

# %%
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
x_train, x_test, y_train, y_test = train_test_split(
    images, torch.tensor(digits.target), test_size=0.2, random_state=0, stratify=digits.target
)
(reference_x, reference_y), (x, y) = pf.split_reference((x_train, y_train), 150)

encoder = nn.Sequential(
    *(nn.Conv2d(1, 16, 3, padding=1), nn.SiLU(), nn.Conv2d(16, 32, 3, stride=2, padding=1)),
    *(nn.SiLU(), nn.Flatten(), nn.Dropout(0.3), nn.Linear(512, 128), nn.SiLU()),
)
likelihood = pf.nn.CategoricalHead(10, context=32)
classifier = pf.FNP(encoder, likelihood, reference_x, reference_y, num_data=len(x))

adam = pyro.optim.ClippedAdam({"lr": 3e-3, "lrd": 0.998})
svi = SVI(classifier.model, classifier.guide, adam, Trace_ELBO())
for _ in trange(120, desc="FNP on digits", unit="epoch"):
    for batch in torch.randperm(len(x)).split(100):
        svi.step(x[batch], y[batch])

accuracy = (classifier.predict(x_test).probs.argmax(-1) == y_test).float().mean()
print(f"Digits: test accuracy {accuracy:.1%} on {len(y_test)} images")
assert accuracy >= 0.97

queries = x_test[:10]
pf.plot_parents(queries[:, 0], reference_x[:, 0], classifier.parents(queries, k=5))
save_figure("digit_parents.png")

# %% [markdown]
# ## 2. A table, with `pf.fit`
#
# `fit` stops when the validation rows stop improving. Networks want standardised inputs; the
# target stays in its own units, and so do the densities.

# %%
features, target = load_diabetes(return_X_y=True, scaled=False)
a_train, a_test, b_train, b_test = train_test_split(
    features, target, test_size=0.25, random_state=0
)
a_train, a_val, b_train, b_val = train_test_split(a_train, b_train, test_size=0.2, random_state=0)
(reference_a, reference_b), (a, b) = pf.split_reference((a_train, b_train), 60)

encoder = nn.Sequential(pf.nn.Standardizer(10).observe(a), pf.nn.MLP(10, 64, hidden=(64,)))
likelihood = pf.nn.NormalHead(context=32)
regressor = pf.FNP(encoder, likelihood, reference_a, reference_b, num_data=len(a))
pf.fit(regressor, (a, b), validation=(a_val, b_val))

b_test = torch.tensor(b_test, dtype=torch.float32)
log_likelihood = pf.log_likelihood(regressor, (a_test, b_test)).mean()
baseline = torch.distributions.Normal(b.mean(), b.std()).log_prob(b_test).mean()
level = regressor.predict(a_test).cdf(b_test)
coverage = ((level > 0.05) & (level < 0.95)).float().mean()
print(f"Diabetes: test log-likelihood {log_likelihood:.2f} a row ({baseline:.2f} ignoring inputs)")
print(f"Diabetes: 90% intervals cover {coverage:.1%} of {len(b_test)} test rows")
assert log_likelihood > baseline
assert 0.8 < coverage < 0.98

# %% [markdown]
# ArviZ compares the test targets with draws from the model.

# %%
checks = pf.to_arviz(regressor, a_test, b_test)
checks.to_netcdf(outputs / "diabetes.nc")
if az.__version__.startswith("0."):
    az.plot_ppc(checks, num_pp_samples=50, random_seed=0)
else:
    az.plot_ppc_dist(checks, num_samples=50)
save_figure("diabetes_predictive_check.png")

# %% [markdown]
# ## 3. New digits from an FP-VAE with a flow prior
#
# `fit` trains the flow by flow matching, with no ODE solve. The pixels have 17 grey levels;
# a little noise makes them continuous, as a Normal decoder needs.

# %%
pixels = x_train.flatten(1)
pixels = (16 * pixels + torch.rand_like(pixels)) / 17
reference_pixels, leaf_pixels = pf.split_reference(pixels, 150)
decoder = pf.nn.NormalHead(64, context=8 + 8, hidden=(128, 128), min_scale=0.3)
vae = pf.FPVAE(
    pf.nn.MLP(64, 128),
    decoder,
    reference_pixels,
    num_data=len(leaf_pixels),
    prior=pf.Flow(8),
    u_features=8,
    z_features=8,
)
pf.fit(vae, leaf_pixels, epochs=150)

samples = vae.generate(500).mean.clamp(0, 1)
pf.plot_images(samples[:60].reshape(6, 10, 8, 8)).set_title("New digits from the FP-VAE")
save_figure("digit_samples.png")

reader = LogisticRegression(C=10, max_iter=1000).fit(pixels, y_train)
readings = reader.predict_proba(samples)
legible = (readings.max(1) > 0.8).mean()
print(f"Samples: a linear classifier is over 80% sure of the digit in {legible:.0%} of them")
assert legible > 0.6
assert len(set(readings.argmax(1))) == 10

# %%
print(f"\nWritten to {outputs.resolve()}:")
for path in sorted([*outputs.glob("digit_*.png"), *outputs.glob("diabetes*")]):
    print(f"  {path.name}")
