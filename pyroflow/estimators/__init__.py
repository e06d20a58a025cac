"""scikit-learn estimators. They convert input and call the programs; they hold no model logic."""

from pyroflow.estimators.flow_density import FlowDensity
from pyroflow.estimators.flow_regressor import FlowRegressor

__all__ = ["FlowDensity", "FlowRegressor"]
