"""Proper scores of whole predictive distributions, for scikit-learn's ``scoring=``."""

from typing import Any

import numpy as np
import scoringrules
from sklearn.pipeline import Pipeline

from pyroflow.estimators.base import Estimator
from pyroflow.estimators.targets import Regressor

DRAWS = 200


def crps_scorer(estimator: Any, X: Any, y: Any) -> float:
    """Minus a regressor's mean CRPS, in the units of y and averaged over several targets.

    It is estimated without bias from 200 seeded draws a row.
    """
    model, X = _final_step(estimator, X)
    if not isinstance(model, Regressor):
        raise TypeError(f"A {type(model).__name__} has no CRPS. Use pf.log_scorer.")
    draws = np.moveaxis(model.sample(X, DRAWS, random_state=0), 0, -1)
    observed = model.model_targets(y, len(draws)).numpy().reshape(draws.shape[:-1])
    return -float(scoringrules.crps_ensemble(observed, draws, estimator="pwm").mean())


def log_scorer(estimator: Any, X: Any, y: Any = None) -> float:
    """The mean log density of y, or for a model of X alone, of the rows that it is given."""
    model, X = _final_step(estimator, X)
    is_supervised = hasattr(model, "log_prob")
    return float(np.mean(model.log_prob(X, y) if is_supervised else model.score_samples(X)))


def _final_step(estimator: Any, X: Any) -> tuple[Any, Any]:
    """Our estimator inside any searches and pipelines, and the rows as it gets them."""
    while not isinstance(estimator, Estimator):
        if isinstance(estimator, Pipeline):
            estimator, X = estimator[-1], estimator[:-1].transform(X) if len(estimator) > 1 else X
        elif hasattr(estimator, "best_estimator_"):
            estimator = estimator.best_estimator_
        else:
            raise TypeError(
                f"A {type(estimator).__name__} gives no distribution. Pass a pyroflow estimator, "
                "or a Pipeline or fitted search that ends in one."
            )
    return estimator, X
