"""The best Gaussian for some rows, as a change of variables that leaves the rest to a flow."""

import numpy as np
import torch
from torch import Tensor, nn

from pyroflow.nn.standardizer import MAX_ROWS, RobustStandardizer

JITTER = 1e-4  # of a column's spread; it keeps constant and collinear columns finite
MAX_PLAIN = 1e6  # standard deviations; beside such an outlier, least squares sees no other row


class LinearGaussian(nn.Module):
    """Maps values to residuals that are about N(0, I), given features or ``None``.

    In their units, values are ``features @ slopes + intercept + residuals @ colour``.
    """

    slopes: Tensor
    intercept: Tensor
    colour: Tensor
    whiten: Tensor

    def __init__(
        self,
        units: RobustStandardizer,
        feature_units: RobustStandardizer | None,
        slopes: Tensor,
        intercept: Tensor,
        colour: Tensor,
    ) -> None:
        super().__init__()
        self.units, self.feature_units = units, feature_units
        self.register_buffer("slopes", slopes)
        self.register_buffer("intercept", intercept)
        self.register_buffer("colour", colour)
        self.register_buffer("whiten", colour.inverse())

    @classmethod
    def best(cls, values: Tensor, features: Tensor | None) -> "LinearGaussian":
        """With heavy tails drawn in, unless that spoils a linear relation."""
        values, features = values[:MAX_ROWS], None if features is None else features[:MAX_ROWS]
        compressed, score = cls._fitted(values, features, None)
        pairs = (values, compressed.units), (features, compressed.feature_units)
        given = [(rows, units) for rows, units in pairs if rows is not None and units is not None]
        if not any(units.heavy.any() for _, units in given) or any(
            ((rows - units.loc).abs() > MAX_PLAIN * units.scale).any() for rows, units in given
        ):
            return compressed
        plain, plain_score = cls._fitted(values, features, False)
        return plain if plain_score > score else compressed

    @classmethod
    def _fitted(
        cls, values: Tensor, features: Tensor | None, compress: bool | None
    ) -> tuple["LinearGaussian", float]:
        """A ridge regression and a shrunk covariance, and their cross-validated log density."""
        units = RobustStandardizer.of(values, compress)
        feature_units = None if features is None else RobustStandardizer.of(features, compress)
        z = units(values)
        z = z + JITTER * torch.randn_like(z)
        inputs = _inputs(feature_units, features, z)
        slopes, intercept, residuals = _regress(inputs.numpy(force=True), z.numpy(force=True))
        parts = slopes, intercept, _covariance_root(residuals)
        fitted = cls(units, feature_units, *map(z.new_tensor, parts))
        white = z.new_tensor(residuals) @ fitted.whiten
        return fitted, float((-0.5 * white.square().sum(-1) - fitted._log_volume(z)).mean())

    def to_residuals(
        self, values: Tensor, features: Tensor | None, *, jitter: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The residuals, and the log volume that the values take up per unit of them."""
        z = self.units(values)
        noisy = z + JITTER * torch.randn_like(z) if jitter else z
        return (noisy - self.mean(features, z)) @ self.whiten, self._log_volume(z)

    def to_values(self, residuals: Tensor, features: Tensor | None) -> tuple[Tensor, Tensor]:
        """The inverse of :meth:`to_residuals`."""
        z = residuals.double() @ self.colour
        z = z + self.mean(features, z)
        return self.units.inverse(z), self._log_volume(z)

    def mean(self, features: Tensor | None, like: Tensor) -> Tensor:
        """That of the values in their units, for rows ``like`` these."""
        return _inputs(self.feature_units, features, like) @ self.slopes + self.intercept

    def _log_volume(self, z: Tensor) -> Tensor:
        return self.units.log_slope(z).sum(-1) + self.colour.logdet()


def _inputs(units: RobustStandardizer | None, features: Tensor | None, like: Tensor) -> Tensor:
    return like.new_zeros(*like.shape[:-1], 1) if units is None else units(features)


def _regress(inputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Slopes, intercepts, and residuals out of fold, whose size is that of new rows' residuals."""
    from sklearn.linear_model import Ridge, RidgeCV
    from sklearn.model_selection import KFold, cross_val_predict

    ridge = RidgeCV(np.logspace(-6, 6, 25), alpha_per_target=True).fit(inputs, targets)
    folds = KFold(min(10, len(inputs)), shuffle=True, random_state=0)
    held_out = cross_val_predict(Ridge(ridge.alpha_), inputs, targets, cv=folds)
    slopes = ridge.coef_.reshape(targets.shape[1], -1).T
    return slopes, np.atleast_1d(ridge.intercept_), targets - held_out.reshape(targets.shape)


def _covariance_root(residuals: np.ndarray) -> np.ndarray:
    """``R`` with ``R.T @ R`` the covariance. It turns the axes as little as any such matrix."""
    from sklearn.covariance import ShrunkCovariance
    from sklearn.model_selection import GridSearchCV, KFold

    scale = np.sqrt(np.square(residuals).mean(0))
    search = GridSearchCV(
        ShrunkCovariance(assume_centered=True),
        {"shrinkage": [1e-9, 1e-6, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.2, 0.4, 0.7, 1.0]},
        cv=KFold(min(5, len(residuals) // 2), shuffle=True, random_state=0),
    )
    correlation = search.fit(residuals / scale).best_estimator_.covariance_
    variances, axes = np.linalg.eigh(correlation)
    return (axes * np.sqrt(variances)) @ axes.T * scale
