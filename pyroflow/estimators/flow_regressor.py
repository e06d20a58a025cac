"""Probabilistic regression with a flow."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pyroflow.core.checks import check_size
from pyroflow.core.rows import blocks
from pyroflow.estimators.base import Draws, fit_method
from pyroflow.estimators.features import DONORS, FEW_CATEGORIES, Batch, Features
from pyroflow.estimators.flow_estimator import FlowEstimator
from pyroflow.estimators.targets import Regressor
from pyroflow.recipes import cells
from pyroflow.tables.schema import Matrix

BLOCK_DRAWS = 2**16
MOMENT_DRAWS = 128
QUANTILE_DRAWS = 512
MOST_RANGES = 2  # of the training targets: how far from its median a draw counts in a mean


class FlowRegressor(Regressor, FlowEstimator):
    """The whole distribution of one or several targets given X, by conditional flow matching.

    It suits targets that are skewed, multimodal or dependent on each other. It starts from the
    best linear Gaussian model, and keeps the flow only if that does better on validation rows.
    X may have text, categories, dates and gaps. It models noise, not lack of knowledge: intervals
    do not widen far from the training rows.

    Args:
        target: ``"auto"`` reads the bounds, grid and heaps of y off the training rows. ``"real"``,
            ``"positive"`` and ``"count"`` say what they are. A dict does so by column.
        kinds: By column, how to read it where the data leave that open: ``{"zip": "category"}``.
        max_steps: The most training steps. The default is 150 times the root of the number of
            rows, up to 30,000.
        random_state: Seeds ``fit`` and ``sample``.
        device: Where to train, such as ``"cuda"``. The fitted model is on the CPU.
        verbose: Whether to show a progress bar.

    Attributes:
        schema_: How each column was read.
        density_: The fitted Gaussian and flow, over the latents of y's support.
        history_: The training curves; ``best_epoch`` is 0 if the flow was not kept.
    """

    def __init__(
        self,
        *,
        target: str | Mapping[Any, str] = "auto",
        kinds: Mapping[Any, str] | None = None,
        max_steps: int | None = None,
        random_state: Any = None,
        device: Any = None,
        verbose: bool = False,
    ) -> None:
        self.target = target
        self.kinds = kinds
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
        matrix, schema = self._learn_table(X), self.schemas_["X"]
        self.inputs_ = Features.of(schema, matrix, scaled=False, most_categories=FEW_CATEGORIES)
        y, held_out = self._learn_targets(y, matrix), None
        self._check_kinds()
        if X_val is not None:
            given = self._read_validation(X_val, matrix)
            held_out = (
                self._latents(self._scored_targets(y_val, len(given))),
                self.inputs_(given[:]),
            )
        self._train((self._latents(y), self.inputs_(matrix[:])), held_out, groups)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean of y, and if asked its standard deviation, by quadrature over the noise."""
        matrix = self._read(X)
        # Points from a wider Normal, weighted back, reach tails that hold 1 row in 100,000.
        width = 1 + 0.7 / self.density_.flow.space.size**0.5
        noise = width * self._even_noise(MOMENT_DRAWS)
        weights = (-0.5 * (1 - width**-2) * noise.square().sum(-1)).softmax(0)[:, None]
        # With the noise's moments made exact, so are those of a Gaussian.
        noise = noise - (weights * noise).sum(0)
        noise = noise @ torch.linalg.cholesky(noise.T @ (weights * noise)).inverse().T

        def moments(latents: Tensor, _: Batch) -> tuple[Tensor, Tensor]:
            shares = weights.repeat_interleave(len(latents) // len(noise), 0)[..., None]
            return self.support_.moments(self._winsorised(latents), shares / shares.sum())

        mean, variance = map(self._shaped, self._over_draws(matrix, noise, moments))
        return (mean, variance**0.5) if return_std else mean

    def sample(self, X: Any, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Draws ``(n_samples, rows[, targets])``. ``random_state`` defaults to the estimator's."""
        return self.draw(X, n_samples, self._seed(random_state)).values

    def model_inputs(self, X: Any) -> Tensor:
        return self.inputs_(self._read(X)[:])

    def draw(self, X: Any, count: int, seed: int) -> Draws:
        # Each draw has a random completion of its row.
        matrix, generator = self._read(X), np.random.default_rng(seed)
        noise = self._noise(count, (len(matrix),), seed)

        def values(batch: Batch) -> list[Tensor]:
            own = noise[:, batch.positions]
            if len(batch.completions) == 1:
                latents = self._decode(own, batch.x)
            else:
                chosen = generator.integers(DONORS, size=own.shape[:2])
                context = torch.stack(batch.completions)[chosen, np.arange(len(batch.x))]
                latents = self._decode(own.flatten(0, 1), context.flatten(0, 1)).view(own.shape)
            return [self.support_.observe(latents).transpose(0, 1)]

        (draws,) = self.inputs_.over_rows(matrix, values, max(1, BLOCK_DRAWS // len(noise)))
        return Draws({"z": noise.numpy()}, self._shaped(draws.swapaxes(0, 1)))

    def _winsorised(self, latents: Tensor) -> Tensor:
        """No row has shaped the far tail, which after an outlier would swamp the mean."""
        columns, support = self.schemas_["y"].columns, self.support_
        low, high = latents.new_tensor([[c.low, c.high] for c in columns]).T
        median = support.unrounded(latents.median(0).values)
        reach = MOST_RANGES * (high.maximum(median) - low.minimum(median))
        reach = reach.where(high > low, math.inf)
        least, most = support.cells(median - reach).lower, support.cells(median + reach).upper
        return latents.clamp(least, most)

    @torch.no_grad()
    def _quantiles(self, matrix: Matrix, levels: Tensor) -> np.ndarray:
        def quantiles(batch: Batch) -> list[Tensor]:
            if self._is_increasing and len(batch.completions) == 1:
                latents = self._decode(torch.special.ndtri(levels).view(-1, 1, 1), batch.x)
            else:
                noise = self._even_noise(max(QUANTILE_DRAWS, round(10 / rarest)))
                parts = (self._latents_of(part, noise) for part in _parts(batch, noise))
                latents = torch.cat([part.quantile(levels, 0) for part in parts], 1)
            return [self.support_.observe(latents).transpose(0, 1)]

        rarest = float(levels.minimum(1 - levels).min())
        return self.inputs_.over_rows(matrix, quantiles, max(1, BLOCK_DRAWS // len(levels)))[0]

    @torch.no_grad()
    def _cdf(self, matrix: Matrix, y: Tensor) -> np.ndarray:
        ends = self.support_.threshold(y)

        def of_draws(latents: Tensor, batch: Batch) -> list[Tensor]:
            return [(latents <= ends[batch.positions]).double().mean(0)]

        def exact(batch: Batch) -> list[Tensor]:
            each = [
                cells.to_source(self.density_, ends[batch.positions], x) for x in batch.completions
            ]
            return [torch.special.ndtr(torch.stack(each)).mean(0)]

        if self._is_increasing:
            return self.inputs_.over_rows(matrix, exact, BLOCK_DRAWS)[0]
        return self._over_draws(matrix, self._even_noise(QUANTILE_DRAWS), of_draws)[0]

    @torch.no_grad()
    def _log_prob(self, matrix: Matrix, y: Tensor) -> np.ndarray:
        def log_prob(batch: Batch) -> list[Tensor]:
            given = y[batch.positions].repeat(count := len(batch.completions), 1)
            each = self._log_score(given, torch.cat(batch.completions))
            return [each.view(count, -1).logsumexp(0) - math.log(count)]

        return self.inputs_.over_rows(matrix, log_prob, BLOCK_DRAWS)[0]

    @property
    def _is_increasing(self) -> bool:
        """A flow in one dimension is, and so carries quantiles."""
        return self.density_.flow.space.size == 1

    def _even_noise(self, draws: int) -> Tensor:
        """At least ``draws`` standard Normal points, spread evenly."""
        size = self.density_.flow.space.size
        check_size("The number of draws for this level", draws, 100 * size)
        draws = 2 ** int(np.ceil(np.log2(max(draws, 8 * size))))
        uniform = torch.quasirandom.SobolEngine(size).draw(draws, dtype=torch.float64)
        return torch.special.ndtri(uniform + 0.5 / draws)

    def _over_draws(
        self, matrix: Matrix, noise: Tensor, summary: Callable[[Tensor, Batch], Any]
    ) -> list[np.ndarray]:
        def work(batch: Batch) -> Any:
            return summary(self._latents_of(batch, noise), batch)

        return self.inputs_.over_rows(matrix, work, max(1, BLOCK_DRAWS // len(noise)))

    def _latents_of(self, batch: Batch, noise: Tensor) -> Tensor:
        """``(draws, rows, targets)``: where each point of ``noise`` leads, for each completion."""
        latents = self._decode(noise[:, None], torch.cat(batch.completions))
        return latents.reshape(-1, len(batch.x), latents.shape[-1])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags


def _parts(batch: Batch, noise: Tensor) -> Iterator[Batch]:
    size = max(1, BLOCK_DRAWS // (len(noise) * len(batch.completions)))
    for part in blocks(len(batch.x), size):
        yield Batch(batch.positions[part], batch.x[part], [x[part] for x in batch.completions])
