"""What all the estimators share: reading X, seeding and failed fits."""

import copy
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Concatenate, NamedTuple, ParamSpec, Self, TypeVar

import numpy as np
import pandas as pd
import torch
from sklearn import config_context
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_array, check_is_fitted, validate_data
from torch import nn

from pyroflow.core.checks import check_count
from pyroflow.core.modes import fitting, forked
from pyroflow.core.module import keep_out_of_store, without_store
from pyroflow.estimators import validation
from pyroflow.estimators.features import Features
from pyroflow.saving import payloads
from pyroflow.tables.frames import as_frame, as_pandas, library_of
from pyroflow.tables.schema import Matrix, Schema, check_kinds, check_names, describe
from pyroflow.training.ranks import alone

MIN_ROWS = 5

P = ParamSpec("P")
E = TypeVar("E", bound="Estimator")


class Draws(NamedTuple):
    """Joint draws ``(draws, rows, ...)`` of a model's latents, by name, and of its values."""

    latents: dict[str, np.ndarray]
    values: np.ndarray


class Estimator(BaseEstimator):
    """Diagnostics use ``model_inputs``, ``model_targets`` and ``draw``, which are not for users."""

    max_steps: int | None
    random_state: Any
    verbose: bool
    device: Any
    kinds: Mapping[Any, str] | None
    schemas_: dict[str, Schema]
    _allowed: ClassVar[dict[str, Any]] = {"accept_sparse": "csr"}  # for scikit-learn's check_array

    # Whoever passes groups to a splitter has related rows, which validation must not part either.
    __metadata_request__fit: ClassVar = {"groups": True}

    @property
    def schema_(self) -> pd.DataFrame:
        """A row for each column: how it was read, its gaps, its support, and why it is ignored."""
        check_is_fitted(self)
        table = describe(*self.schemas_.values())
        for role, name in ("X", "inputs_"), ("covariates", "covariates_"):
            if isinstance(features := getattr(self, name, None), Features):
                rows, read_as = np.flatnonzero(table.role == role), table.columns.get_loc("read_as")
                for at, (low, high) in features.clipped.items():
                    told = table.iloc[rows[at], read_as], f"clipped from {low:.3g} to {high:.3g}"
                    table.iloc[rows[at], read_as] = ", ".join(filter(None, told))
        return table

    def _learn_table(self, X: Any) -> Matrix:
        """Learn the schema of ``X``, and return it as read. Images have none."""
        table, self.schemas_ = self._checked(X, reset=True), {}
        if table.ndim > 2:
            return Matrix(table)
        schema, matrix = Schema.infer("X", table, self._kinds())
        self.schemas_["X"] = schema._replace(library=library_of(X)) if schema.has_names else schema
        return matrix

    def _read(self, X: Any, *, report: bool = True) -> Matrix:
        check_is_fitted(self)
        return self._as_learned(X, report)

    def _as_learned(self, X: Any, report: bool = True) -> Matrix:
        table = self._checked(X)
        return self.schemas_["X"].read(table, report) if "X" in self.schemas_ else Matrix(table)

    def _read_validation(self, X_val: Any, X: Matrix, *, pooled: bool = False) -> Matrix:
        """Refuse rows wholly unlike ``X``. With ``pooled``, all its columns count as one."""
        schema, table = self.schemas_.get("X"), as_pandas(X_val)
        if isinstance(table, pd.DataFrame) and not (schema and schema.has_names):
            table = table.set_axis(range(table.shape[1]), axis=1)
        try:
            rows = self._as_learned(table)
        except ValueError as error:
            raise ValueError(f"X_val is not like X: {error} {validation.REMEDY}") from None
        validation.check_units(X, rows, None if pooled else schema)
        self._checked(X_val)  # scikit-learn warns if only one of the two has names
        return rows

    def _checked(self, X: Any, *, reset: bool = False) -> Any:
        """``X`` as a DataFrame, array or CSR matrix of the right size."""
        if X is None or isinstance(X, str | os.PathLike):
            raise ValueError(f"X is {X!r}. Pass the rows themselves, as an array or a DataFrame.")
        X, rows = as_pandas(X), MIN_ROWS if reset else 1
        if not isinstance(X, pd.DataFrame):
            dtype = object if isinstance(X, list | tuple) else None  # or numbers would become text
            options = {"dtype": dtype, "ensure_all_finite": False, "ensure_min_samples": rows}
            X = check_array(X, estimator=self, input_name="X", **options, **self._allowed)
        elif not X.shape[1]:
            raise ValueError("X has no columns. Pass at least one.")
        elif len(X) < rows:
            raise ValueError(f"X has {len(X)} sample(s). Pass at least {rows}.")
        elif not reset and "X" in self.schemas_ and self.schemas_["X"].has_names:
            return X  # the schema finds the columns by name
        elif reset:
            check_names("X", X)
        return validate_data(self, X, reset=reset, skip_check_array=True)

    def _kinds(self) -> Mapping[Any, str]:
        return check_kinds(self.kinds)

    def _check_kinds(self) -> None:
        """Once all the schemas are learned: refuse a name that none of them has."""
        names = [name for schema in self.schemas_.values() for name in schema.names]
        if unknown := [name for name in self._kinds() if name not in names]:
            raise ValueError(
                f"kinds names {unknown}, which are no columns. Pass some of {names[:30]}."
            )

    @contextmanager
    def _draft(self) -> Iterator[Self]:
        """A shallow copy to work on, which takes this estimator's place only if all goes well."""
        with fitting(), without_store():
            yield (draft := copy.copy(self))
            draft._keep_out_of_store()
            self.__dict__ = draft.__dict__

    def _networks(self) -> list[nn.Module]:
        return [part for part in vars(self).values() if isinstance(part, nn.Module)]

    def _keep_out_of_store(self) -> None:
        for network in self._networks():
            keep_out_of_store(network)

    def _plain_attributes(self) -> dict[str, Any]:
        # With the requests for metadata as plain data, which outlast a scikit-learn.
        attributes = dict(vars(self))
        if (routing := attributes.pop("_metadata_request", None)) is not None:
            attributes["_requests"] = routing._serialize()
        return attributes

    def _restore(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(
            {name: part for name, part in attributes.items() if name != "_requests"}
        )
        with config_context(enable_metadata_routing=True):
            for method, asked in attributes.get("_requests", {}).items():
                getattr(self, f"set_{method}_request")(**asked)
        self._keep_out_of_store()

    def __copy__(self) -> Self:
        (twin := object.__new__(type(self))).__dict__ = self.__dict__.copy()
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = twin = object.__new__(type(self))
        twin._restore(copy.deepcopy(self._plain_attributes(), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return payloads.of(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        payloads.restore(self, state)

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


def target_table(y: Any) -> tuple[pd.DataFrame, tuple[int, ...]]:
    """``y`` with a column for each target, and the shape of one row."""
    y = as_pandas(y)
    if isinstance(y, pd.DataFrame):
        return y, y.shape[1:]
    if isinstance(y, pd.Series):
        return y.to_frame("y" if y.name is None else y.name), ()
    dtype = object if isinstance(y, list | tuple) else None
    y = check_array(y, dtype=dtype, ensure_2d=False, ensure_all_finite=False, input_name="y")
    names = ["y"] if y.ndim == 1 else [f"y{place}" for place in range(y.shape[1])]
    return as_frame(y.reshape(len(y), -1)).set_axis(names, axis=1), y.shape[1:]


def check_rows(y: Any, rows: int) -> None:
    if len(y) != rows:
        raise ValueError(f"y has {len(y)} rows but X has {rows}. Pass one for each row.")


def check_level(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"level is {level}. Pass a probability between 0 and 1, such as 0.9.")
    return level
