"""The models that the FNP estimators are compared with."""

import copy
import math

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor
from torch import distributions as dist
from torch import nn

from pyroflow.nn.members import MemberLinear, PeriodicMLP
from pyroflow.recipes.holdout import validation_size

MEMBERS = 5


class Regressor(BaseEstimator):
    """Standardises X and y. A subclass gives each row an equal mixture of Normals."""

    def fit(self, X, y):
        torch.manual_seed(0)
        self.units_, self.loc_, self.scale_ = StandardScaler().fit(X), y.mean(), y.std()
        self.train(self.units_.transform(X), (y - self.loc_) / self.scale_)
        return self

    @torch.no_grad()
    def mixture(self, X):
        loc, scale = (torch.as_tensor(p).double() for p in self.normals(self.units_.transform(X)))
        parts = dist.Normal(self.loc_ + self.scale_ * loc, self.scale_ * scale)
        return dist.MixtureSameFamily(dist.Categorical(torch.ones_like(loc)), parts)

    def predict(self, X, return_std=False):
        mixture = self.mixture(X)
        mean, std = mixture.mean.numpy(), mixture.stddev.numpy()
        return (mean, std) if return_std else mean

    def log_prob(self, X, y):
        return self.mixture(X).log_prob(torch.as_tensor(y)).numpy()

    def predict_interval(self, X, level=0.9):
        draws = self.mixture(X).sample((4000,))
        return np.quantile(draws.numpy(), [(1 - level) / 2, (1 + level) / 2], axis=0)


class Ensemble:
    """Five networks of three hidden layers, trained by AdamW for twice the FNP's steps.

    Like the FNP it has a cosine schedule, averaged weights, early stopping, and for up to 5,000
    rows a second run on all of them. ``max_frequency`` adds the FNP's periodic embedding.
    """

    def __init__(self, learning_rate=1e-2, weight_decay=0.01, max_frequency=None):
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.max_frequency = max_frequency

    def train_members(self, x, y, outputs):
        order, width = torch.randperm(len(x)), 64 if len(x) < 20_000 else 128
        held, kept = order.tensor_split([validation_size(len(x))])
        body = PeriodicMLP(
            x.shape[1],
            (width,) * 3,
            members=MEMBERS,
            periodic=None if self.max_frequency else (),
            waves=4 if len(x) < 2000 else 8,
            max_frequency=self.max_frequency or 1.0,
        )
        start = nn.Sequential(body, MemberLinear(MEMBERS, width, outputs, gain=0.1))
        steps, best = 2 * round(max(1200, 38 * len(kept) ** 0.5)), (math.inf, 0, None)
        for check, network in enumerate(self.run(start, x[kept], y[kept], steps)):
            with torch.no_grad():
                loss = -self.distribution(network(x[held])).log_prob(y[held]).logsumexp(0).mean()
            if loss < best[0]:
                best = loss, check, copy.deepcopy(network)
            elif check > best[1] + (10 if len(x) > 5000 else 30):
                break
        self.network_ = best[2]
        if len(x) <= 5000:
            self.network_ = next(
                n for c, n in enumerate(self.run(start, x, y, steps)) if c == best[1]
            )

    def run(self, start, x, y, steps):
        """The averaged network, 50 times along the way."""
        network, average = copy.deepcopy(start), copy.deepcopy(start).requires_grad_(False)
        optimizer = torch.optim.AdamW(
            network.parameters(), self.learning_rate, weight_decay=self.weight_decay, fused=True
        )
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for step in range(1, steps + 1):
            rows = torch.randint(len(x), (128 if len(x) < 2000 else 256,))
            optimizer.zero_grad()
            (-self.distribution(network(x[rows])).log_prob(y[rows]).mean()).backward()
            optimizer.step()
            schedule.step()
            for averaged, weight in zip(average.parameters(), network.parameters(), strict=True):
                averaged.lerp_(weight.detach(), 10 / (9 + step))
            if step % (steps // 50) == 0:
                yield average


class EnsembleRegressor(Ensemble, Regressor):
    def distribution(self, outputs):
        scale = nn.functional.softplus(outputs[..., 1]) + 1e-4
        return dist.Normal(outputs[..., 0], scale, validate_args=False)

    def train(self, x, y):
        self.train_members(torch.tensor(x).float(), torch.tensor(y).float(), 2)

    def normals(self, x):
        members = self.distribution(self.network_(torch.tensor(x)))
        return members.loc.T, members.scale.T


class EnsembleClassifier(Ensemble, ClassifierMixin, BaseEstimator):
    def distribution(self, outputs):
        return dist.Categorical(logits=outputs, validate_args=False)

    def fit(self, X, y):
        torch.manual_seed(0)
        self.units_, self.classes_ = StandardScaler().fit(X), np.unique(y)
        x = torch.tensor(self.units_.transform(X)).float()
        self.train_members(x, torch.tensor(y), len(self.classes_))
        return self

    def predict_proba(self, X):
        logits = self.network_(torch.tensor(self.units_.transform(X)))
        return logits.double().softmax(-1).mean(0).numpy()


class NGBoost(Regressor):
    """The number of trees is chosen on a fifth of the rows; few rows are then all refitted."""

    def __init__(self, depth=3):
        self.depth = depth

    def train(self, x, y):
        from ngboost import NGBRegressor

        few = len(x) < 5000
        options = {
            "Base": DecisionTreeRegressor(max_depth=self.depth, random_state=0),
            "learning_rate": 0.02 if few else 0.1,
            "verbose": False,
            "random_state": 0,
        }
        x_fit, x_val, y_fit, y_val = train_test_split(
            x, y, test_size=0.2 if few else 0.1, random_state=0
        )
        self.model_ = NGBRegressor(n_estimators=1000, **options)
        self.model_.fit(x_fit, y_fit, x_val, y_val, early_stopping_rounds=30)
        self.trees_ = self.model_.best_val_loss_itr + 1
        if few:
            self.model_ = NGBRegressor(n_estimators=self.trees_, **options).fit(x, y)

    def normals(self, x):
        found = self.model_.pred_dist(x, max_iter=self.trees_)
        return found.loc[:, None], found.scale[:, None]


class ExactGP(Regressor):
    """A length scale per column; RBF or Matern 5/2, whichever has the higher evidence."""

    def train(self, x, y):
        self.x_, self.y_ = torch.tensor(x), torch.tensor(y)
        _, self.smooth_, self.logs_ = min(self.optimise(smooth) for smooth in (True, False))

    def optimise(self, smooth):
        start = [0.5 * math.log(self.x_.shape[1])] * self.x_.shape[1] + [0.0, -3.0]
        logs = torch.tensor(start, dtype=torch.float64, requires_grad=True)
        optimizer = torch.optim.LBFGS(
            [logs], max_iter=50, tolerance_change=1e-5, line_search_fn="strong_wolfe"
        )

        def loss():
            optimizer.zero_grad()
            covariance = self.covariance(logs, smooth)
            with torch.no_grad():
                root = torch.linalg.cholesky(covariance)
                precision = torch.cholesky_inverse(root)
                weights = precision @ self.y_
            covariance.backward((precision - weights.outer(weights)) / (2 * len(weights)))
            return (weights @ self.y_ / 2 + root.diag().log().sum()) / len(weights)

        optimizer.step(loss)
        return loss().item(), smooth, logs.detach()

    def kernel(self, x, logs, smooth):
        lengths, variance = logs[:-2].clamp(-6, 10).exp(), logs[-2].clamp(max=10).exp()
        r = torch.cdist(x / lengths, self.x_ / lengths, compute_mode="donot_use_mm_for_euclid_dist")
        if smooth:
            return variance * (-0.5 * r**2).exp()
        r = math.sqrt(5) * r
        return variance * (1 + r + r**2 / 3) * (-r).exp()

    def covariance(self, logs, smooth):
        noise = logs[-1].clamp(max=3).exp() + 1e-6
        return self.kernel(self.x_, logs, smooth) + noise * torch.eye(len(self.x_))

    def normals(self, x):
        cross = self.kernel(torch.tensor(x), self.logs_, self.smooth_)
        covariance = self.covariance(self.logs_, self.smooth_)
        weights = torch.linalg.solve(covariance, cross.T).T
        variance = covariance[0, 0] - (weights * cross).sum(-1)
        return (weights @ self.y_)[:, None], variance.sqrt()[:, None]
