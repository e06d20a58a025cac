# %% [markdown]
# # 11. Angles and rotations
#
# An angle of $\pi$ is an angle of $-\pi$, which a flat model does not know. Give `pf.Flow` a
# manifold in place of a size: its paths are then geodesics, and its samples stay on the manifold.
# The first two examples have a known density to check against.

# %%
import math

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import roma
import torch

import pyroflow as pf

pyro.set_rng_seed(0)
options = {"epochs": 60, "batch_size": 256, "progress": False}

# %% [markdown]
# ## A torus
#
# Two angles, like those of a protein's backbone. The second follows the first, and the peak lies
# across the seam at $\pm\pi$.

# %%
first_angle = dist.VonMises(torch.tensor(3.0), 2.0)
phi = first_angle.sample((4300,))
psi = (second_angle := dist.VonMises(phi + 1.5, 6.0)).sample()
angles, truth = torch.stack([phi, psi], 1), first_angle.log_prob(phi) + second_angle.log_prob(psi)

torus = pf.Flow(pf.Torus(2), hidden=64, depth=3)
pf.fit(torus, angles[:4000], **options)
ax = pf.plot_density(torus, resolution=50)
ax.scatter(*angles[4000:].T, s=3, color="black")
ax.set(xlabel="first angle", ylabel="second angle")

print(table := pf.compare({"truth": truth[4000:], "flow": torus}, angles[4000:]))
assert table.log_density["flow"] > table.log_density["truth"] - 0.15

# %% [markdown]
# ## A sphere
#
# Unit vectors in a band around a tilted equator. Densities are against surface area.

# %%
height, turn = 0.15 * torch.randn(4300), 2 * math.pi * torch.rand(4300)
ring = (1 - height.square()).sqrt()
tilt = roma.rotvec_to_rotmat(torch.tensor([0.7, 0.0, 0.0]))
points = torch.stack([ring * turn.cos(), ring * turn.sin(), height], 1) @ tilt.T
truth = dist.Normal(0, 0.15).log_prob(height) - math.log(2 * math.pi)

sphere = pf.Flow(pf.Sphere(), hidden=64, depth=3)
pf.fit(sphere, points[:4000], **options)
pf.plot_density(sphere, resolution=50).grid(alpha=0.3)

print(table := pf.compare({"truth": truth[4000:], "flow": sphere}, points[4000:]))
assert table.log_density["flow"] > table.log_density["truth"] - 0.15

# %% [markdown]
# ## Rigid frames
#
# A frame is a rotation and a position. These sit on a circle, each facing away from the centre, so
# the flow has to learn how the two parts depend on each other.

# %%
space, heading = pf.RigidFrames(1), 2 * math.pi * torch.rand(4000, 1, 1)
rotations = roma.rotvec_to_rotmat(heading * torch.tensor([0.0, 0.0, 1.0]))
rotations = rotations @ roma.rotvec_to_rotmat(0.1 * torch.randn(4000, 1, 3))
positions = 5 * rotations[..., 0] + 0.2 * torch.randn(4000, 1, 3)

frames = pf.Flow(space, hidden=64, depth=4)
pf.fit(frames, space.join(rotations, positions), **options)
rotations, positions = space.split(frames().sample((150,)))
facing, positions = rotations[:, 0, :, 0], positions[:, 0]

_, ax = plt.subplots(figsize=(4, 4), layout="constrained")
ax.quiver(*positions[:, :2].T, *facing[:, :2].T)
ax.set(title="Sampled frames, from above", xlim=(-7, 7), ylim=(-7, 7))
assert torch.allclose(rotations @ rotations.mT, torch.eye(3), atol=1e-4)
assert torch.cosine_similarity(facing, positions).mean() > 0.9
plt.show()
