"""What the two regressors share: their targets' schema and support, and what follows from those."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pyroflow.core.checks import check_size
from pyroflow.estimators.base import Estimator, check_level, check_rows, target_table
from pyroflow.nn.support import Support
from pyroflow.tables.frames import library_of
from pyroflow.tables.outliers import ordinary_range
from pyroflow.tables.schema import Schema
from pyroflow.tables.supports import chosen_support


class Regressor(RegressorMixin, Estimator):
    """One target or several, which may come by name in any order."""

    target: Any

    @property
    def support_(self) -> Support:
        return self.schemas_["y"].support

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The R^2 of :meth:`predict`."""
        check_is_fitted(self)
        return super().score(X, self._shaped(self.model_targets(y).numpy()), sample_weight)

    def predict_quantiles(self, X: Any, q: Any) -> np.ndarray:
        """Each target's quantiles at the probabilities ``q``: ``(len(q), rows[, targets])``."""
        check_is_fitted(self)
        levels = np.asarray(q, dtype=np.float64)
        if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
            raise ValueError(f"q is {q}. Pass probabilities between 0 and 1, such as [0.1, 0.5].")
        matrix = self._read(X)
        check_size("The length of q", levels.size, len(matrix))
        found = self._quantiles(matrix, torch.tensor(levels.ravel())).swapaxes(0, 1)
        return self._shaped(found if levels.ndim else found[0])

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The central interval that holds each target with probability ``level``, or more."""
        low, high = self.predict_quantiles(X, [(1 - check_level(level)) / 2, (1 + level) / 2])
        return low, high

    def cdf(self, X: Any, y: Any) -> np.ndarray:
        """Each target's probability of being at most ``y``, which may be one number for all."""
        check_is_fitted(self)
        matrix = self._read(X)
        if np.isscalar(y):
            y = np.full((len(matrix), *self.target_shape_), np.clip(y, -1e100, 1e100))
        return self._shaped(self._cdf(matrix, self.model_targets(y, len(matrix))))

    def log_prob(self, X: Any, y: Any) -> np.ndarray:
        """Each row's log density of ``y``, jointly over the targets and in their units.

        On a grid it is that of the cell's probability over its width, and at a heap, of the mass.
        """
        check_is_fitted(self)
        matrix = self._read(X)
        y = self._scored_targets(y, len(matrix))
        return self._log_prob(matrix, y) + self.support_.log_outside(y).sum(1).numpy()

    def _quantiles(self, matrix: Any, levels: Tensor) -> np.ndarray:
        """``(rows, levels, targets)``."""
        raise NotImplementedError

    def _cdf(self, matrix: Any, y: Tensor) -> np.ndarray:
        raise NotImplementedError

    def _log_prob(self, matrix: Any, y: Tensor) -> np.ndarray:
        raise NotImplementedError

    def _learn_targets(self, y: Any, matrix: Any) -> Tensor:
        """Learn the schema of ``y``, whose rows go with ``matrix``, and return it as read."""
        table, self.target_shape_ = target_table(y)
        kinds = dict.fromkeys(table.columns, "number") | {**self._kinds()}
        schema, read = Schema.infer("y", table, kinds)
        _check_ordinary(schema, values := _whole(read[:], len(matrix)))
        found = {
            at: chosen_support("y", name, values[:, at], kinds, target, context=matrix)
            for at, (name, target) in enumerate(self._choices(schema.names).items())
        }
        library = library_of(y) if self.target_shape_ else "numpy"
        schema = schema.with_supports(found)._replace(library=library)
        self.schemas_ = self.schemas_ | {"y": schema}
        return torch.tensor(values)

    def _choices(self, names: list[Any]) -> dict[Any, Any]:
        if not isinstance(self.target, Mapping):
            return dict.fromkeys(names, self.target)
        if unknown := [name for name in self.target if name not in names]:
            raise ValueError(f"target names {unknown}, which y lacks. Pass some of {names}.")
        return {name: self.target.get(name, "auto") for name in names}

    def model_targets(self, y: Any, rows: int | None = None) -> Tensor:
        # (rows, targets), in float64.
        table, shape = target_table(y)
        schema = self.schemas_["y"]
        if table.shape[1] != len(schema.columns):
            raise ValueError(
                f"y has shape {(len(table), *shape)}. Pass rows of shape {self.target_shape_}."
            )
        if not hasattr(y, "columns"):
            table = table.set_axis(schema.names, axis=1)
        return torch.tensor(_whole(schema.read(table)[:], rows or len(table)))

    def _scored_targets(self, y: Any, rows: int) -> Tensor:
        self.schemas_["y"].report_outside(values := self.model_targets(y, rows))
        return values

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(values.shape[:-1] + self.target_shape_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _whole(y: np.ndarray, rows: int) -> np.ndarray:
    check_rows(y, rows)
    if (gaps := np.isnan(y).any(1)).any():
        raise ValueError(
            f"y contains NaN, or a gap marker, at row {gaps.argmax()}. Drop such rows."
        )
    return y


def _check_ordinary(schema: Schema, y: np.ndarray) -> None:
    """Such a value would set the mean alone, and leave float32 no digits for the rest."""
    low, high = ordinary_range(y)
    if (remote := (y < low) | (y > high)).any():
        row, place = np.argwhere(remote)[0]
        raise ValueError(
            f"Column {schema.names[place]!r} of y holds {y[row, place]:g} at row {row}, far beyond "
            "all the rest. If that stands for a gap, drop such rows; if not, fit a logarithm of y."
        )
