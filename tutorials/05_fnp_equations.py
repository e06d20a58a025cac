# %% [markdown]
# # 5. The FNP from its equations
#
# We write the Functional Neural Process in plain Pyro, train it on a toy regression, and end with
# a script for your own arrays.
#
# The data lie in two clusters, with a gap between them.

# %%
import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.neural_network import MLPRegressor
from torch import nn

import pyroflow as pf

pyro.set_rng_seed(0)
x = torch.cat([0.5 * torch.rand(60), 0.8 + 0.2 * torch.rand(30)])
y = x + torch.sin(4 * x) + torch.sin(13 * x) + 0.1 * torch.randn(90)
x, y = ((x - x.mean()) / x.std())[:, None], (y - y.mean()) / y.std()
(x_ref, y_ref), (x_leaf, y_leaf) = pf.split_reference((x, y), 50)

# %% [markdown]
# ## The model
#
# Some rows are *references*, and the others are *leaves*. Each row gets an embedding $u_i$, and
# picks parents among the references near it:
#
# $$A_{ij} \sim \text{Bernoulli}\big(\exp(-|u_i - u_j|^2 / 2s)\big)$$
#
# Among the references, $j$ may be a parent of $i$ only if $t(u_j) < t(u_i)$, where
# $t(u) = \sum_k \log \Phi(u_k)$. That makes their graph $G$ acyclic. Each parent sends a message,
# computed from its $x_j$ and $y_j$. Their average is the mean and log-scale of the child's $z_i$,
# and $y_i \sim p(y \mid z_i)$. A row with no parent gets $z \sim N(0, I)$, the prior.
#
# To keep it short, $u$ here is $x$ plus a little noise. `pf.FNP` learns it with an encoder.

# %%
Z = 4
networks = nn.ModuleDict(
    {
        "code": pf.nn.MLP(1, 2 * Z, (64, 64)),
        "label": nn.Linear(1, 2 * Z),
        "head": pf.nn.MLP(Z, 2, (64,)),
    }
)


def normal(parameters):
    loc, log_scale = parameters.chunk(2, -1)
    return dist.Normal(loc, log_scale.exp()).to_event(1)


def edges(name, u, u_ref, allowed=1):
    probabilities = torch.exp(-torch.cdist(u, u_ref).square() / (2 * 0.004)) * allowed
    return pyro.sample(name, dist.Bernoulli(probabilities).to_event(1))


def graph(x, reference, leaves):
    """U, G and A. Model and guide both call this, so these densities cancel in the ELBO."""
    with reference:
        u_ref = pyro.sample("reference_u", dist.Normal(x_ref, 0.01).to_event(1))
        order = torch.special.log_ndtr(u_ref).sum(-1)
        dag = edges("G", u_ref, u_ref, order[:, None] > order)
    with leaves:
        return dag, edges("A", pyro.sample("u", dist.Normal(x, 0.01).to_event(1)), u_ref)


def plates(x):
    return pyro.plate("reference", len(x_ref), dim=-1), pyro.plate("leaves", len(x), dim=-1)


def model(x, y=None, kl_weight=1.0):
    pyro.module("networks", networks)
    reference, leaves = plates(x)
    dag, bipartite = graph(x, reference, leaves)
    messages = networks["code"](x_ref) + networks["label"](y_ref[:, None])
    for plate, prefix, parents, target in (
        (reference, "reference_", dag, y_ref),
        (leaves, "", bipartite, y),
    ):
        with plate:
            average = parents @ messages / parents.sum(-1, keepdim=True).clamp(min=1)
            with pyro.poutine.scale(scale=kl_weight):
                z = pyro.sample(prefix + "z", normal(average))
            loc, log_scale = networks["head"](z).unbind(-1)
            result = pyro.sample(prefix + "y", dist.Normal(loc, log_scale.exp()), obs=target)
    return result


def guide(x, y=None, kl_weight=1.0):
    """The model's own graph, and q(z | x)."""
    reference, leaves = plates(x)
    graph(x, reference, leaves)
    for plate, name, rows in (reference, "reference_z", x_ref), (leaves, "z", x):
        with plate, pyro.poutine.scale(scale=kl_weight):
            pyro.sample(name, normal(networks["code"](rows)))


# %% [markdown]
# `pyro.render_model` finds the arrows. With Graphviz installed, a notebook shows it as a picture.

# %%
diagram = pyro.render_model(model, (x_leaf, y_leaf))
print(*(line.strip() for line in diagram.body if "->" in line), sep="\n")

# %% [markdown]
# ## A plain SVI loop
#
# At full weight from the start, the KL term makes z ignore the data. So it is weighted down.

# %%
svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.01, "lrd": 0.998}), Trace_ELBO())
for step in range(1200):
    svi.step(x_leaf, y_leaf, kl_weight=0.01 + 0.2 * step / 1200)

# %% [markdown]
# To predict, run the model without y. A new row's z then comes from its parents, not from q.


# %%
class HandWritten:
    @torch.no_grad()
    def predict(self, x, return_std=False):
        draws = torch.stack([model(torch.as_tensor(x).float()) for _ in range(300)])
        return draws.mean(0), draws.std(0)


fnp = HandWritten()
gp = GaussianProcessRegressor(RBF(0.3) + WhiteKernel(0.1)).fit(x, y)
network = MLPRegressor(hidden_layer_sizes=(64, 64), learning_rate_init=0.01, max_iter=2000)
network.set_params(n_iter_no_change=100, random_state=0).fit(x.double(), y.double())
estimator = pf.FNPRegressor(random_state=0).fit(x, y)  # the library's default, for comparison
fnps = {"FNP, by hand": fnp, "FNPRegressor": estimator}
pf.plot_regression(fnps | {"Gaussian process": gp, "plain network": network}, x, y)

near, far = fnp.predict(x_leaf)[1].mean(), fnp.predict([[4.0]])[1]
assert near < 0.6 * far

# %% [markdown]
# Like the Gaussian process, an FNP is unsure in the gap and outside the data, because a row there
# has no parent. The plain network draws a line and says nothing.
#
# ## A script for your own arrays
#
# `pf.FNP` is the published model in full. `pf.ResidualFNP`, used here, is our variant, which
# predicts better: see [its page](../docs/residual_fnp.md). Copy the next cell, and replace the two
# lines that make `X`, of shape (rows, columns), and `Y`, of shape (rows,).

# %%
import pyro
import torch

import pyroflow as pf

X = torch.linspace(-2, 2, 2000)[:, None]
Y = torch.sin(3 * X[:, 0]) + 0.1 * torch.randn(2000)

X, Y = torch.as_tensor(X).float(), torch.as_tensor(Y).float()
train, held_out, test = torch.randperm(len(X)).tensor_split([len(X) * 3 // 5, len(X) * 4 // 5])
X = pf.nn.Standardizer(X.shape[1]).observe(X[train])(X)
encoder = pf.nn.PeriodicMLP(X.shape[1], hidden=(48, 48, 48))
likelihood = pf.Numbers(context=48)  # the width of the encoder's last layer
program = pf.ResidualFNP(encoder, likelihood, X[train], Y[train], num_data=len(train))

adam = pyro.optim.ClippedAdam({"lr": 0.01, "lrd": 0.995})
svi = pyro.infer.SVI(program.model, program.guide, adam, pyro.infer.Trace_ELBO())
for _ in range(500):
    batch = train[torch.randperm(len(train))[:128]]
    svi.step(X[batch], Y[batch])
program.calibrate(X[held_out], Y[held_out])

prediction = program.predict(X[test])  # a distribution: mean, stddev, icdf, log_prob, sample
print(report := pf.diagnose(program, X[test], Y[test]))

# %%
assert not report.problems
assert (prediction.mean - Y[test]).std() < 0.15
plt.show()
