"""The subject for each kind of fitted model."""

import inspect
from typing import Any

from pyro.infer import MCMC
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from pyroflow.diagnostics import of_estimators, of_programs
from pyroflow.diagnostics.subject import Subject
from pyroflow.estimators import FlowDensity, FlowRegressor, FPAutoencoder
from pyroflow.estimators.fnp_estimator import FNPEstimator
from pyroflow.programs.program import Program

_OF_ESTIMATORS = {
    FNPEstimator: of_estimators.FNPSubject,
    FlowRegressor: of_estimators.FlowRegressorSubject,
    FlowDensity: of_estimators.FlowDensitySubject,
    FPAutoencoder: of_estimators.AutoencoderSubject,
}


def subject_of(fitted: Any, X: Any, y: Any, options: dict[str, Any]) -> Subject:
    """``fitted`` with these rows. Only an export can do without ``X``, or without ``y``."""
    kind: type[Subject]
    if isinstance(fitted, BaseEstimator):
        kind = _of_estimator(fitted, X, y)
    elif isinstance(fitted, MCMC):
        kind = of_programs.ChainAlone if X is None else of_programs.ChainSubject
    elif X is None and inspect.signature(Program.of(fitted).model).parameters:
        kind = of_programs.GuideAlone
    else:
        kind, X = of_programs.ProgramSubject, () if X is None else X
    return kind(fitted, X, y, dict(options))


def scored_subject(fitted: Any, X: Any, y: Any, options: dict[str, Any]) -> Subject:
    """One whose rows have all that a log density needs."""
    if X is None:
        raise TypeError("X is None. Pass rows, if you can ones that the model has not seen.")
    subject = subject_of(fitted, X, y, options)
    if isinstance(subject, of_estimators.Supervised) and y is None:
        raise ValueError(f"A {type(fitted).__name__} needs y too.")
    if isinstance(subject, of_programs.ProgramSubject):
        subject.held_out.check_can_score()
    return subject


def _of_estimator(fitted: BaseEstimator, X: Any, y: Any) -> type[Subject]:
    name = type(fitted).__name__
    if not (kinds := [kind for cls, kind in _OF_ESTIMATORS.items() if isinstance(fitted, cls)]):
        raise TypeError(
            f"A {name} gives no distribution. Pass a pyroflow estimator; for a Pipeline, its last "
            "step and the transformed X."
        )
    check_is_fitted(fitted)
    if X is None:
        raise TypeError("X is None. Pass rows, if you can ones that the model has not seen.")
    if y is not None and issubclass(kinds[0], of_estimators.Unsupervised):
        raise ValueError(f"A {name} takes no y.")
    return kinds[0]
