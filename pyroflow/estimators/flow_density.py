"""Density estimation with a flow."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import DensityMixin
from sklearn.utils.validation import check_array, check_is_fitted
from torch import Tensor

from pyroflow.core.checks import check_trailing
from pyroflow.estimators.base import Draws, fit_method
from pyroflow.estimators.flow_estimator import FlowEstimator
from pyroflow.flows.sources import check_points
from pyroflow.geometry.manifold import Euclidean, Manifold
from pyroflow.nn.support import Support
from pyroflow.tables.frames import as_pandas
from pyroflow.tables.schema import Matrix
from pyroflow.tables.supports import chosen_support


class FlowDensity(DensityMixin, FlowEstimator):
    """The density of numbers and dates, in their own units, by flow matching.

    It starts from the best Gaussian, and keeps the flow only if that does better on validation
    rows, so that few rows are not memorised.

    Args:
        manifold: Where the rows lie, such as ``pf.Sphere()`` for unit vectors; flat by default.
        target: ``"auto"`` reads each column's bounds, grid and heaps off the training rows.
            ``"real"``, ``"positive"`` and ``"count"`` say what they are; ``kinds`` can by column.
        kinds: By column, how to read it where the data leave that open: ``{"zip": "category"}``.
        max_steps: The most training steps. The default is 150 times the root of the number of
            rows (400 on a curved space), up to 30,000.
        random_state: Seeds ``fit`` and ``sample``.
        device: Where to train, such as ``"cuda"``. The fitted model is on the CPU.
        verbose: Whether to show a progress bar.

    Attributes:
        schema_: How each column was read.
        density_: The fitted Gaussian and flow, over the latents of the columns' support.
        history_: The training curves; ``best_epoch`` is 0 if the flow was not kept.
    """

    def __init__(
        self,
        manifold: Manifold | None = None,
        *,
        target: str = "auto",
        kinds: Mapping[Any, str] | None = None,
        max_steps: int | None = None,
        random_state: Any = None,
        device: Any = None,
        verbose: bool = False,
    ) -> None:
        self.manifold = manifold
        self.target = target
        self.kinds = kinds
        self.max_steps = max_steps
        self.random_state = random_state
        self.device = device
        self.verbose = verbose

    @fit_method
    def fit(self, X: Any, y: Any = None, *, groups: Any = None, X_val: Any = None) -> Self:
        """Fit to rows ``X``. Stopping uses ``X_val``, or whole ``groups``, or random rows."""
        if not isinstance(self.manifold, Manifold | None):
            raise TypeError(f"manifold is {self.manifold!r}. Pass one such as pf.Sphere().")
        self._learn_support(matrix := self._learn_table(X))
        self._check_kinds()
        held_out = None
        if X_val is not None:
            given = self._read_validation(X_val, matrix)
            held_out = self._for_training(given)
        self._train(self._for_training(matrix), held_out, groups, self.manifold)
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """Each row's log density.

        On a grid it is that of the cell's probability over its size, and at a heap, of the mass.
        """
        points = self.model_inputs(X)
        self.schemas_["X"].report_outside(points.flatten(1))
        return self.log_density(points).numpy()

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log density of the rows."""
        return float(np.average(self.score_samples(X), weights=sample_weight))

    def sample(self, n_samples: int = 1, random_state: Any = None) -> Any:
        """New rows: an array, or a table if the training rows had text or dates.

        ``random_state`` defaults to the estimator's.
        """
        check_is_fitted(self)
        draws = self._values(self._noise(n_samples, (), self._seed(random_state)))
        if self.manifold is not None:
            return draws.reshape(n_samples, *self.manifold.shape).numpy()
        schema = self.schemas_["X"]
        matrix = np.full((n_samples, len(schema.columns)), np.nan)
        matrix[:, [column.support is not None for column in schema.columns]] = draws
        return (
            matrix if all(c.dtype.kind in "biuf" for c in schema.columns) else schema.write(matrix)
        )

    def model_inputs(self, X: Any) -> Tensor:
        return self._points(self._read(X))

    def draw(self, rows: int, count: int, seed: int) -> Draws:
        noise = self._noise(count, (rows,), seed)
        return Draws({"z": noise.flatten(2).numpy()}, self._values(noise).numpy())

    @property
    def support_(self) -> Support:
        return self.schemas_["X"].support

    @property
    def _is_flat(self) -> bool:
        return isinstance(self.manifold, Euclidean | None)

    def _learn_support(self, matrix: Matrix) -> None:
        schema, values, found = self.schemas_["X"], matrix[:], {}
        if text := [column.name for column in schema.columns if column.kind == "category"]:
            raise ValueError(
                f"Columns {text} of X are not numbers, and have no density. Drop them."
            )
        used = [at for at, c in enumerate(schema.columns) if c.why_ignored in ("", "empty")]
        check_array(values[:, used], input_name="X")
        for at in used:
            others = [values[:, other] for other in used if other != at]
            name, context = schema.columns[at].name, Matrix(others) if others else None
            choices = (self._kinds(), self.target) if self._is_flat else ({}, "real")
            found[at] = chosen_support("X", name, values[:, at], *choices, context=context)
        self.schemas_["X"] = schema.with_supports(found)

    def _for_training(self, matrix: Matrix) -> tuple[Tensor, None]:
        points = self._points(matrix)
        return self._latents(points) if self._is_flat else points, None

    @torch.no_grad()
    def log_density(self, points: Tensor) -> Tensor:
        if not self._is_flat:
            return self.density_.log_prob(points, None)
        scores = self._log_score(points, None)
        return scores + self.support_.log_outside(points).sum(1)

    def _values(self, noise: Tensor) -> Tensor:
        latents = self._decode(noise, None)
        return self.support_.observe(latents) if self._is_flat else latents

    def _checked(self, X: Any, *, reset: bool = False) -> Any:
        if (space := self.manifold) is not None and np.ndim(X := as_pandas(X)) > 2:
            X = check_trailing("X", torch.as_tensor(np.array(X)), space.shape).flatten(1).numpy()
        return super()._checked(X, reset=reset)

    def _points(self, matrix: Matrix) -> Tensor:
        values = self.schemas_["X"].supported(matrix[:]).numpy()
        points = torch.tensor(check_array(values, order="C", input_name="X"))
        if (space := self.manifold) is None:
            return points
        if points.shape[1] != space.size:
            raise ValueError(
                f"X has {points.shape[1]} columns, but points on {space!r} have shape "
                f"{space.shape}. They must be {space.rule}."
            )
        check_points("X", points, space)
        return points if self._is_flat else points.view(-1, *space.shape)
