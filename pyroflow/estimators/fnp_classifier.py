"""Classification with an FNP."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pyroflow.checks import check_size
from pyroflow.estimators.base import check_rows
from pyroflow.estimators.fnp_estimator import FNPEstimator
from pyroflow.processes.residual.uncertainty import Uncertainty, split_entropy
from pyroflow.rows import as_plain


class FNPClassifier(ClassifierMixin, FNPEstimator):
    """Classification that knows what it doesn't know, and names the rows that it predicts from.

    It takes the same X, arguments and attributes as :class:`FNPRegressor`, and labels of any
    kind. Far from the training rows, predictions return to the class frequencies.

    Attributes:
        classes_: The labels, in the order of :meth:`predict_proba`'s columns.
    """

    def predict(self, X: Any) -> np.ndarray:
        """Each row's most probable class."""
        positions = self.predict_proba(X).argmax(1)
        return self.classes_[positions]

    def predict_proba(self, X: Any) -> np.ndarray:
        """``(rows, classes)``."""
        return self._summarise(X, lambda f: [f.distribution.logits.double().softmax(-1)])[0]

    def uncertainty(self, X: Any) -> Uncertainty[np.ndarray]:
        """The predictive entropy in nats, split into noise and lack of knowledge."""
        return Uncertainty(*self._summarise(X, split_entropy))

    def log_prob(self, X: Any, y: Any) -> np.ndarray:
        """Each row's log probability of its label."""
        return self._log_prob(X, y)

    def sample(self, X: Any, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Independent draws of the label: ``(n_samples, rows)``."""
        check_is_fitted(self)
        check_size("n_samples", n_samples, self._checked(X).shape[0])
        generator = torch.Generator().manual_seed(self._seed(random_state))
        probabilities = torch.from_numpy(self.predict_proba(X))
        positions = torch.multinomial(probabilities, n_samples, True, generator=generator)
        return self.classes_[positions.T.numpy()]

    def _learn_y(self, y: Any, used: np.ndarray) -> Any:
        y = _labels(y, len(used), warn=True)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(present := np.unique(y[used])) < 2:
            raise ValueError(f"y has one class, {present[0]}. Pass rows of at least two.")
        return self.classes_.tolist()

    def _convert_y(self, y: Any, rows: int, dtype: torch.dtype | None = None) -> Tensor:
        y = _labels(y, rows)
        positions = pd.Index(self.classes_).get_indexer(y)
        if (positions < 0).any():
            raise ValueError(
                f"y holds {y[positions < 0][0]!r}, which is not among the classes of the training "
                "rows. Drop those rows, or train on some of them."
            )
        return torch.tensor(positions, dtype=torch.long)


def _labels(y: Any, rows: int, warn: bool = False) -> np.ndarray:
    y = column_or_1d(
        np.asarray(as_plain(y), dtype=object if isinstance(y, list) else None), warn=warn
    )
    check_rows(y, rows)
    if (gaps := pd.isna(y)).any():
        raise ValueError(f"y has a gap (NaN) at row {gaps.argmax()}. Drop the rows with no label.")
    if y.dtype == object and pd.api.types.infer_dtype(y) != "string":
        y = pd.Series(y).infer_objects().to_numpy()  # numbers that pandas holds as objects
    assert_all_finite(y, input_name="y")
    return y
