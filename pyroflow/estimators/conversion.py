"""The way from a user's data to an autoencoder's rows, and back."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.utils.validation import check_array, check_is_fitted

from pyroflow.estimators.base import MIN_ROWS, Estimator
from pyroflow.estimators.codec import Codec
from pyroflow.estimators.inputs import Covariates, take
from pyroflow.estimators.tables import checked_table
from pyroflow.processes.fpvae import FPVAE
from pyroflow.processes.observations import Observations, check_matching
from pyroflow.rows import as_plain, blocks, map_rows, take_rows

BLOCK_ENTRIES = 2**22


class _Given(NamedTuple):
    """The user's X as the codec's matrix, and as the model's rows."""

    matrix: np.ndarray
    rows: Observations


class ConvertsRows(Estimator):
    """Learns the form of X, covariates and exposures in ``fit``, and holds later calls to it."""

    likelihood: str
    columns_: list[Any]
    program_: FPVAE

    def _learn_form(self, X: Any, covariates: Any, exposure: Any) -> tuple[int, ...]:
        """Set up the conversions, and return the shape of one row."""
        if exposure is not None and self.likelihood != "counts":
            raise ValueError(
                'exposure is given, but only counts have one. Use likelihood="counts".'
            )
        shape = tuple(X.shape if hasattr(X, "shape") else np.asarray(X, dtype=object).shape)
        self.image_shape_ = shape[1:] if len(shape) > 2 else None
        table = self._table(X, reset=True)
        table = table.toarray() if sparse.issparse(table) else table
        self.codec_ = Codec(table, self.likelihood, pooled=self.image_shape_ is not None)
        self.covariates_ = None if covariates is None else Covariates(covariates)
        self.exposure_unit_ = None if exposure is None else np.median(_exposures(exposure))
        return self.image_shape_ or table.shape[1:]

    def _table(self, X: Any, *, reset: bool = False) -> Any:
        X = as_plain(X)
        if self.image_shape_ is not None:
            if (X := np.asarray(X)).shape[1:] != self.image_shape_:
                raise ValueError(f"X has shape {X.shape}. Pass images of {self.image_shape_}.")
            X = X.reshape(len(X), np.prod(self.image_shape_))
        rows = MIN_ROWS if reset else 1
        return checked_table(self, X, reset=reset, min_rows=rows, accept_sparse="csr")

    def _given(self, X: Any, *, covariates: Any = None, exposure: Any = None) -> _Given:
        table = self._table(X)
        return self._converted(table, self._side(covariates, exposure, table.shape[0]))

    def _converted(self, table: Any, side: Observations) -> _Given:
        matrix = self.codec_.matrix(table.toarray() if sparse.issparse(table) else table)
        return _Given(matrix, side._replace(x=self.codec_.rows(matrix)))

    def _parts(self, X: Any, covariates: Any, exposure: Any, copies: int = 1) -> Iterator[_Given]:
        """``X`` a block at a time, so that memory does not grow with it."""
        count, columns = (table := self._fitted()._table(X)).shape
        side = self._side(covariates, exposure, count)
        for part in blocks(count, max(1, BLOCK_ENTRIES // (columns * copies))):
            matrix, rows = self._converted(take(table, part), take_rows(side, part))
            yield _Given(matrix, self.program_.conform(*rows))

    def _side(self, covariates: Any, exposure: Any, rows: int) -> Observations:
        """Covariates and exposures for so many rows, from as many or from one."""
        check_matching((covariates, exposure), (self.covariates_, self.exposure_unit_))
        side = Observations(
            None,
            None if self.covariates_ is None else self.covariates_(covariates),
            None
            if exposure is None
            else torch.tensor(_exposures(exposure) / self.exposure_unit_).float(),
        )
        for name, part in zip(side._fields, side, strict=True):
            if part is not None and len(part) not in (1, rows):
                raise ValueError(f"{name} has {len(part)} rows. Pass {rows}, or one for all.")
        return map_rows(lambda part: part.expand(rows, *part.shape[1:]), side)

    def _output(self, matrix: np.ndarray, *, exact: bool) -> Any:
        if self.image_shape_ is not None:
            return matrix.reshape(len(matrix), *self.image_shape_)
        return self.codec_.table(matrix, exact=exact)

    def _filled(self, X: Any, matrix: np.ndarray) -> Any:
        if self.image_shape_ is not None or sparse.issparse(X):
            return self._output(matrix, exact=True)
        table = X if isinstance(X, pd.DataFrame) else np.asarray(self._table(X))
        return self.codec_.fill(table, matrix, self.columns_)

    def _fitted(self) -> Self:
        check_is_fitted(self)
        return self


def _exposures(exposure: Any) -> np.ndarray:
    values = check_array(np.atleast_1d(exposure), ensure_2d=False, input_name="exposure")
    if values.size != len(values) or values.min() <= 0:
        raise ValueError("exposure must be one number above 0 for each row.")
    return values.ravel().astype(np.float64)
