# %% [markdown]
# # 7. Flow matching, from the path to the density
#
# A flow carries noise at $t = 0$ to data at $t = 1$ along an ODE, $dx/dt = v_t(x)$. Flow matching
# learns $v$ by regression, with no ODE solve. We build it in five steps, and then use `pf.Flow`.

# %%
import matplotlib.pyplot as plt
import pyro
import torch
from sklearn.datasets import make_moons

import pyroflow as pf

pyro.set_rng_seed(0)
data = torch.tensor(make_moons(6000, noise=0.08, random_state=0)[0]).float()
data = (data - data.mean(0)) / data.std(0)
train, test = data[:5000], data[5000:]

# %% [markdown]
# ## Step 1: the path
#
# Join a draw of noise $X_0 \sim N(0, I)$ to a data point $X_1$ by a straight line:
# $X_t = t X_1 + (1 - t) X_0$. The distributions $p_t$ of these points lead from noise to data.

# %%
_, axes = plt.subplots(1, 4, figsize=(11, 2.8), sharex=True, sharey=True, layout="constrained")
for t, ax in zip((0, 0.5, 0.8, 1), axes, strict=True):
    ax.scatter(*(t * test + (1 - t) * torch.randn_like(test)).T, s=3)
    ax.set_title(f"t = {t}")

# %% [markdown]
# ## Step 2: the velocity
#
# Given its end $x_1$, a point moves at $v_t(x \mid x_1) = (x_1 - x) / (1 - t) = x_1 - x_0$. Many
# lines pass through $x$, and the field that moves $p_t$ as a whole is their average:
#
# $$v_t(x) = \frac{E[X_1 \mid X_t = x] - x}{1 - t}$$
#
# For a finite training set we can compute it, since $X_t \mid x_1 \sim N(t x_1, (1 - t)^2 I)$.


# %%
def marginal_velocity(x, t):
    weights = (-torch.cdist(x, t * train).square() / (2 * (1 - t) ** 2)).softmax(1)
    return (weights @ train - x) / (1 - t)


# %% [markdown]
# ## Step 3: the loss
#
# Least squares learns an average. So a network that regresses on single lines' velocities,
#
# $$L = E_{t, X_0, X_1} \big| v^\theta_t(X_t) - (X_1 - X_0) \big|^2,$$
#
# gets the same gradients as if it regressed on $v_t$ itself. This is conditional flow matching.

# %%
network = pf.nn.MLP(3, 2, hidden=(64, 64, 64))
optimizer = torch.optim.Adam(network.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6000)
for _ in range(6000):
    x1, x0, t = train[torch.randint(5000, (256,))], torch.randn(256, 2), torch.rand(256, 1)
    loss = (network(t * x1 + (1 - t) * x0, t) - (x1 - x0)).square().sum(1).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()

# %% [markdown]
# The loss stays far above 0, because the lines cross. Yet the network has found their average:

# %%
x = 0.6 * test + 0.4 * torch.randn_like(test)
error = (network(x, torch.full((1000, 1), 0.6)) - marginal_velocity(x, 0.6)).square().sum(1).mean()
print(f"Loss {loss:.2f}; squared distance from the marginal velocity {error:.3f}")
assert error < 0.02 * loss

# %% [markdown]
# ## Steps 4 and 5: samples and densities
#
# To sample, integrate the ODE from noise. Along the way the log density changes by minus the
# field's divergence: $d \log p_t(x_t) / dt = -\nabla \cdot v_t(x_t)$.

# %%
x = torch.randn(1000, 2)
log_density = torch.distributions.Normal(0, 1).log_prob(x).sum(1)
for t in torch.arange(100) / 100:
    velocity = network(x.requires_grad_(), t.expand(1000, 1))
    for k in range(2):
        log_density -= (
            torch.autograd.grad(velocity[:, k].sum(), x, retain_graph=True)[0][:, k] / 100
        )
    x = (x + velocity / 100).detach()

_, ax = plt.subplots(figsize=(5, 3.5), layout="constrained")
plt.colorbar(ax.scatter(*x.T, c=log_density, s=6), label="log density")
assert (torch.cdist(x, train).amin(1) < 0.15).float().mean() > 0.95  # they lie on the moons

# %% [markdown]
# ## The same with `pf.Flow`
#
# It does all five steps, with an adaptive solver and a closed form for the divergence. Calling it
# gives a Pyro distribution.

# %%
flow = pf.Flow(2, hidden=64, depth=4)
pf.fit(flow, train, epochs=100, batch_size=256, progress=False)

_, axes = plt.subplots(1, 2, figsize=(8, 3.8), layout="constrained")
pf.plot_field(flow, t=0.8, ax=axes[0])
pf.plot_paths(flow, ax=axes[1])
pf.plot_densities(flow, times=(0, 0.5, 0.8, 1))

# %% [markdown]
# The density is exact, so it can be compared with any other model's on held-out rows.

# %%
gaussian = torch.distributions.MultivariateNormal(train.mean(0), train.T.cov())
print(table := pf.compare({"flow": flow, "Gaussian": gaussian.log_prob(test)}, test))
assert table.difference["Gaussian"] < -1
plt.show()
