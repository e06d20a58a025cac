"""Regression with an FNP."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyroflow.core.checks import check_size
from pyroflow.estimators.base import Draws
from pyroflow.estimators.features import DONORS, Batch
from pyroflow.estimators.fnp_estimator import FNPEstimator
from pyroflow.estimators.targets import Regressor
from pyroflow.nn.standardizer import Standardizer
from pyroflow.processes.residual.forecast import Forecast
from pyroflow.processes.residual.observed import ObservedOutcome
from pyroflow.processes.residual.uncertainty import WAVES, Functions, Uncertainty, split_variance
from pyroflow.recipes import ensemble
from pyroflow.recipes.ensemble import Examples
from pyroflow.tables.schema import Matrix
from pyroflow.tables.supports import describe


class FNPRegressor(FNPEstimator, Regressor):
    """Regression that knows what it doesn't know, and names the rows that it predicts from.

    X may be a DataFrame with text, categories, dates and gaps, an array, a sparse matrix, or
    images ``(n, channels, height, width)``. Nothing needs scaling or tuning. Far from the training
    rows, predictions return to the mean and spread of y.

    Args:
        target: ``"auto"`` reads the bounds, grid and heaps of y off the training rows. ``"real"``,
            ``"positive"`` and ``"count"`` say what they are. A dict does so by column.
        kinds: By column, how to read it where the data leave that open: ``{"zip": "category"}``.
        max_steps: The most training steps, rounded up to whole epochs. The default grows with the
            root of the number of rows.
        warm_start: Have ``fit`` go on from the last fit, in a quarter of the steps. Pass it the
            old rows with the new.
        random_state: Seeds ``fit``, ``sample`` and ``sample_functions``.
        device: Where to train, such as ``"cuda"``. The fitted model is on the CPU.
        verbose: Whether to show a progress bar.

    Attributes:
        schema_: How each column was read.
        program_: The fitted :class:`~pyroflow.ResidualFNP`, on standardised X, and on the
            standardised latents of y's support.
        references_: The positions of the training rows that can be parents.
        history_: The training curves.
    """

    def __init__(
        self,
        *,
        target: str | Mapping[Any, str] = "auto",
        kinds: Mapping[Any, str] | None = None,
        max_steps: int | None = None,
        warm_start: bool = False,
        random_state: Any = None,
        device: Any = None,
        verbose: bool = False,
    ) -> None:
        self.target = target
        super().__init__(
            kinds=kinds,
            max_steps=max_steps,
            warm_start=warm_start,
            random_state=random_state,
            device=device,
            verbose=verbose,
        )

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean of y, and if asked its standard deviation."""
        mean, variance = self._summarise(
            self._read(X), lambda f: ((d := f.distribution).mean, d.variance)
        )
        return (
            (self._shaped(mean), self._shaped(variance**0.5)) if return_std else self._shaped(mean)
        )

    def uncertainty(self, X: Any) -> Uncertainty[np.ndarray]:
        """Standard deviations from noise and from lack of knowledge. Their squares sum to y's."""
        variances = self._summarise(self._read(X), split_variance)
        return Uncertainty(*(self._shaped(variance**0.5) for variance in variances))

    def sample(self, X: Any, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Independent draws of y: ``(n_samples, rows[, targets])``."""
        matrix = self._read(X)
        check_size("n_samples", n_samples, len(matrix) * math.prod(self.target_shape_))
        generator = np.random.default_rng(self._seed(random_state))
        (draws,) = self._summarise(
            matrix, lambda f: [f.distribution.draw(n_samples, generator).transpose(0, 1)]
        )
        return self._shaped(draws.swapaxes(0, 1))

    def sample_functions(self, X: Any, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Noise-free functions at the rows: ``(n_samples, rows[, targets])``.

        The same ``random_state`` and ``n_samples`` give the same functions, at whichever rows.
        """
        matrix, targets = self._read(X), math.prod(self.target_shape_)
        functions = Functions(
            check_size("n_samples", n_samples, max(len(matrix), 2 * WAVES) * targets),
            DONORS * self.program_.outcome.members,
            sum(self.program_.embedding.sizes),
            targets,
            torch.Generator().manual_seed(self._seed(random_state)),
        )

        def draw(batch: Batch) -> list[Tensor]:
            values = functions(self._forecast(batch), self.program_.embed(batch.x).double())
            return [values.clamp(self.support_.low, self.support_.high).transpose(0, 1)]

        return self._shaped(self._over_rows(matrix, draw)[0].swapaxes(0, 1))

    def draw(self, X: Any, count: int) -> Draws:
        def mean_and_value(outcome: Any, has_no_parent: Tensor) -> list[Tensor]:
            y = outcome.sample()  # a row with no parent knows nothing of its y
            return [y.where(has_no_parent[..., None], outcome.mean), y]

        means, y = map(self._shaped, self._draw_components(X, count, mean_and_value))
        return Draws({"f": means}, y)

    def _quantiles(self, matrix: Matrix, levels: Tensor) -> np.ndarray:
        return np.stack(self._summarise(matrix, lambda f: map(f.distribution.icdf, levels)), 1)

    def _cdf(self, matrix: Matrix, y: Tensor) -> np.ndarray:
        return self._over_rows(
            matrix, lambda batch: [self._forecast(batch).distribution.cdf(y[batch.positions])]
        )[0]

    def _forecast(self, batch: Batch) -> Forecast:
        latent = super()._forecast(batch)
        units = self.target_units_
        outcome = ObservedOutcome(latent.outcome, units.loc, units.scale, self.support_)
        return latent._replace(outcome=outcome, log_weights=latent.log_weights.double())

    def _learn_y(self, y: Any, matrix: Matrix) -> None:
        y = self._learn_targets(y, matrix).numpy()
        # The program has units of its own; these only bring y within reach of float32.
        scale = np.abs(y - (centre := np.median(y, 0))).mean(0)
        constant = 1e-6 * np.where(centre == 0, 1, np.abs(centre))
        spread = np.where(scale > 0, scale, constant)
        self.target_units_ = Standardizer.fixed(torch.tensor(centre), torch.tensor(spread))

    def _continues(self, earlier: dict[str, Any]) -> bool:
        before, now = (
            [(column.name, describe(column.support)) for column in state["schemas_"]["y"].columns]
            for state in (earlier, vars(self))
        )
        if before != now or earlier["target_shape_"] != self.target_shape_:
            return False
        units, former = self.target_units_, earlier["target_units_"]
        ratio, shift = units.scale / former.scale, units(former.loc).abs()
        return ((ratio > 1 / 2) & (ratio < 2) & (shift < 1)).all() and super()._continues(earlier)

    def _for_training(self, data: Examples, like: Examples) -> Examples:
        if data is not like:
            self.schemas_["y"].report_outside(data.y)
        latents = ensemble.latents(data.y, like.y, self.support_)
        return data._replace(y=self.target_units_(latents).to(torch.get_default_dtype()))
