# %% [markdown]
# # 4. Your table in five lines
#
# `FNPRegressor` takes a DataFrame as it is: no scaling, no encoding, no tuning. Here it predicts
# how far diabetes has progressed after a year, from ten measurements of each patient. The program
# inside is [`pf.ResidualFNP`](../docs/residual_fnp.md), our variant of the published FNP.

# %%
import matplotlib.pyplot as plt
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import pyroflow as pf

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.3, random_state=0)

# %% [markdown]
# The five lines. Put your own `X` and `y` in their place; for labels, use `FNPClassifier`.

# %%
model = pf.FNPRegressor(random_state=0).fit(X_train, y_train)
low, high = model.predict_interval(X_test, level=0.9)
parents, probabilities = model.parents(X_test, k=3)
novelty = model.novelty(X_test)
report = pf.diagnose(model, X_test, y_test)

# %% [markdown]
# ## Can I trust it?
#
# The report checks the model on rows that it has not seen. A bad value would be marked, with what
# to try. In ArviZ's first two panels, a calibrated model's lines stay near 0.

# %%
print(report)
report.plot()
assert not report.problems

# %% [markdown]
# ## Intervals
#
# About nine in ten hold their target. They are wide, because these measurements leave much open.

# %%
mean = model.predict(X_test)
_, ax = plt.subplots(figsize=(6, 3.5), layout="constrained")
ax.vlines(mean, low, high, color="lightsteelblue", label="90% interval")
ax.scatter(mean, y_test, s=10, color="black", zorder=3, label="what happened")
ax.set(xlabel="predicted progression", ylabel="progression")
ax.legend()
assert 0.8 < ((low < y_test) & (y_test < high)).mean() < 0.97

# %% [markdown]
# ## Parents
#
# Each prediction draws on similar training rows, which you can look up by position.

# %%
print("The first test patient:", X_test.iloc[:1], "Its parents:", sep="\n")
print(X_train.iloc[parents[0]].assign(probability=probabilities[0].round(2)))

# %% [markdown]
# ## Novelty
#
# Suppose that a clinic sends cholesterol in mmol/L, where the training rows had mg/dL. Every one
# of those rows is flagged, where few ordinary rows are, and the report says not to trust them.

# %%
other_units = X_test.assign(**{name: X_test[name] / 38.67 for name in ("s1", "s2", "s3")})
threshold = model.novelty_threshold(false_alarm_rate=0.05)
ordinary, converted = (novelty > threshold).mean(), (model.novelty(other_units) > threshold).mean()
print(f"Flagged: {ordinary:.0%} of ordinary rows, and {converted:.0%} of those in other units\n")
print(second_report := pf.diagnose(model, other_units, y_test))
assert ordinary < 0.12
assert converted == 1
assert "rows with no parent" in second_report.problems

# %%
plt.show()
