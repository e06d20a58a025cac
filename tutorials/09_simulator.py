# %% [markdown]
# # 9. An amortised posterior for your simulator
#
# `pf.amortize` learns from a model's own simulations. It then gives the posterior for any
# observation at once. Our simulator is a drug's concentration in the blood, measured six times.

# %%
import time

import arviz as az
import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS

import pyroflow as pf

pyro.set_rng_seed(0)
hours = torch.tensor([0.5, 1.0, 2.0, 4.0, 8.0, 12.0])


def model(measured):
    absorption = pyro.sample("absorption", dist.LogNormal(0.0, 0.6))
    elimination = pyro.sample("elimination", dist.LogNormal(-1.5, 0.5))
    with pyro.plate("times", len(hours)):
        level = 10 * (1 - torch.exp(-absorption * hours)) * torch.exp(-elimination * hours)
        pyro.sample("measured", dist.Normal(level, 0.7), obs=measured)


patient = torch.tensor([3.9, 5.0, 6.8, 4.3, 2.6, 0.5])

# %% [markdown]
# The example argument only gives the shapes. `parallel=True` says that the model broadcasts, so
# that thousands of runs can share a call. `steps` is low to keep this page quick; leave it out.

# %%
guide = pf.amortize(model, (patient,), parallel=True, steps=1500, progress=False)
start = time.perf_counter()
draws = guide.sample(patient, num_samples=2000)
print(f"2,000 posterior draws in {time.perf_counter() - start:.2f} s")

# %% [markdown]
# ## Check it against NUTS
#
# This model has a likelihood, so MCMC can give the answer for one patient.

# %%
run = MCMC(NUTS(model), num_samples=600, warmup_steps=150, disable_progbar=True)
run.run(patient)
exact = run.get_samples()

_, ax = plt.subplots(figsize=(5, 4), layout="constrained")
for name, found in ("NUTS", exact), ("amortised", draws):
    ax.scatter(found["absorption"][:600], found["elimination"][:600], s=5, alpha=0.5, label=name)
ax.set(xlabel="absorption, per hour", ylabel="elimination, per hour")
ax.legend()
for name, values in exact.items():
    assert abs(draws[name].mean() - values.mean()) < 0.25 * values.std()
    assert 0.8 < draws[name].std() / values.std() < 1.25

# %% [markdown]
# `pf.to_arviz` takes the run to ArviZ. Importance weights check the guide with no MCMC at all:
# with Pareto k under 0.7, they also correct it.

# %%
print(az.summary(pf.to_arviz(run), kind="stats"))
weighted = guide.importance_sample(patient)
print(f"Pareto k {weighted.pareto_k:.2f}; {weighted.effective_size:.0f} effective draws of 4,000")
assert weighted.pareto_k < 0.7

# %% [markdown]
# ## Check it for all patients
#
# Simulation-based calibration draws new latents and data. If the guide is the posterior, the true
# latents rank uniformly among its draws. A guide that ignored the data would pass that too, so the
# report also ranks the joint density, and shows how much narrower than the prior the draws are.

# %%
print(report := pf.simulation_calibration(guide))
report.plot()
assert not report.problems
plt.show()
