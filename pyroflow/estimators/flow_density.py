"""Density estimation with a flow."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import DensityMixin
from sklearn.utils.validation import check_array, check_is_fitted
from torch import Tensor

from pyroflow.checks import check_trailing
from pyroflow.estimators.base import MIN_ROWS, fit_method
from pyroflow.estimators.flow_estimator import FlowEstimator
from pyroflow.estimators.tables import checked_table, numeric_matrix
from pyroflow.estimators.validation import check_like_training
from pyroflow.flows.sources import check_points
from pyroflow.geometry.manifold import Euclidean, Manifold
from pyroflow.rows import as_plain


class FlowDensity(DensityMixin, FlowEstimator):
    """The density of continuous data, in their own units, by flow matching.

    It starts from the best Gaussian, and keeps the flow only if that does better on validation
    rows, so that few rows are not memorised.

    Args:
        manifold: Where the rows lie, such as ``pf.Sphere()`` for unit vectors; flat by default.
        max_steps: The most training steps. The default is 150 times the root of the number of
            rows (400 on a curved space), up to 30,000.
        random_state: Seeds ``fit`` and ``sample``.
        device: Where to train, such as ``"cuda"``. The fitted model is on the CPU.
        verbose: Whether to show a progress bar.

    Attributes:
        density_: The fitted Gaussian and flow.
        history_: The training curves; ``best_epoch`` is 0 if the flow was not kept.
    """

    def __init__(
        self,
        manifold: Manifold | None = None,
        *,
        max_steps: int | None = None,
        random_state: Any = None,
        device: Any = None,
        verbose: bool = False,
    ) -> None:
        self.manifold = manifold
        self.max_steps = max_steps
        self.random_state = random_state
        self.device = device
        self.verbose = verbose

    @fit_method
    def fit(self, X: Any, y: Any = None, *, groups: Any = None, X_val: Any = None) -> Self:
        """Fit to rows ``X``. Stopping uses ``X_val``, or whole ``groups``, or random rows."""
        if not isinstance(self.manifold, Manifold | None):
            raise TypeError(f"manifold is {self.manifold!r}. Pass one such as pf.Sphere().")
        rows = self._points(X, reset=True), None
        check_like_training(X, X_val)
        held_out = None if X_val is None else (self._points(X_val), None)
        self._train(rows, held_out, groups, self.manifold)
        return self

    @torch.no_grad()
    def score_samples(self, X: Any) -> np.ndarray:
        """Each row's log density."""
        check_is_fitted(self)
        return self.density_.log_prob(self._points(X), None).numpy()

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log density of the rows."""
        return float(np.average(self.score_samples(X), weights=sample_weight))

    def sample(self, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """New rows. ``random_state`` defaults to the estimator's."""
        check_is_fitted(self)
        draws = self._decode(self._noise(n_samples, (), random_state), None)
        return draws.reshape(n_samples, *(self.manifold.shape if self.manifold else (-1,))).numpy()

    def _points(self, X: Any, *, reset: bool = False) -> Tensor:
        space, X = self.manifold, as_plain(X)
        if space is not None and np.ndim(X) > 2:
            X = check_trailing("X", torch.as_tensor(np.array(X)), space.shape).flatten(1).numpy()
        X = checked_table(self, X, reset=reset, min_rows=MIN_ROWS if reset else 1)
        if text := [
            name for name, kind in getattr(X, "dtypes", {}).items() if kind.kind not in "biuf"
        ]:
            raise ValueError(
                f"Columns {text} of X are not numbers, and have no density. Drop them."
            )
        points = torch.tensor(check_array(numeric_matrix(X), order="C", input_name="X"))
        if space is None:
            return points
        if points.shape[1] != space.size:
            raise ValueError(
                f"X has {points.shape[1]} columns, but points on {space!r} have shape "
                f"{space.shape}. They must be {space.rule}."
            )
        check_points("X", points, space)
        return points if isinstance(space, Euclidean) else points.view(-1, *space.shape)
