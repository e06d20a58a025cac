"""Probabilistic regression with a flow."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pyroflow.checks import check_size
from pyroflow.estimators.base import MIN_ROWS, NumericTargets, fit_method, interval_ends
from pyroflow.estimators.flow_estimator import FlowEstimator
from pyroflow.estimators.tables import TableEncoder, checked_table
from pyroflow.estimators.validation import check_like_training
from pyroflow.rows import blocks

BLOCK_DRAWS = 2**16
MOMENT_DRAWS = 128
QUANTILE_DRAWS = 512


class FlowRegressor(NumericTargets, FlowEstimator):
    """The whole distribution of one or several targets given X, by conditional flow matching.

    It suits targets that are skewed, multimodal or dependent on each other. It starts from the
    best linear Gaussian model, and keeps the flow only if that does better on validation rows.
    X may have text, categories, dates and gaps. It models noise, not lack of knowledge: intervals
    do not widen far from the training rows.

    Args:
        max_steps: The most training steps. The default is 150 times the root of the number of
            rows, up to 30,000.
        random_state: Seeds ``fit`` and ``sample``.
        device: Where to train, such as ``"cuda"``. The fitted model is on the CPU.
        verbose: Whether to show a progress bar.

    Attributes:
        density_: The fitted Gaussian and flow.
        history_: The training curves; ``best_epoch`` is 0 if the flow was not kept.
    """

    def __init__(
        self,
        *,
        max_steps: int | None = None,
        random_state: Any = None,
        device: Any = None,
        verbose: bool = False,
    ) -> None:
        self.max_steps = max_steps
        self.random_state = random_state
        self.device = device
        self.verbose = verbose

    @fit_method
    def fit(
        self, X: Any, y: Any, *, groups: Any = None, X_val: Any = None, y_val: Any = None
    ) -> Self:
        """Fit to ``X`` and ``y``. Stopping uses ``X_val``, or whole ``groups``, or random rows."""
        self._check_supervised(y, X_val, y_val)
        self.table_ = TableEncoder().fit(checked_table(self, X, reset=True, min_rows=MIN_ROWS))
        self._learn_targets(y)
        check_like_training(X, X_val)
        held_out = None if X_val is None else self._pair(X_val, y_val)
        self._train(self._pair(X, y), held_out, groups)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean of y, and if asked its standard deviation, by quadrature over the noise."""
        check_is_fitted(self)
        # Points from a wider Normal, weighted back, reach tails that hold 1 row in 100,000.
        width = 1 + 0.7 / self.density_.flow.space.size**0.5
        noise = width * self._even_noise(MOMENT_DRAWS)
        weights = (-0.5 * (1 - width**-2) * noise.square().sum(-1)).softmax(0)[:, None]
        # With the noise's moments made exact, so are those of a Gaussian.
        noise = noise - (weights * noise).sum(0)
        noise = noise @ torch.linalg.cholesky(noise.T @ (weights * noise)).inverse().T

        def moments(y: Tensor) -> Tensor:
            mean = (weights[..., None] * y).sum(0)
            return torch.stack([mean, (weights[..., None] * (y - mean).square()).sum(0).sqrt()])

        mean, std = self._over_rows(X, noise, moments)
        return (mean, std) if return_std else mean

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The central interval that holds each target with probability ``level``."""
        check_is_fitted(self)
        ends = interval_ends(level)
        if self.density_.flow.space.size == 1:  # the flow is then increasing, and carries quantiles
            low, high = self._over_rows(X, torch.special.ndtri(ends).view(2, 1), lambda y: y)
        else:
            noise = self._even_noise(max(QUANTILE_DRAWS, round(20 / (1 - level))))
            low, high = self._over_rows(X, noise, lambda y: y.quantile(ends, 0))
        return low, high

    @torch.no_grad()
    def log_prob(self, X: Any, y: Any) -> np.ndarray:
        """Each row's log density of ``y``, jointly over the targets and in their units."""
        check_is_fitted(self)
        return self.density_.log_prob(*self._pair(X, y)).numpy()

    def sample(self, X: Any, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Draws ``(n_samples, rows[, targets])``. ``random_state`` defaults to the estimator's."""
        check_is_fitted(self)
        context = self._context(X)
        noise = self._noise(n_samples, (len(context),), random_state)
        return self._shaped(self._decode(noise, context))

    def _even_noise(self, draws: int) -> Tensor:
        """At least ``draws`` standard Normal points, spread evenly."""
        size = self.density_.flow.space.size
        check_size("The number of draws for this level", draws, 100 * size)
        draws = 2 ** int(np.ceil(np.log2(max(draws, 8 * size))))
        uniform = torch.quasirandom.SobolEngine(size).draw(draws, dtype=torch.float64)
        return torch.special.ndtri(uniform + 0.5 / draws)

    def _over_rows(self, X: Any, noise: Tensor, summary: Callable[[Tensor], Tensor]) -> np.ndarray:
        context = self._context(X)
        parts = blocks(len(context), max(1, BLOCK_DRAWS // len(noise)))
        return self._shaped(
            torch.cat([summary(self._decode(noise[:, None], context[p])) for p in parts], 1)
        )

    def _shaped(self, values: Tensor) -> np.ndarray:
        return values.reshape(values.shape[:2] + self.target_shape_).numpy()

    def _context(self, X: Any) -> Tensor:
        return torch.tensor(self.table_.transform(checked_table(self, X, reset=False)))

    def _pair(self, X: Any, y: Any) -> tuple[Tensor, Tensor]:
        context = self._context(X)
        return torch.tensor(self._target_matrix(y, len(context))), context

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags
