"""The best Gaussian for some rows, as a change of variables that leaves the rest to a flow."""

import numpy as np
import torch
from torch import Tensor, nn

from pyroflow.nn import standardizer

JITTER = 1e-4  # of a column's spread; it keeps constant and collinear columns finite
MAX_ROWS = 20_000
MAX_PLAIN = 1e6  # standard deviations; beside such an outlier, least squares sees no other row
MIN_TAIL_GAIN = 0.05  # nats a row


class Tails(nn.Module):
    """Standardise each column, and draw heavy tails in by asinh. It works in float64.

    Args:
        rows: ``(n, D)``.
        compress: Whether every column is compressed, or none. The default picks the columns
            that then look clearly more Gaussian.
    """

    centre: Tensor
    width: Tensor
    heavy: Tensor

    def __init__(self, rows: Tensor, compress: bool | None = None) -> None:
        super().__init__()
        rows = rows[:MAX_ROWS].double()
        low, centre, high = rows.quantile(rows.new_tensor([0.16, 0.5, 0.84]), dim=0)
        width = rows.std(0).nan_to_num()
        width = torch.where(high > low, high - low, width)
        varies = width > 0
        self.register_buffer("centre", centre)
        self.register_buffer("width", torch.where(varies, width, centre.abs() + (centre == 0)) / 2)
        self.register_buffer("heavy", varies & (compress is not False))
        if compress is None:
            plain, compressed = (rows - centre) / self.width, self(rows)
            gain = (plain.std(0) / compressed.std(0)).log() - self.log_slope(compressed).mean(0)
            self.heavy &= ~(gain + self.width.log() <= MIN_TAIL_GAIN)  # NaN means an overflow

    def forward(self, x: Tensor) -> Tensor:
        return standardizer.compress((x - self.centre) / self.width, self.heavy)

    def inverse(self, z: Tensor) -> Tensor:
        return self.centre + self.width * standardizer.expand(z, self.heavy)

    def log_slope(self, z: Tensor) -> Tensor:
        """The log derivative of :meth:`inverse`, entry by entry."""
        return self.width.log() + standardizer.log_stretch(z, self.heavy)


class LinearGaussian(nn.Module):
    """Maps values to residuals that are about N(0, I), given features or ``None``.

    The mean is a ridge regression and the covariance is shrunk, each by cross-validation.

    Attributes:
        score: The mean log density of the rows that it was built from.
    """

    slopes: Tensor
    intercept: Tensor
    colour: Tensor
    whiten: Tensor

    def __init__(self, values: Tensor, features: Tensor | None, compress: bool | None) -> None:
        super().__init__()
        self.tails = Tails(values, compress)
        self.feature_tails = None if features is None else Tails(features, compress)
        z = self.tails(values[:MAX_ROWS])
        z = z + JITTER * torch.randn_like(z)
        inputs = self._inputs(None if features is None else features[:MAX_ROWS], z)
        slopes, intercept, residuals = _regress(inputs.numpy(force=True), z.numpy(force=True))
        colour = z.new_tensor(_covariance_root(residuals))
        self.register_buffer("slopes", z.new_tensor(slopes))
        self.register_buffer("intercept", z.new_tensor(intercept))
        self.register_buffer("colour", colour)
        self.register_buffer("whiten", colour.inverse())
        white = z.new_tensor(residuals) @ self.whiten
        self.score = float((-0.5 * white.square().sum(-1) - self._log_volume(z)).mean())

    @classmethod
    def best(cls, values: Tensor, features: Tensor | None) -> "LinearGaussian":
        """With heavy tails drawn in, unless that spoils a linear relation."""
        compressed = cls(values, features, None)
        if not any(tails.heavy.any() for tails in compressed.children()):  # type: ignore[operator]
            return compressed
        given = (rows[:MAX_ROWS] for rows in (values, features) if rows is not None)
        pairs = zip(given, compressed.children(), strict=True)
        if any(((rows - t.centre).abs() > MAX_PLAIN * t.width).any() for rows, t in pairs):  # type: ignore[operator]
            return compressed
        return max(compressed, cls(values, features, False), key=lambda base: base.score)

    def to_residuals(
        self, values: Tensor, features: Tensor | None, *, jitter: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The residuals, and the log volume that the values take up per unit of them."""
        z = self.tails(values)
        noisy = z + JITTER * torch.randn_like(z) if jitter else z
        return (noisy - self.mean(features, z)) @ self.whiten, self._log_volume(z)

    def to_values(self, residuals: Tensor, features: Tensor | None) -> tuple[Tensor, Tensor]:
        """The inverse of :meth:`to_residuals`."""
        z = residuals.double() @ self.colour
        z = z + self.mean(features, z)
        return self.tails.inverse(z), self._log_volume(z)

    def _inputs(self, features: Tensor | None, like: Tensor) -> Tensor:
        if self.feature_tails is None:
            return like.new_zeros(*like.shape[:-1], 1)
        return self.feature_tails(features)

    def mean(self, features: Tensor | None, like: Tensor) -> Tensor:
        """That of the values after ``tails``, for rows ``like`` these."""
        return self._inputs(features, like) @ self.slopes + self.intercept

    def _log_volume(self, z: Tensor) -> Tensor:
        return self.tails.log_slope(z).sum(-1) + self.colour.logdet()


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
