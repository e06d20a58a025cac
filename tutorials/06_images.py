# %% [markdown]
# # 6. Images: parents, the DAG, and strange inputs
#
# `pf.FNP` takes any torch module as its encoder. We train it on the digits 0 to 7, and keep 8 and 9
# as inputs that it has never met.

# %%
import matplotlib.pyplot as plt
import pyro
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from torch import nn

import pyroflow as pf

pyro.set_rng_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
known, strange = labels < 8, images[labels >= 8]
x_train, x_test, y_train, y_test = train_test_split(images[known], labels[known], random_state=0)
(reference_x, reference_y), leaves = pf.split_reference((x_train, y_train), 80)

encoder = nn.Sequential(
    *(nn.Conv2d(1, 16, 3, padding=1), nn.SiLU(), nn.Conv2d(16, 32, 3, stride=2, padding=1)),
    *(nn.SiLU(), nn.Flatten(), nn.Dropout(0.3), nn.Linear(512, 128), nn.SiLU()),
)
likelihood = pf.nn.CategoricalHead(8, context=32)
fnp = pf.FNP(encoder, likelihood, reference_x, reference_y, num_data=len(leaves[0]))
history = pf.fit(fnp, leaves, epochs=120, progress=False)

accuracy = (fnp.predict(x_test).probs.argmax(1) == y_test).float().mean()
print(f"Test accuracy: {accuracy:.1%}")
assert accuracy > 0.97

# %% [markdown]
# ## Parents
#
# The model was never told to link images of one class. It does, because their messages help.

# %%
pf.plot_parents(x_test[:8, 0], reference_x[:, 0], fnp.parents(x_test[:8], k=5))
assert (reference_y[fnp.parents(x_test, k=1).indices[:, 0]] == y_test).float().mean() > 0.95

# %% [markdown]
# ## The DAG over the references
#
# Each arrow runs from a parent to its child. They join images of the same digit.

# %%
pf.plot_dag(fnp, images=reference_x[:, 0])
child, parent = (fnp.process.mean_dag()[1] >= 0.5).nonzero().T
assert len(child) > 20
assert (reference_y[child] == reference_y[parent]).float().mean() > 0.9

# %% [markdown]
# ## Inputs unlike the training data
#
# In the embedding, many of the unseen digits fall between the clusters, where parents are scarce.

# %%
both = torch.cat([x_test, strange])
pf.plot_embedding(fnp, both, [*map(str, y_test.tolist()), *["8 or 9"] * len(strange)])
is_strange = torch.arange(len(both)) >= len(x_test)
by_parents = roc_auc_score(is_strange, -fnp.parents(both, k=5).probabilities.sum(1))

# %% [markdown]
# But a learned embedding can also put a strange input right on a cluster. `pf.FNPClassifier` builds
# its embedding to keep distances, and its `novelty` is the tool to use in practice.

# %%
classifier = pf.FNPClassifier(random_state=0).fit(x_train, y_train)
novelty = classifier.novelty(both)
by_novelty = roc_auc_score(is_strange, novelty)
print(f"AUROC for unseen digits: {by_parents:.3f} by pf.FNP's parents, {by_novelty:.3f} by novelty")
assert by_parents > 0.8
assert by_novelty > 0.95

_, ax = plt.subplots(figsize=(5, 3), layout="constrained")
ax.hist([novelty[~is_strange], novelty[is_strange]], 30, label=["0 to 7", "8 and 9"])
ax.axvline(classifier.novelty_threshold(0.05), color="black", label="5% false alarms")
ax.set(xlabel="novelty", ylabel="images")
ax.legend()
plt.show()
