"""Regression with an FNP."""

from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pyroflow.checks import check_size
from pyroflow.estimators.base import NumericTargets, interval_ends
from pyroflow.estimators.fnp_estimator import FNPEstimator
from pyroflow.estimators.inputs import DONORS
from pyroflow.processes.residual.uncertainty import WAVES, Functions, Uncertainty, split_variance


class FNPRegressor(NumericTargets, FNPEstimator):
    """Regression that knows what it doesn't know, and names the rows that it predicts from.

    X may be a DataFrame with text, categories, dates and gaps, an array, a sparse matrix, or
    images ``(n, channels, height, width)``. Nothing needs scaling or tuning. Far from the training
    rows, predictions return to the mean and spread of y.

    Args:
        max_steps: The most training steps, rounded up to whole epochs. The default grows with the
            root of the number of rows.
        warm_start: Have ``fit`` go on from the last fit, in a quarter of the steps. Pass it the
            old rows with the new.
        random_state: Seeds ``fit``, ``sample`` and ``sample_functions``.
        device: Where to train, such as ``"cuda"``. The fitted model is on the CPU.
        verbose: Whether to show a progress bar.

    Attributes:
        program_: The fitted :class:`~pyroflow.ResidualFNP`, on standardised X and y.
        references_: The positions of the training rows that can be parents.
        history_: The training curves.
    """

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean of y, and if asked its standard deviation."""
        if not return_std:
            return self._values(*self._summarise(X, lambda f: [f.distribution.mean]))
        mean, std = self._summarise(X, lambda f: ((d := f.distribution).mean, d.stddev))
        return self._values(mean), self._spreads(std)

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The central interval that holds each target with probability ``level``."""
        ends = interval_ends(level)
        low, high = self._summarise(X, lambda f: map(f.distribution.icdf, ends))
        return self._values(low), self._values(high)

    def uncertainty(self, X: Any) -> Uncertainty[np.ndarray]:
        """Standard deviations from noise and from lack of knowledge. Their squares sum to y's."""
        return Uncertainty(*(self._spreads(v**0.5) for v in self._summarise(X, split_variance)))

    def log_prob(self, X: Any, y: Any) -> np.ndarray:
        """Each row's log density of ``y``, jointly over the targets and in their units."""
        return self._log_prob(X, y) - np.log(self.target_scale_).sum()

    def sample(self, X: Any, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Independent draws of y: ``(n_samples, rows[, targets])``."""
        check_is_fitted(self)
        check_size("n_samples", n_samples, self._checked(X).shape[0] * len(self.target_scale_))
        generator = np.random.default_rng(self._seed(random_state))
        (draws,) = self._summarise(
            X, lambda f: [f.distribution.draw(n_samples, generator).transpose(0, 1)]
        )
        return self._values(draws.swapaxes(0, 1))

    def sample_functions(self, X: Any, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Noise-free functions at the rows: ``(n_samples, rows[, targets])``.

        The same ``random_state`` and ``n_samples`` give the same functions, at whichever rows.
        """
        check_is_fitted(self)
        rows = max(self._checked(X).shape[0], 2 * WAVES)
        functions = Functions(
            check_size("n_samples", n_samples, rows * len(self.target_scale_)),
            DONORS * self.program_.outcome.members,
            sum(self.program_.embedding.sizes),
            len(self.target_scale_),
            torch.Generator().manual_seed(self._seed(random_state)),
        )
        (draws,) = self._over_rows(
            X,
            lambda x, _: [
                functions(self._forecast(x), self.program_.embed(x.nan_to_num())).transpose(0, 1)
            ],
        )
        return self._values(draws.swapaxes(0, 1))

    def _learn_y(self, y: Any, used: np.ndarray) -> Any:
        self._learn_targets(y)
        y = self._target_matrix(y, len(used))[used]
        # The program has units of its own; these only bring y within reach of float32.
        self.target_loc_ = np.median(y, 0)
        scale = np.abs(y - self.target_loc_).mean(0)
        constant = 1e-6 * np.where(self.target_loc_ == 0, 1, np.abs(self.target_loc_))
        self.target_scale_ = np.where(scale > 0, scale, constant)
        return self.target_shape_, self.target_names_

    def _continues(self, earlier: dict[str, Any]) -> bool:
        if not super()._continues(earlier):
            return False
        ratio = self.target_scale_ / earlier["target_scale_"]
        shift = np.abs(self.target_loc_ - earlier["target_loc_"]) / self.target_scale_
        return bool(((ratio > 1 / 2) & (ratio < 2) & (shift < 1)).all())

    def _convert_y(self, y: Any, rows: int, dtype: torch.dtype | None = None) -> Tensor:
        y = (self._target_matrix(y, rows) - self.target_loc_) / self.target_scale_
        return torch.tensor(y, dtype=dtype or torch.get_default_dtype())

    def _values(self, y: np.ndarray) -> np.ndarray:
        return (self.target_loc_ + self.target_scale_ * y).reshape(
            y.shape[:-1] + self.target_shape_
        )

    def _spreads(self, std: np.ndarray) -> np.ndarray:
        return (self.target_scale_ * std).reshape(std.shape[:-1] + self.target_shape_)
