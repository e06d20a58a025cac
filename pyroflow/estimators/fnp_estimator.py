"""What the FNP estimators share: fitting, working in blocks, parents and novelty."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from sklearn.utils.validation import check_array, check_is_fitted
from torch import Tensor

from pyroflow.estimators import splits
from pyroflow.estimators.base import MIN_ROWS, Estimator
from pyroflow.estimators.inputs import Columns, Converted, Images, Inputs, take
from pyroflow.estimators.tables import checked_table
from pyroflow.inference import defaults
from pyroflow.inference.defaults import Examples, Plan, Split
from pyroflow.processes.residual.forecast import Forecast
from pyroflow.processes.residual.program import ResidualFNP

BLOCK_ROWS = 2048


class _Start(NamedTuple):
    """Where a warm start begins: a program that has not seen the held-out rows, and their keys."""

    program: ResidualFNP
    keys: Split
    meaning: Any


class FNPEstimator(Estimator):
    def __init__(
        self,
        *,
        max_steps: int | None = None,
        warm_start: bool = False,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.max_steps = max_steps
        self.warm_start = warm_start
        self.random_state = random_state
        self.verbose = verbose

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
        with self._fitting():
            self._check_supervised(y, X_val, y_val)
            start = getattr(self, "start_", None) if self.warm_start else None
            X = self._checked(X, reset=start is None, min_rows=MIN_ROWS)
            weight = _weights(sample_weight, X.shape[0])
            data, start = self._prepare(X, y, weight, start)
            folds, keys = self._folds(data, groups, X_val is not None, start)
            given = None if X_val is None else self._examples(X_val, y_val)
            self._train(data, folds, given, keys, start)
        return self

    def parents(self, X: Any, k: int = 5) -> tuple[np.ndarray, np.ndarray]:
        """The positions in the training rows of each row's ``k`` most probable parents, ``(n, k)``,
        and the probability of each edge.
        """
        indices, probabilities = self._over_rows(X, lambda x, _: self.program_.parents(x[0], k))
        return self.references_[indices], probabilities

    def novelty(self, X: Any) -> np.ndarray:
        """How far each row lies from the training rows, in their usual spacing."""
        return self._over_rows(X, lambda x, _: [self.program_.novelty(x[0])])[0]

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

    def _learn_y(self, y: Any, used: np.ndarray) -> Any:
        """Learn to convert y from the ``used`` rows. Return what a warm start must share."""
        raise NotImplementedError

    def _convert_y(self, y: Any, rows: int, dtype: torch.dtype | None = None) -> Tensor:
        raise NotImplementedError

    def _prepare(
        self, X: Any, y: Any, weight: Tensor, start: _Start | None
    ) -> tuple[Examples, _Start | None]:
        """Convert the data: as before, if a warm start can go on with them."""
        earlier, used = dict(vars(self)), (weight > 0).numpy()
        meaning = self._learn_y(y, used)
        targets = self._convert_y(y, len(used))[used]
        classes = len(getattr(self, "classes_", ()))

        def numbers(rows: Any) -> np.ndarray:
            return (np.eye(classes)[targets[rows]] if classes else targets[rows].numpy()).reshape(
                len(rows), -1
            )

        counted = X if used.all() else take(X, used.nonzero()[0])
        self.inputs_: Inputs = Images(counted) if X.ndim == 4 else Columns(counted, numbers)
        self.meaning_ = meaning, self.inputs_.layout
        if start is not None and start.meaning == self.meaning_:
            self.__dict__.update(earlier)
        else:
            start = None
        x, targets = Converted(self.inputs_, X), self._convert_y(y, len(used))
        return Examples(x, targets, weight, torch.as_tensor(used.nonzero()[0])), start

    def _folds(
        self, data: Examples, groups: Any, given: bool, start: _Start | None
    ) -> tuple[list[Split], Split]:
        """The positions of the rows to train on and to hold out, and the first fold's keys."""
        rows, y = data.positions, data.y[data.positions]
        if groups is None:
            parts = (data.at(rows[part]).load()[:2] for part in self.inputs_.blocks(len(rows)))
            keys = torch.cat([splits.row_keys(*part) for part in parts])
        else:
            groups = np.asarray(groups)
            if groups.shape != (len(data.y),):
                raise ValueError(f"groups has shape {groups.shape}. Pass one label for each row.")
            groups = groups[rows.numpy()]
            keys = splits.group_keys(groups)
        labelled = not y.is_floating_point()
        order = splits.stratified_order(y) if labelled else torch.randperm(len(rows))
        split = splits.split_rows(order, groups, given=given)
        if start is not None and not given:
            followed = splits.follow(split, keys, start.keys)
            split = followed if min(map(len, followed)) else split
        folds = [split]
        if start is None and not given and len(rows) <= defaults.MAX_FOLD_ROWS:
            folds += splits.further_folds(split, order, None if groups is None else keys)
        if labelled:
            folds = [splits.keep_every_class(fold, y) for fold in folds]
        folds = [fold for fold in folds if len(fold.kept) > 1 and (given or len(fold.held))]
        if not folds:
            raise ValueError(
                f"None of the {len(rows)} rows can be held out and leave two rows, and every "
                "class, to train on. Pass more rows or groups, or X_val and y_val."
            )
        positions = [Split(rows[fold.kept], rows[fold.held]) for fold in folds]
        return positions, Split(keys[folds[0].kept], keys[folds[0].held])

    def _train(
        self,
        data: Examples,
        folds: list[Split],
        given: Examples | None,
        keys: Split,
        start: _Start | None,
    ) -> None:
        kept, images = data.at(folds[0].kept), len(self.inputs_.shape) == 3
        plan = Plan.of(len(kept.positions), images, self.max_steps, start is not None, self.verbose)
        if start is None:
            classes = len(getattr(self, "classes_", ())) or None
            program = defaults.build(kept, classes, self.inputs_.continuous)
        else:
            program = copy.deepcopy(start.program)
        fitted = defaults.train(program, data, folds, given, plan)
        self.history_, self.references_ = fitted.history, fitted.references.numpy()
        self.start_ = _Start(fitted.first_run, keys, self.meaning_)
        self.validation_novelty_ = fitted.held_out_novelty.sort().values.double().numpy()
        # In float64 a row's answer does not depend on its block. Convolutions would be too slow.
        self.program_ = (fitted.program if images else fitted.program.double()).eval()

    def _examples(self, X: Any, y: Any) -> Examples:
        x = Converted(self.inputs_, self._checked(X))
        positions = torch.randperm(len(x))[: defaults.MAX_REFERENCES]
        return Examples(x, self._convert_y(y, len(x)), torch.ones(len(x)), positions)

    def _checked(self, X: Any, *, reset: bool = False, min_rows: int = 1) -> Any:
        X = X.numpy(force=True) if isinstance(X, Tensor) else X
        X = checked_table(
            self, X, reset=reset, min_rows=min_rows, accept_sparse="csr", allow_nd=True
        )
        if X.ndim not in ((2, 4) if reset else (len(self.inputs_.shape) + 1,)):
            raise ValueError(
                f"X has shape {X.shape}. Pass a table (n, columns) or images "
                "(n, channels, height, width), the same kind to fit and to predict."
            )
        return X if hasattr(X, "iloc") or not hasattr(X, "columns") else np.asarray(X)

    @torch.no_grad()
    def _over_rows(self, X: Any, work: Callable[[list[Tensor], np.ndarray], Any]) -> list[Any]:
        """``work(completions, positions)`` in blocks, with its tensors joined in order."""
        check_is_fitted(self)
        X = self._checked(X)
        results: list[np.ndarray] = []
        positions = np.arange(X.shape[0])
        for part in self.inputs_.blocks(len(positions), BLOCK_ROWS):
            x = self.inputs_(take(X, part))
            gaps = x.isnan().flatten(1).any(1)
            for rows in (rows for rows in (gaps, ~gaps) if rows.any()):
                where = positions[part][rows.numpy()]
                found = [t.numpy() for t in work(self.inputs_.completions(x[rows]), where)]
                results = results or [
                    np.empty((len(positions), *a.shape[1:]), a.dtype) for a in found
                ]
                for result, block in zip(results, found, strict=True):
                    result[where] = block
        return results

    def _summarise(self, X: Any, summary: Callable[[Forecast], Any]) -> list[Any]:
        return self._over_rows(X, lambda x, _: summary(self._forecast(x)))

    def _forecast(self, completions: list[Tensor]) -> Forecast:
        return Forecast.average([self.program_.forecast(x) for x in completions])

    def _log_prob(self, X: Any, y: Any) -> np.ndarray:
        check_is_fitted(self)
        X = self._checked(X)
        targets = self._convert_y(y, X.shape[0], self.program_.calibration.reach.dtype)

        def log_prob(x: list[Tensor], rows: np.ndarray) -> list[Tensor]:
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
    """Weights whose mean, among those above 0, is 1."""
    if sample_weight is None:
        return torch.ones(rows)
    given = np.full(rows, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weight = check_array(given, dtype=np.float64, ensure_2d=False, input_name="sample_weight")
    if weight.shape != (rows,) or (weight < 0).any():
        raise ValueError(f"sample_weight must hold one number, 0 or more, for each of {rows} rows.")
    if (used := np.count_nonzero(weight)) < MIN_ROWS:
        raise ValueError(
            f"sample_weight is zero for all but {used} rows. Give weight to at least {MIN_ROWS}."
        )
    return torch.tensor(weight / weight.sum() * used, dtype=torch.get_default_dtype())
