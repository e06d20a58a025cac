"""scikit-learn estimators. They convert input and call the programs; they hold no model logic."""

from pyroflow.estimators.autoencoder import FPAutoencoder
from pyroflow.estimators.flow_density import FlowDensity
from pyroflow.estimators.flow_regressor import FlowRegressor
from pyroflow.estimators.fnp_classifier import FNPClassifier
from pyroflow.estimators.fnp_regressor import FNPRegressor

__all__ = ["FNPClassifier", "FNPRegressor", "FPAutoencoder", "FlowDensity", "FlowRegressor"]
