# %% [markdown]
# # 3. A functional process in your own model
#
# `pf.FunctionalProcess` is an FNP without its likelihood. It gives each row a latent $z$, and your
# model says what follows. So you can write down the part that you want to interpret, and leave the
# rest to the process.
#
# Six clinics count their patients' visits. A count depends on the clinic, on how many years the
# patient was followed, and in an unknown way on three measurements $x$. How do the clinics differ?

# %%
import arviz as az
import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoGuideList, AutoMultivariateNormal

import pyroflow as pf

pyro.set_rng_seed(0)
CLINICS = list("ABCDEF")
truth = torch.tensor([-0.6, -0.3, -0.1, 0.1, 0.3, 0.6])


def simulate(rows):
    x, clinic, years = torch.randn(rows, 3), torch.randint(6, (rows,)), 1 + 2 * torch.rand(rows)
    log_rate = 0.5 + truth[clinic] + torch.sin(2 * x[:, 0]) + 0.5 * x[:, 1].tanh()
    return x, clinic, years, torch.poisson(years * log_rate.exp())


train, test = simulate(1000), simulate(400)

# %% [markdown]
# ## The model
#
# $$\text{visits}_i \sim \text{NegativeBinomial}(\mu_i, \text{shape}), \qquad
# \log \mu_i = \log \text{years}_i + \text{level}_{\text{clinic}(i)} + w^\top z_i + b$$
#
# `process.model(x)` samples the graph and $z$, and returns the plate to observe the rows in. Here
# the references carry no labels, so their messages come from $x$ alone.
#
# The intercept $b$ can trade places with the mean of the levels. Only their differences are
# identified, so we record those as `effect`.


# %%
class Visits(pf.Module):  # like PyroModule, but two instances never share weights
    def __init__(self, reference_x, num_data):
        super().__init__()
        encoder = pf.nn.MLP(3, 32, hidden=(32,))
        self.process = pf.FunctionalProcess(encoder, reference_x, num_data=num_data, z_features=4)
        self.line = torch.nn.Linear(4, 1)

    def model(self, x, clinic, years, visits=None):
        shape = pyro.sample("shape", dist.LogNormal(2.0, 2.0))
        with pyro.plate("clinic", len(CLINICS)):
            level = pyro.sample("level", dist.Normal(0.0, 1.0))
            pyro.deterministic("effect", level - level.mean(), event_dim=0)
        _, leaves = self.process.model(x)
        with leaves.plate:
            log_mean = years.log() + level[clinic] + self.line(leaves.z)[:, 0]
            likelihood = dist.NegativeBinomial(shape, logits=log_mean - shape.log())
            pyro.sample("visits", likelihood, obs=visits)


(reference_x, *_), leaves = pf.split_reference(train, 40)
program = Visits(reference_x, num_data=len(leaves[0]))

# %% [markdown]
# ## The guide, and stock SVI
#
# An autoguide takes your own sites, and the process brings the guide for its own.

# %%
guide = AutoGuideList(program.model)
guide.append(AutoMultivariateNormal(pyro.poutine.block(program.model, expose=["level", "shape"])))
guide.append(lambda x, *rest: program.process.guide(x))

svi = SVI(program.model, guide, pyro.optim.ClippedAdam({"lr": 0.02, "lrd": 0.997}), Trace_ELBO())
for _ in range(800):
    svi.step(*leaves)

# %% [markdown]
# ## Did the process help?
#
# On held-out patients, it beats a model that knows the clinics and years but ignores $x$.


# %%
def without_x(x, clinic, years, visits):
    shape = pyro.sample("plain_shape", dist.LogNormal(2.0, 2.0))
    level = pyro.sample("plain_level", dist.Normal(0.0, 1.0).expand([len(CLINICS)]).to_event(1))
    with pyro.plate("patients", len(x)):
        logits = years.log() + level[clinic] - shape.log()
        pyro.sample("visits", dist.NegativeBinomial(shape, logits=logits), obs=visits)


plain = without_x, AutoMultivariateNormal(without_x)
pf.fit(plain, train, epochs=300, batch_size=1000, progress=False)
print(table := pf.compare({"with the process": (program.model, guide), "without x": plain}, test))
assert table.difference["without x"] < -4 * table.difference_error["without x"]

# %% [markdown]
# ## The effects, in ArviZ
#
# Dimensions take the names of their plates, and `coords` labels them. The draws of a guide are
# independent, so R-hat and ESS would say nothing: ask for `kind="stats"`.

# %%
data = pf.to_arviz((program.model, guide), test, num_samples=300, coords={"clinic": CLINICS})
summary = az.summary(data, var_names="effect", kind="stats", round_to=3)
print(summary.assign(truth=truth.double().round(decimals=1)))
assert ((summary["mean"] - truth.numpy()).abs() < 4 * summary["sd"]).all()
assert summary["sd"].max() < 0.1

az.plot_forest(data, var_names=["effect"], combined=True)
plt.tight_layout()
plt.show()

# %% [markdown]
# These intervals treat the networks' weights as known. That does little harm here, because patients
# were assigned to clinics at random. If your groups differ in $x$, follow
# [the manual's recipe](../docs/fnp.md#inside-your-own-model), whose coverage is measured.
