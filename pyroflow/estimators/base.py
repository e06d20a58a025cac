"""What all the estimators share: seeding, failed fits, and numeric targets."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Concatenate, ParamSpec, Self, TypeVar

import numpy as np
import torch
from sklearn import config_context
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_array, check_is_fitted
from torch import nn

from pyroflow.checks import check_count
from pyroflow.modes import fitting, forked
from pyroflow.module import keep_out_of_store, without_store
from pyroflow.rows import as_plain
from pyroflow.training.ranks import alone

MIN_ROWS = 5

P = ParamSpec("P")
E = TypeVar("E", bound="Estimator")


class Estimator(BaseEstimator):
    max_steps: int | None
    random_state: Any
    verbose: bool
    device: Any = None  # for models pickled before there was one

    # Whoever passes groups to a splitter has related rows, which validation must not part either.
    __metadata_request__fit: ClassVar = {"groups": True}

    @contextmanager
    def _draft(self) -> Iterator[Self]:
        """A shallow copy to work on, which takes this estimator's place only if all goes well."""
        with fitting(), without_store():
            draft = object.__new__(type(self))
            draft.__dict__ = self.__dict__.copy()
            yield draft
            draft._keep_out_of_store()
            self.__dict__ = draft.__dict__

    def _networks(self) -> list[nn.Module]:
        return [part for part in vars(self).values() if isinstance(part, nn.Module)]

    def _keep_out_of_store(self) -> None:
        for network in self._networks():
            keep_out_of_store(network)

    def __getstate__(self) -> dict[str, Any]:
        """With the requests for metadata as plain data, which outlast a scikit-learn."""
        state = dict(super().__getstate__())
        if (routing := state.pop("_metadata_request", None)) is not None:
            state["_requests"] = routing._serialize()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: part for name, part in state.items() if name != "_requests"})
        with config_context(enable_metadata_routing=True):
            for method, asked in state.get("_requests", {}).items():
                getattr(self, f"set_{method}_request")(**asked)
        self._keep_out_of_store()

    @property
    def _fit_options(self) -> dict[str, Any]:
        return {"device": self.device, "progress": self.verbose}

    def _seed(self, random_state: Any = None) -> int:
        """From ``random_state``, or else the estimator's, or else NumPy's global generator."""
        state = self.random_state if random_state is None else random_state
        return int(check_random_state(state).randint(2**31 - 1))

    def _check_supervised(self, y: Any, X_val: Any, y_val: Any) -> None:
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        if (X_val is None) != (y_val is None):
            raise ValueError("Only one of X_val and y_val is given. Pass both.")


def fit_method(fit: Callable[Concatenate[E, P], E]) -> Callable[Concatenate[E, P], E]:
    """Decorator for ``fit``: it runs on a draft, in this process alone, with its own generator."""

    @functools.wraps(fit)
    def whole_or_not_at_all(self: E, /, *args: P.args, **kwargs: P.kwargs) -> E:
        if self.max_steps is not None:
            check_count("max_steps", self.max_steps)
        torch.empty(0, device=self.device)  # a GPU has a generator only once it is in use
        # With routing on, the fit's own cross_val_predict fails in scikit-learn 1.6.0.
        unrouted = config_context(enable_metadata_routing=False)
        with self._draft() as draft, forked(self._seed()), alone(), unrouted:
            fit(draft, *args, **kwargs)
        return self

    return whole_or_not_at_all


class NumericTargets(RegressorMixin):
    """One target or several, which may come by name in any order."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The R^2 of :meth:`predict`."""
        check_is_fitted(self)
        return super().score(X, self._in_order(y), sample_weight)

    def _learn_targets(self, y: Any) -> None:
        self.target_shape_ = _numbers(y).shape[1:]
        self.target_names_ = list(getattr(y, "columns", []))

    def _target_matrix(self, y: Any, rows: int) -> np.ndarray:
        """``(rows, targets)`` in float64."""
        y = _numbers(self._in_order(y))
        check_rows(y, rows)
        if y[0].size != np.prod(self.target_shape_):
            raise ValueError(f"y has shape {y.shape}. Pass rows of shape {self.target_shape_}.")
        return y.reshape(rows, -1)

    def _in_order(self, y: Any) -> Any:
        if not (self.target_names_ and hasattr(y, "columns")):
            return y
        if set(y.columns) != set(self.target_names_):
            raise ValueError(f"y has columns {list(y.columns)}. Pass {self.target_names_}.")
        return y[self.target_names_]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def check_rows(y: np.ndarray, rows: int) -> None:
    if len(y) != rows:
        raise ValueError(f"y has {len(y)} rows but X has {rows}. Pass one for each row.")


def interval_ends(level: float) -> torch.Tensor:
    """The two probabilities that bound a central interval."""
    if not 0 < level < 1:
        raise ValueError(f"level is {level}. Pass a probability between 0 and 1, such as 0.9.")
    return torch.tensor([1 - level, 1 + level], dtype=torch.float64) / 2


def _numbers(y: Any) -> np.ndarray:
    return check_array(as_plain(y), dtype=np.float64, order="C", ensure_2d=False, input_name="y")
