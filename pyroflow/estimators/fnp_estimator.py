"""What the FNP estimators share: fitting, working in blocks, parents and novelty."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_array, check_is_fitted
from torch import Tensor, nn

from pyroflow.core.modes import forked
from pyroflow.core.rows import row_keys
from pyroflow.estimators.base import MIN_ROWS, Estimator, check_rows, fit_method
from pyroflow.estimators.features import Batch, Converted, Features, Images, Inputs
from pyroflow.processes.residual.forecast import Forecast
from pyroflow.processes.residual.program import ResidualFNP
from pyroflow.recipes import ensemble, holdout
from pyroflow.recipes.ensemble import Examples, Plan
from pyroflow.recipes.holdout import Split
from pyroflow.tables.frames import as_pandas, library_of, take
from pyroflow.tables.schema import Matrix

BLOCK_ROWS = 2048
MANY_CLASSES = 300  # with each so many more, a row in doubt gets fewer completions
BLOCK_PARAMETERS = 2**19  # of all members, for the rows of a block


class WarmStart(NamedTuple):
    """Where a warm start begins: each fold's program, and the keys of the rows on its two sides."""

    programs: list[ResidualFNP]
    keys: list[Split]


class FNPEstimator(Estimator):
    start_: WarmStart
    inputs_: Inputs
    references_: np.ndarray
    model_targets: Callable[..., Tensor]  # (rows, T) as read, or the positions of labels
    _allowed: ClassVar = {"accept_sparse": "csr", "allow_nd": True}

    def __init__(
        self,
        *,
        kinds: Mapping[Any, str] | None = None,
        max_steps: int | None = None,
        warm_start: bool = False,
        random_state: Any = None,
        device: Any = None,
        verbose: bool = False,
    ) -> None:
        self.kinds = kinds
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
        holdout.check_one_way(groups, given := X_val is not None)
        earlier = dict(vars(self)) if self.warm_start and hasattr(self, "start_") else {}
        X, y, groups, weight, used = self._weighted(X, y, groups, sample_weight)
        matrix = self._learn(X, y)
        learned = dict(vars(self))
        folds: list[Split] = []
        if earlier and self._continues(earlier):
            self.__dict__.update(earlier)
            data = self._examples(self._as_learned(X), y, weight)
            with forked():  # so that a fresh start is that of a new estimator
                folds, keys = self._folds(data, groups, given, self.start_)
        if not (warm := bool(folds)):
            self.__dict__.update(learned)
            data = self._examples(matrix, y, weight)
            folds, keys = self._folds(data, groups, given, None)
        held_out = self._given(X_val, y_val, data) if given else None
        self._train(data, folds, held_out, keys, warm)
        self.references_ = used[self.references_]
        return self

    def parents(self, X: Any, k: int = 5) -> tuple[np.ndarray, np.ndarray]:
        """Each row's ``k`` most probable parents: training positions, and edge probabilities."""
        indices, probabilities = self._over_rows(
            self._read(X), lambda batch: self.program_.parents(batch.x, k)
        )
        return self.references_[indices], probabilities

    def novelty(self, X: Any) -> np.ndarray:
        """How far each row lies from the training rows, in their usual spacing.

        An unseen category, or a change in a column that was constant, adds as much as the
        strangest validation row had.
        """
        matrix = self._read(X, report=False)
        (distances,) = self._over_rows(matrix, lambda batch: [self.program_.novelty(batch.x)])
        parts = self.inputs_.blocks(len(matrix))
        surprise = np.concatenate([self.inputs_.surprise(matrix[part]) for part in parts])
        return distances + surprise * max(1.0, 1.01 * self.validation_novelty_[-1])

    def embed(self, X: Any) -> np.ndarray:
        """Each row's u, the point from which its parents are chosen."""
        return self._over_rows(self._read(X), lambda batch: [self.program_.embed(batch.x)])[0]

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

    def model_inputs(self, X: Any) -> Tensor:
        return self.inputs_(self._read(X)[:])

    def _draw_components(
        self, X: Any, count: int, summary: Callable[[Any, Tensor], list[Tensor]]
    ) -> list[np.ndarray]:
        """Of each draw's distribution and which rows have no parent. A draw has one member."""
        levels = (torch.randperm(count) + torch.rand(count)) / count  # stratified
        found = self._summarise(self._read(X), lambda f: summary(*f.components(levels)))
        return [part.swapaxes(0, 1) for part in found]

    def _networks(self) -> list[nn.Module]:
        return [*super()._networks(), *(self.start_.programs if hasattr(self, "start_") else ())]

    def _learn_y(self, y: Any, matrix: Matrix) -> None:
        raise NotImplementedError

    def _for_training(self, data: Examples, like: Examples) -> Examples:
        """With y as the program takes it. ``like`` holds the training rows."""
        return data

    def _continues(self, earlier: dict[str, Any]) -> bool:
        """Whether the ``earlier`` attributes' conversions suit the data just learned."""
        return _meaning(earlier) == _meaning(vars(self))

    def _weighted(self, X: Any, y: Any, groups: Any, sample_weight: Any) -> tuple[Any, ...]:
        """The rows that have weight, their weights, and their positions."""
        rows = self._checked(X, reset=True).shape[0]
        weight, y = _weights(sample_weight, rows), as_pandas(y)
        if groups is not None and np.shape(groups) != (rows,):
            raise ValueError(f"groups has shape {np.shape(groups)}. Pass one label a row.")
        if len(used := weight.nonzero()[:, 0].numpy()) < rows:
            check_rows(y if hasattr(y, "__len__") else np.asarray(y), rows)
            X = as_pandas(X) if library_of(X) != "numpy" else self._checked(X, reset=True)
            X, y, groups = (None if part is None else take(part, used) for part in (X, y, groups))
        return X, y, groups, weight[used], used

    def _learn(self, X: Any, y: Any) -> Matrix:
        """Set up the conversions, and return ``X`` as read."""
        matrix = self._learn_table(X)
        self._learn_y(y, matrix)
        self._check_kinds()
        schema = self.schemas_.get("X")
        self.inputs_ = (
            Images.of(matrix) if schema is None else Features.of(schema, matrix, scaled=True)
        )
        return matrix

    def _examples(self, matrix: Matrix, y: Any, weight: Tensor) -> Examples:
        x = Converted(self.inputs_, matrix)
        return Examples(x, self.model_targets(y, len(x)), weight, torch.arange(len(x)))

    def _given(self, X: Any, y: Any, data: Examples) -> Examples:
        matrix = self._read_validation(X, data.x.matrix)
        given = self._examples(matrix, y, torch.ones(len(matrix)))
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
        self, data: Examples, groups: Any, given: bool, start: WarmStart | None
    ) -> tuple[list[Split], list[Split]]:
        """The folds' positions and keys; none if ``start`` cannot go on with these rows."""
        rows, y = data.positions, data.y
        keys, labels = self._keys(data), None if y.is_floating_point() else y
        if given:
            same = start is None or torch.isin(start.keys[0].kept, keys).float().mean() >= 0.5
            folds = [Split(torch.arange(len(rows)), rows[:0])] if same else []
        else:
            if groups is None:
                units = holdout.copies(keys, row_keys(y - y.median(0).values))
            else:
                units = torch.tensor(pd.factorize(np.asarray(groups).astype(str))[0])
            count = holdout.FOLDS if len(rows) <= ensemble.MAX_FOLD_ROWS else 1
            if not (folds := holdout.make_folds(units, labels, groups is not None, count)):
                raise ValueError(
                    f"None of the {len(rows)} rows can be held out and leave two rows, and every "
                    "class, to train on. Pass more rows or groups, or X_val and y_val."
                )
            if start is not None:
                folds = holdout.follow(folds, start.keys, keys, units, labels)
        return folds, [Split(keys[fold.kept], keys[fold.held]) for fold in folds]

    def _train(
        self,
        data: Examples,
        folds: list[Split],
        given: Examples | None,
        keys: list[Split],
        warm: bool,
    ) -> None:
        given, data = given and self._for_training(given, data), self._for_training(data, data)
        kept, images = data.at(folds[0].kept), len(self.inputs_.shape) == 3
        plan = Plan.of(len(kept.positions), images, self.max_steps, warm, self._fit_options)
        if warm:
            starts = self.start_.programs[: len(folds)]
        else:
            classes = len(getattr(self, "classes_", ())) or None
            continuous = self.inputs_.continuous if isinstance(self.inputs_, Features) else []
            starts = [ensemble.build(kept, classes, continuous)] * len(folds)
        fitted = ensemble.train(starts, data, folds, given, plan)
        self.history_, self.references_ = fitted.history, fitted.references.numpy()
        self.start_ = WarmStart(fitted.runs, keys[: len(fitted.runs)])
        self.validation_novelty_ = fitted.held_out_novelty.sort().values.double().numpy()
        # In float64 a row's answer does not depend on its block. Convolutions would be too slow.
        self.program_ = (fitted.program if images else fitted.program.double()).eval()

    def _checked(self, X: Any, *, reset: bool = False) -> Any:
        X = super()._checked(X, reset=reset)
        if X.ndim not in ((2, 4) if reset else (len(self.inputs_.shape) + 1,)):
            raise ValueError(
                f"X has shape {X.shape}. Pass a table (n, columns) or images "
                "(n, channels, height, width), the same kind to fit and to predict."
            )
        return X

    @torch.inference_mode()
    def _over_rows(self, matrix: Matrix, work: Callable[[Batch], Any]) -> list[Any]:
        outcome = self.program_.outcome
        most = min(BLOCK_ROWS, BLOCK_PARAMETERS // (outcome.members * (outcome.classes or 1)))
        return self.inputs_.over_rows(matrix, work, max(1, most))

    def _summarise(self, matrix: Matrix, summary: Callable[[Forecast], Any]) -> list[Any]:
        return self._over_rows(matrix, lambda batch: summary(self._forecast(batch)))

    def _forecast(self, batch: Batch) -> Forecast:
        stride = min(4, 1 + (self.program_.outcome.classes or 0) // MANY_CLASSES)
        completions = batch.completions[(stride // 2) % len(batch.completions) :: stride]
        return Forecast.average([*map(self.program_.forecast, completions)])

    def _log_prob(self, matrix: Matrix, y: Tensor) -> np.ndarray:
        def log_prob(batch: Batch) -> list[Tensor]:
            return [self._forecast(batch).distribution.log_prob(y[batch.positions]).double()]

        return self._over_rows(matrix, log_prob)[0]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "program_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        accepts = tags.input_tags
        accepts.allow_nan = accepts.string = accepts.categorical = accepts.sparse = True
        return tags


def _meaning(state: Mapping[str, Any]) -> Any:
    inputs = state["inputs_"]
    return inputs.meaning(state["schemas_"]["X"]) if isinstance(inputs, Features) else inputs.shape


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
