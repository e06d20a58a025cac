# %% [markdown]
# # 10. Forecasting with your own GRU
#
# We forecast the sea temperature off Peru a month ahead, from the two years before. The
# monthly series, 1950 to 2010, is NOAA's, and ships with statsmodels.

# %%
import matplotlib.pyplot as plt
import pyro
import torch
from statsmodels.datasets import elnino
from torch import nn

import pyroflow as pf

pyro.set_rng_seed(0)
series = torch.tensor(elnino.load_pandas().data.iloc[:, 1:].to_numpy()).float().flatten()
WINDOW, AHEAD = 24, 1
month = torch.arange(WINDOW + AHEAD - 1, len(series))  # the one that each row forecasts
year = 1950 + month / 12

# %% [markdown]
# ## Split by time
#
# Windows overlap, so a random split would put near copies of the test rows among the training rows.
# We train on the past, stop and calibrate on the years that follow, and test on the latest. Even
# each month's usual temperature comes from the training years alone. The model forecasts the
# departure from it, and is told the time of year.

# %%
train, held_out, test = year < 1988, (year >= 1988) & (year < 2000), year >= 2000
past, of_year = series[: 38 * 12].view(-1, 12), torch.arange(len(series)) % 12
usual, angle = past.mean(0)[of_year], of_year * torch.pi / 6
features = torch.stack([series - usual, angle.sin(), angle.cos()], 1)
x = features.unfold(0, WINDOW, 1).mT[: len(month)]  # (rows, 24 months, 3)
y = (series - usual)[month]

# %% [markdown]
# ## Your encoder
#
# Any module from rows to `(rows, features)` will do.


# %%
class LastState(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 20, batch_first=True)

    def forward(self, windows):
        return self.gru(windows)[1][0]


likelihood = pf.Numbers(context=20)  # the width of the GRU
fnp = pf.ResidualFNP(LastState(), likelihood, x[train], y[train], num_data=int(train.sum()))
validation = x[held_out], y[held_out]
options = {"epochs": 60, "learning_rate": 0.01, "validate_every": 2, "progress": False}
history = pf.fit(fnp, (x[train], y[train]), validation=validation, **options)
fnp.calibrate(*validation)
pf.plot_history(history)

# %% [markdown]
# ## The forecasts
#
# The held-out years can now join the references, with no more training.

# %%
fnp.set_reference(x[~test], y[~test])
forecast = fnp.predict(x[test])
low, high = forecast.icdf(0.05), forecast.icdf(0.95)

_, ax = plt.subplots(figsize=(9, 3.2), layout="constrained")
base = usual[month][test]
ax.fill_between(
    year[test], base + low, base + high, alpha=0.3, label="90% interval, made a month before"
)
ax.plot(year[test], base + y[test], ".", color="black", label="measured")
ax.set(ylabel="°C", ylim=(17, 31))
ax.legend(ncols=2, loc="upper right")

# %% [markdown]
# Check the intervals on the latest years, as a series drifts. These were set to hold 90% of the
# 1990s, but hold only about 80% of the noisier 2000s. In use,
# calibrate again as new months come in.

# %%
report = pf.diagnose(fnp, x[test], y[test])
print(report)
assert 0.7 < report.table.value["coverage of 90% intervals"] < 0.88

# %% [markdown]
# The forecast clearly beats the calendar: each month's usual mean and spread. A linear model of the
# last two months is a harder rival, and with under 500 training rows a GRU has no edge on it.
# Neighbouring months' errors are related, so the standard errors below are too small.

# %%
calendar = torch.distributions.Normal(0, past.std(0)[month % 12])
line = x[:, -2:, 0] @ torch.linalg.lstsq(x[train, -2:, 0], y[train]).solution
linear = torch.distributions.Normal(line, (y - line)[train].std())
rivals = {"calendar": calendar.log_prob(y)[test], "linear": linear.log_prob(y)[test]}
print(table := pf.compare({"FNP": fnp} | rivals, x[test], y[test]))
assert table.log_density["calendar"] + 0.2 < table.log_density["FNP"]
assert table.log_density["FNP"] < table.log_density["linear"] + 0.05

# %% [markdown]
# A forecast's parents are the moments in the past that it resembles.

# %%
parents = fnp.parents(x[test][-1:], k=5).indices[0]
print("The forecast for December 2010 draws on:", [f"{t:.1f}" for t in year[parents]])
plt.show()
