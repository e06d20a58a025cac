"""The way from a user's data to an autoencoder's rows, and back."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_array
from torch import Tensor

from pyroflow.core.rows import blocks, map_rows, take_rows
from pyroflow.estimators.base import Estimator
from pyroflow.estimators.codec import Codec
from pyroflow.estimators.features import FEW_CATEGORIES, Features
from pyroflow.processes.fpvae import FPVAE
from pyroflow.processes.observations import Observations, check_matching
from pyroflow.tables.frames import as_pandas
from pyroflow.tables.schema import Matrix, Schema

BLOCK_ENTRIES = 2**22


class _Given(NamedTuple):
    """The user's X as its schema reads it, and as the model's rows."""

    matrix: np.ndarray
    rows: Observations


class ConvertsRows(Estimator):
    """Learns the form of X, covariates and exposures in ``fit``, and holds later calls to it."""

    likelihood: str
    program_: FPVAE

    def _learn_form(self, X: Any, covariates: Any, exposure: Any) -> np.ndarray:
        """Set up the conversions, and return ``X`` as read."""
        if exposure is not None and self.likelihood != "counts":
            raise ValueError(
                'exposure is given, but only counts have one. Use likelihood="counts".'
            )
        shape = tuple(X.shape if hasattr(X, "shape") else np.asarray(X, dtype=object).shape)
        self.image_shape_ = shape[1:] if len(shape) > 2 else None
        matrix, schema = self._learn_table(X)[:], self.schemas_["X"]
        if pooled := self.image_shape_ is not None:  # a pixel that is always a gap is a number too
            columns = [column._replace(kind="number", why_ignored="") for column in schema.columns]
            schema = schema._replace(columns=columns)
        self.codec_ = Codec.of(schema, matrix, self.likelihood, pooled, self._kinds())
        self.schemas_, self.covariates_ = {"X": self.codec_.schema}, None
        if covariates is not None:
            table, is_named = _covariate_table(covariates)
            schema, given = Schema.infer("covariates", table, self._kinds())
            self.schemas_["covariates"] = schema._replace(library="pandas" if is_named else "numpy")
            self.covariates_ = Features.of(
                schema, given, scaled=True, most_categories=FEW_CATEGORIES
            )
        self._check_kinds()
        self.exposure_unit_ = None if exposure is None else np.median(_exposures(exposure))
        return matrix

    def _checked(self, X: Any, *, reset: bool = False) -> Any:
        if self.image_shape_ is not None:
            if (X := np.asarray(as_pandas(X))).shape[1:] != self.image_shape_:
                raise ValueError(f"X has shape {X.shape}. Pass images of {self.image_shape_}.")
            X = X.reshape(len(X), np.prod(self.image_shape_))
        return super()._checked(X, reset=reset)

    def _given(self, X: Any, *, covariates: Any = None, exposure: Any = None) -> _Given:
        return self._converted(self._read(X)[:], covariates, exposure)

    def _converted(self, matrix: np.ndarray, covariates: Any, exposure: Any) -> _Given:
        side = self._side(covariates, exposure, len(matrix))
        return _Given(matrix, side._replace(x=self.codec_.rows(matrix)))

    def _parts(
        self, matrix: Matrix, covariates: Any, exposure: Any, copies: int = 1
    ) -> Iterator[_Given]:
        """A block at a time, so that memory does not grow with the rows."""
        count, columns = matrix.shape
        side = self._side(covariates, exposure, count)
        for part in blocks(count, BLOCK_ENTRIES // (columns * copies)):
            rows = take_rows(side, part)._replace(x=self.codec_.rows(block := matrix[part]))
            yield _Given(block, self.program_.conform(*rows))

    def _side(self, covariates: Any, exposure: Any, rows: int) -> Observations:
        """Covariates and exposures for so many rows, from as many or from one."""
        check_matching((covariates, exposure), (self.covariates_, self.exposure_unit_))
        side = Observations(
            None,
            None if self.covariates_ is None else self._covariates(self.covariates_, covariates),
            None
            if exposure is None
            else torch.tensor(_exposures(exposure) / self.exposure_unit_).float(),
        )
        for name, part in zip(side._fields, side, strict=True):
            if part is not None and len(part) not in (1, rows):
                raise ValueError(f"{name} has {len(part)} rows. Pass {rows}, or one for all.")
        return map_rows(lambda part: part.expand(rows, *part.shape[1:]), side)

    def _covariates(self, features: Features, covariates: Any) -> Tensor:
        schema, (table, is_named) = self.schemas_["covariates"], _covariate_table(covariates)
        rows = (schema if is_named else schema._replace(library="numpy")).read(table)[:]
        unknown, trust = features.surprise(rows) == 1, features.trust(rows)
        if (unknown := unknown if trust is None else unknown | (trust == 0).any(1)).any():
            raise ValueError(
                f"covariates has {table.iloc[unknown.argmax()].tolist()}, with a category, gap or "
                "change that training had none of. Pass values like those of training."
            )
        return features(rows)

    def _output(self, matrix: np.ndarray, *, exact: bool) -> Any:
        if self.image_shape_ is not None:
            return matrix.reshape(len(matrix), *self.image_shape_)
        return self.schemas_["X"].write(matrix, exact)

    def _filled(self, X: Any, gaps: np.ndarray, matrix: np.ndarray) -> Any:
        if self.image_shape_ is not None:
            return self._output(matrix, exact=True)
        return self.schemas_["X"].fill(
            X if hasattr(X, "columns") else self._checked(X), gaps, matrix
        )


def _covariate_table(covariates: Any) -> tuple[pd.DataFrame, bool]:
    """From a table, one column or one row; and whether its columns have names."""
    covariates = as_pandas(covariates.toarray() if hasattr(covariates, "toarray") else covariates)
    one_row = isinstance(covariates, dict) and not any(map(np.ndim, covariates.values()))
    table = pd.DataFrame([covariates] if one_row or np.isscalar(covariates) else covariates)
    return table, isinstance(covariates, dict | pd.DataFrame)


def _exposures(exposure: Any) -> np.ndarray:
    values = check_array(np.atleast_1d(exposure), ensure_2d=False, input_name="exposure")
    if values.size != len(values) or values.min() <= 0:
        raise ValueError("exposure must be one number above 0 for each row.")
    return values.ravel().astype(np.float64)
