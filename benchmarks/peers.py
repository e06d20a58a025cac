"""The models that the FNP estimators are compared with."""

import math

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor
from torch import distributions as dist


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
