# %% [markdown]
# # 12. The autoencoder: samples like these, and a new class
#
# An FP-VAE's prior is made of training rows, so you can point at the rows that you want more of.
# We train one on digits, leaving out every 3.

# %%
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC

import pyroflow as pf

digits = load_digits()
train, test, y_train, y_test = train_test_split(digits.images, digits.target, random_state=0)
seen = train[y_train != 3]
model = pf.FPAutoencoder(random_state=0).fit(seen)

reader = SVC().fit(train.reshape(-1, 64), y_train)  # only to check our claims


def read(images):
    return reader.predict(images.reshape(-1, 64))


def show(rows):
    ax = pf.plot_images(np.stack([images[:12] for images in rows.values()]))
    ax.set_yticks(range(len(rows)), rows)


# %% [markdown]
# ## Samples, and the training rows behind them
#
# `smooth=True` leaves out the pixel noise.

# %%
samples = model.sample(300, smooth=True)
parents, _ = model.parents(samples, k=2)
show({"samples": samples, "likeliest parent": seen[parents[:, 0]], "next": seen[parents[:, 1]]})
assert (read(samples) == read(seen[parents[:, 0]])).mean() > 0.85

# %% [markdown]
# ## Samples like these examples
#
# `spread` says how far they may stray.

# %%
examples = test[y_test != 3][:12]
close, loose = (model.sample(12, like=examples, spread=s, smooth=True) for s in (0.5, 1.5))
show({"examples": examples, "spread 0.5": close, "spread 1.5": loose})
assert (read(close) == read(examples)).mean() > 0.8

# %% [markdown]
# ## Filling in gaps
#
# Hide the lower half. `sample_missing` draws what it may have been, and `impute` gives the median.

# %%
holed = test[y_test != 3][:60].copy()
truth, holed[:, 4:] = holed.copy(), np.nan
draws, median = model.sample_missing(holed, 2), model.impute(holed)
show({"given": holed, "a draw": draws[0], "another": draws[1], "median": median, "truth": truth})
error, naive_error = (np.abs(guess - truth)[:, 4:].mean() for guess in (median, np.median(seen, 0)))
assert error < 0.75 * naive_error

# %% [markdown]
# ## A new class, with no retraining
#
# The model has never met a 3. Give it twenty as its references: the networks stay as they are, 3s
# become more probable, and the samples turn toward them. They are rough, as the decoder has never
# drawn a 3.

# %%
threes, held_out = train[y_train == 3][:20], test[y_test == 3]
before = model.score(held_out)
model.set_reference(threes)
after, new = model.score(held_out), model.sample(300, smooth=True)
show({"before": samples, "the examples": threes, "after": new})

print(f"Log density of held-out 3s: {before:.1f} before, {after:.1f} after")
shares = [(read(images) == 3).mean() for images in (samples, new)]
print(f"Samples read as a 3: {shares[0]:.0%} before, {shares[1]:.0%} after")
assert after > before + 3
assert shares[0] < 0.05
assert shares[1] > 0.25
plt.show()
