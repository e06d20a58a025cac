"""What the FNP estimators share: fitting, working in blocks, parents and novelty."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_array, check_is_fitted
from torch import Tensor, nn

from pyroflow.estimators import splits
from pyroflow.estimators.base import MIN_ROWS, Estimator, fit_method
from pyroflow.estimators.inputs import Columns, Converted, Images, Inputs, take
from pyroflow.estimators.tables import checked_table
from pyroflow.estimators.validation import check_like_training
from pyroflow.inference import defaults
from pyroflow.inference.defaults import Examples, Plan, Split
from pyroflow.modes import forked
from pyroflow.processes.residual.forecast import Forecast
from pyroflow.processes.residual.program import ResidualFNP
from pyroflow.rows import row_keys

BLOCK_ROWS = 2048


class _Start(NamedTuple):
    """Where a warm start begins: each fold's program, and the keys of the rows on its two sides."""

    programs: list[ResidualFNP]
    keys: list[Split]


class FNPEstimator(Estimator):
    columns_: list[Any]
    start_: _Start

    def __init__(
        self,
        *,
        max_steps: int | None = None,
        warm_start: bool = False,
        random_state: Any = None,
        device: Any = None,
        verbose: bool = False,
    ) -> None:
        self.max_steps = max_steps
        self.warm_start = warm_start
        self.random_state = random_state
        self.device = device
        self.verbose = verbose

    @fit_method
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
    ) -> Self:
        """Fit to ``X`` and ``y``.

        Stopping and calibration use ``X_val``, which is never trained on; or else whole ``groups``
        or random rows, which then join the rest. A weight says how much a row counts beside others.
        """
        self._check_supervised(y, X_val, y_val)
        splits.check_one_way(groups, given := X_val is not None)
        earlier = dict(vars(self)) if self.warm_start and hasattr(self, "start_") else {}
        as_given, X = X, self._checked(X, reset=True, min_rows=MIN_ROWS)
        check_like_training(as_given, X_val)
        weight = _weights(sample_weight, X.shape[0])
        self._learn(X, y, (weight > 0).numpy())
        learned = dict(vars(self))
        folds: list[Split] = []
        if earlier and self._continues(earlier):
            self.__dict__.update(earlier)
            data = self._examples(X, y, weight)
            with forked():  # so that a fresh start is that of a new estimator
                folds, keys = self._folds(data, groups, given, self.start_)
        if not (warm := bool(folds)):
            self.__dict__.update(learned)
            data = self._examples(X, y, weight)
            folds, keys = self._folds(data, groups, given, None)
        held_out = self._given(X_val, y_val, data) if given else None
        self._train(data, folds, held_out, keys, warm)
        return self

    def parents(self, X: Any, k: int = 5) -> tuple[np.ndarray, np.ndarray]:
        """Each row's ``k`` most probable parents: training positions, and edge probabilities."""
        indices, probabilities = self._over_rows(
            X, lambda x, _: self.program_.parents(x.nan_to_num(), k)
        )
        return self.references_[indices], probabilities

    def novelty(self, X: Any) -> np.ndarray:
        """How far each row lies from the training rows, in their usual spacing."""
        return self._over_rows(X, lambda x, _: [self.program_.novelty(x.nan_to_num())])[0]

    def embed(self, X: Any) -> np.ndarray:
        """Each row's u, the point from which its parents are chosen."""
        return self._over_rows(X, lambda x, _: [self.program_.embed(x.nan_to_num())])[0]

    def novelty_threshold(self, false_alarm_rate: float = 0.05) -> float:
        """The novelty that at most this share of rows like the validation rows will exceed."""
        check_is_fitted(self)
        count = len(self.validation_novelty_)
        if not 1 / (count + 1) <= false_alarm_rate < 1:
            raise ValueError(
                f"false_alarm_rate is {false_alarm_rate}, but {count} validation rows can vouch "
                f"for rates from {1 / (count + 1):.3g} to below 1. Pass one of those, or more rows."
            )
        rank = min(count, math.ceil((count + 1) * (1 - false_alarm_rate) - 1e-9))
        return float(self.validation_novelty_[max(rank, 1) - 1])

    def _networks(self) -> list[nn.Module]:
        return [*super()._networks(), *(self.start_.programs if hasattr(self, "start_") else ())]

    def _learn_y(self, y: Any, used: np.ndarray) -> Any:
        """Learn to convert y from the ``used`` rows. Return what a warm start must share."""
        raise NotImplementedError

    def _convert_y(self, y: Any, rows: int, dtype: torch.dtype | None = None) -> Tensor:
        raise NotImplementedError

    def _continues(self, earlier: dict[str, Any]) -> bool:
        """Whether the ``earlier`` attributes' conversions suit the data just learned."""
        return earlier["layout_"] == self.layout_

    def _learn(self, X: Any, y: Any, used: np.ndarray) -> None:
        """Set up the conversions from the ``used`` rows."""
        meaning = self._learn_y(y, used)
        targets = self._convert_y(y, len(used))[used]

        def numbers(rows: Any) -> np.ndarray:
            chosen = targets[rows]
            return (chosen if chosen.dim() > 1 else torch.nn.functional.one_hot(chosen)).numpy()

        counted = X if used.all() else take(X, used.nonzero()[0])
        self.inputs_: Inputs = Images(counted) if X.ndim == 4 else Columns(counted, numbers)
        self.layout_ = meaning, self.columns_, self.inputs_.layout

    def _examples(self, X: Any, y: Any, weight: Tensor) -> Examples:
        x = Converted(self.inputs_, X)
        return Examples(x, self._convert_y(y, len(x)), weight, weight.nonzero()[:, 0])

    def _given(self, X: Any, y: Any, data: Examples) -> Examples:
        X = self._checked(X)
        given = self._examples(X, y, torch.ones(X.shape[0]))
        known = self._keys(data).unique()
        # Among discrete rows, which repeat anyway, a copy is a real observation.
        repeated = torch.isin(self._keys(given), known).float().mean() > 0.5
        if repeated and len(known) > 0.9 * len(data.positions):
            raise ValueError(
                "Most rows of X_val are also in X, and would make the predictions look surer than "
                "they are. Pass rows that are held out, or leave out X_val."
            )
        return given

    def _keys(self, data: Examples) -> Tensor:
        parts = self.inputs_.blocks(len(data.positions))
        return torch.cat([row_keys(data.x[data.positions[part]]) for part in parts])

    def _folds(
        self, data: Examples, groups: Any, given: bool, start: _Start | None
    ) -> tuple[list[Split], list[Split]]:
        """The folds' positions and keys; none if ``start`` cannot go on with these rows."""
        rows, y = data.positions, data.y[data.positions]
        keys, labels = self._keys(data), None if y.is_floating_point() else y
        if given:
            same = start is None or torch.isin(start.keys[0].kept, keys).float().mean() >= 0.5
            folds = [Split(torch.arange(len(rows)), rows[:0])] if same else []
        else:
            if groups is None:
                units = splits.copies(keys, row_keys(y))
            elif np.shape(groups) == (len(data.y),):
                units = torch.tensor(pd.factorize(np.asarray(groups).astype(str))[0])[rows]
            else:
                raise ValueError(f"groups has shape {np.shape(groups)}. Pass one label a row.")
            count = splits.FOLDS if len(rows) <= defaults.MAX_FOLD_ROWS else 1
            if not (folds := splits.make_folds(units, labels, groups is not None, count)):
                raise ValueError(
                    f"None of the {len(rows)} rows can be held out and leave two rows, and every "
                    "class, to train on. Pass more rows or groups, or X_val and y_val."
                )
            if start is not None:
                folds = splits.follow(folds, start.keys, keys, units, labels)
        positions = [Split(rows[fold.kept], rows[fold.held]) for fold in folds]
        return positions, [Split(keys[fold.kept], keys[fold.held]) for fold in folds]

    def _train(
        self,
        data: Examples,
        folds: list[Split],
        given: Examples | None,
        keys: list[Split],
        warm: bool,
    ) -> None:
        kept, images = data.at(folds[0].kept), len(self.inputs_.shape) == 3
        plan = Plan.of(len(kept.positions), images, self.max_steps, warm, self._fit_options)
        if warm:
            starts = self.start_.programs[: len(folds)]
        else:
            classes = len(getattr(self, "classes_", ())) or None
            starts = [defaults.build(kept, classes, self.inputs_.continuous)] * len(folds)
        fitted = defaults.train(starts, data, folds, given, plan)
        self.history_, self.references_ = fitted.history, fitted.references.numpy()
        self.start_ = _Start(fitted.runs, keys[: len(fitted.runs)])
        self.validation_novelty_ = fitted.held_out_novelty.sort().values.double().numpy()
        # In float64 a row's answer does not depend on its block. Convolutions would be too slow.
        self.program_ = (fitted.program if images else fitted.program.double()).eval()

    def _checked(self, X: Any, *, reset: bool = False, min_rows: int = 1) -> Any:
        X = checked_table(
            self, X, reset=reset, min_rows=min_rows, accept_sparse="csr", allow_nd=True
        )
        if X.ndim not in ((2, 4) if reset else (len(self.inputs_.shape) + 1,)):
            raise ValueError(
                f"X has shape {X.shape}. Pass a table (n, columns) or images "
                "(n, channels, height, width), the same kind to fit and to predict."
            )
        return X if hasattr(X, "iloc") or not hasattr(X, "columns") else np.asarray(X)

    @torch.inference_mode()
    def _over_rows(self, X: Any, work: Callable[[Tensor, np.ndarray], Any]) -> list[Any]:
        """``work(x, positions)`` in blocks, with its tensors joined in order."""
        check_is_fitted(self)
        X = self._checked(X)
        results: list[np.ndarray] = []
        positions = np.arange(X.shape[0])
        for part in self.inputs_.blocks(len(positions), BLOCK_ROWS):
            x = self.inputs_(take(X, part))
            gaps = x.isnan().flatten(1).any(1)
            for rows in (rows for rows in (gaps, ~gaps) if rows.any()):
                where = positions[part][rows.numpy()]
                found = [t.numpy() for t in work(x[rows], where)]
                results = results or [
                    np.empty((len(positions), *a.shape[1:]), a.dtype) for a in found
                ]
                for result, block in zip(results, found, strict=True):
                    result[where] = block
        return results

    def _summarise(self, X: Any, summary: Callable[[Forecast], Any]) -> list[Any]:
        return self._over_rows(X, lambda x, _: summary(self._forecast(x)))

    def _forecast(self, x: Tensor) -> Forecast:
        return Forecast.average([*map(self.program_.forecast, self.inputs_.completions(x))])

    def _log_prob(self, X: Any, y: Any) -> np.ndarray:
        check_is_fitted(self)
        X = self._checked(X)
        targets = self._convert_y(y, X.shape[0], self.program_.calibration.reach.dtype)

        def log_prob(x: Tensor, rows: np.ndarray) -> list[Tensor]:
            return [self._forecast(x).distribution.log_prob(targets[rows]).double()]

        return self._over_rows(X, log_prob)[0]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "program_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        accepts = tags.input_tags
        accepts.allow_nan = accepts.string = accepts.categorical = accepts.sparse = True
        return tags


def _weights(sample_weight: Any, rows: int) -> Tensor:
    """Weights that sum to the effective number of rows."""
    if sample_weight is None:
        return torch.ones(rows)
    given = np.full(rows, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weight = check_array(given, dtype=np.float64, ensure_2d=False, input_name="sample_weight")
    if weight.shape != (rows,) or (weight < 0).any():
        raise ValueError(f"sample_weight must hold one number, 0 or more, for each of {rows} rows.")
    weight = weight / max(weight.max(), 1e-300)
    if (effective := weight.sum() ** 2 / max(weight @ weight, 1e-300)) < MIN_ROWS - 1:
        raise ValueError(
            f"sample_weight is zero or next to it for all but about {effective:.0f} rows. "
            f"Spread it over at least {MIN_ROWS}."
        )
    return torch.tensor(weight / weight.sum() * effective, dtype=torch.get_default_dtype())
