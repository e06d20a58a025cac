"""Classification with an FNP."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from torch import Tensor

from pyroflow.core.checks import check_size
from pyroflow.estimators.base import Draws, check_level, check_rows
from pyroflow.estimators.fnp_estimator import FNPEstimator
from pyroflow.processes.residual.uncertainty import Uncertainty, split_entropy
from pyroflow.tables.frames import as_pandas
from pyroflow.tables.schema import Matrix, Schema


class FNPClassifier(ClassifierMixin, FNPEstimator):
    """Classification that knows what it doesn't know, and names the rows that it predicts from.

    It takes the same X, attributes and arguments as :class:`FNPRegressor`, but for ``target``, and
    labels of any kind. Far from the training rows, predictions return to the class frequencies.

    Attributes:
        classes_: The labels, in the order of :meth:`predict_proba`'s columns.
    """

    def predict(self, X: Any) -> np.ndarray:
        """Each row's most probable class."""
        positions = self.predict_proba(X).argmax(1)
        return self.classes_[positions]

    def predict_proba(self, X: Any) -> np.ndarray:
        """``(rows, classes)``."""
        return self._probabilities(self._read(X))

    def predict_set(self, X: Any, level: float = 0.9) -> np.ndarray:
        """A mask ``(rows, classes)`` of the fewest classes whose probabilities reach ``level``."""
        level, probabilities = check_level(level), self.predict_proba(X)
        ranked = -np.sort(-probabilities, 1)
        last = (ranked.cumsum(1)[:, :-1] < level).sum(1, keepdims=True)
        return probabilities >= np.take_along_axis(ranked, last, 1)

    def uncertainty(self, X: Any) -> Uncertainty[np.ndarray]:
        """The predictive entropy in nats, split into noise and lack of knowledge."""
        return Uncertainty(*self._summarise(self._read(X), split_entropy))

    def log_prob(self, X: Any, y: Any) -> np.ndarray:
        """Each row's log probability of its label."""
        return self._log_prob(matrix := self._read(X), self.model_targets(y, len(matrix)))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy of :meth:`predict`."""
        predicted = self.predict_proba(X).argmax(1)
        hits = predicted == self._positions(_labels(y, len(predicted)))
        return float(np.average(hits, weights=sample_weight))

    def sample(self, X: Any, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Independent draws of the label: ``(n_samples, rows)``."""
        check_size("n_samples", n_samples, len(matrix := self._read(X)))
        generator = torch.Generator().manual_seed(self._seed(random_state))
        probabilities = torch.from_numpy(self._probabilities(matrix))
        positions = torch.multinomial(probabilities, n_samples, True, generator=generator)
        return self.classes_[positions.T.numpy()]

    def draw(self, X: Any, count: int) -> Draws:
        p, y = self._draw_components(X, count, lambda outcome, _: [outcome.probs, outcome.sample()])
        return Draws({"p": p}, y)

    def _probabilities(self, matrix: Matrix) -> np.ndarray:
        return self._summarise(matrix, lambda f: [f.distribution.logits.double().softmax(-1)])[0]

    def _learn_y(self, y: Any, matrix: Matrix) -> None:
        name, labels = getattr(y, "name", None) or "y", _labels(y, len(matrix), warn=True)
        check_classification_targets(labels)
        schema = Schema.infer("y", pd.DataFrame({name: labels}), {name: "category"})[0]
        self.schemas_["y"] = schema
        self.classes_ = np.unique(np.array(schema.columns[0].spelling.labels, labels.dtype))
        if len(present := self.model_targets(labels, len(matrix)).unique()) < 2:
            raise ValueError(
                f"y has one class, {self.classes_[present[0]]}. Pass rows of at least two."
            )

    def _continues(self, earlier: dict[str, Any]) -> bool:
        return np.array_equal(earlier["classes_"], self.classes_) and super()._continues(earlier)

    def model_targets(self, y: Any, rows: int) -> Tensor:
        if ((positions := self._positions(labels := _labels(y, rows))) < 0).any():
            raise ValueError(
                f"y holds {labels[positions < 0][0]!r}, which is not among the classes of the "
                "training rows. Drop those rows, or train on some of them."
            )
        return torch.tensor(positions, dtype=torch.long)

    def _positions(self, labels: np.ndarray) -> np.ndarray:
        """Among the classes, or -1. A label that is equal to one, as 1 is to True, is that one."""
        schema, classes = self.schemas_["y"], pd.Index(self.classes_)
        read = schema.read(pd.DataFrame({schema.names[0]: labels}), report=False).column(0)
        known = np.r_[classes.get_indexer(schema.columns[0].spelling.labels), -1]
        spelled, equal = known[np.nan_to_num(read, nan=-1).astype(int)], classes.get_indexer(labels)
        return np.where(equal >= 0, equal, spelled)


def _labels(y: Any, rows: int, warn: bool = False) -> np.ndarray:
    y = column_or_1d(
        np.asarray(as_pandas(y), dtype=object if isinstance(y, list) else None), warn=warn
    )
    check_rows(y, rows)
    if (gaps := pd.isna(y) | pd.Series(y, dtype=object).isin([""]).to_numpy()).any():
        raise ValueError(f"y has a gap (NaN) at row {gaps.argmax()}. Drop the rows with no label.")
    if y.dtype == object and pd.api.types.infer_dtype(y) != "string":
        y = pd.Series(y).infer_objects().to_numpy()  # numbers that pandas holds as objects
    assert_all_finite(y, input_name="y")
    return y
