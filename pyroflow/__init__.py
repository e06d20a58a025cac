"""Pyro models that know what they don't know."""

import importlib
from typing import TYPE_CHECKING, Any

from pyroflow import nn
from pyroflow.archive import FileError
from pyroflow.flows.couplings import OptimalTransport
from pyroflow.flows.flow import Flow
from pyroflow.flows.matching import matching
from pyroflow.flows.paths import LinearPath, Path, TrigonometricPath
from pyroflow.flows.solver import Solver, SolverError
from pyroflow.geometry.compact import Rotations, Sphere, Torus
from pyroflow.geometry.manifold import Euclidean, Manifold
from pyroflow.geometry.product import Product, RigidFrames
from pyroflow.inference.amortized import AmortizedGuide, amortize
from pyroflow.inference.distillation import distill
from pyroflow.inference.likelihood import log_likelihood
from pyroflow.modes import predicting
from pyroflow.module import Module
from pyroflow.processes.fnp import FNP
from pyroflow.processes.fpvae import FPVAE
from pyroflow.processes.functional import FunctionalProcess
from pyroflow.processes.reference import split_reference
from pyroflow.processes.residual.classes import Classes
from pyroflow.processes.residual.numeric import Numbers
from pyroflow.processes.residual.program import ResidualFNP
from pyroflow.training.checkpoints import Checkpoint
from pyroflow.training.fit import fit
from pyroflow.training.ranks import alone
from pyroflow.training.run import History

if TYPE_CHECKING:
    from pyroflow.diagnostics.export import to_arviz
    from pyroflow.diagnostics.flow_plots import plot_densities, plot_density, plot_field, plot_paths
    from pyroflow.diagnostics.model_plots import (
        plot_dag,
        plot_embedding,
        plot_history,
        plot_regression,
    )
    from pyroflow.diagnostics.plots import plot_images, plot_parents
    from pyroflow.diagnostics.report import Report, compare, diagnose
    from pyroflow.diagnostics.scorers import crps_scorer, log_scorer
    from pyroflow.diagnostics.simulations import simulation_calibration
    from pyroflow.estimators import (
        FlowDensity,
        FlowRegressor,
        FNPClassifier,
        FNPRegressor,
        FPAutoencoder,
    )
    from pyroflow.saving.files import load, save, upgrade

__all__ = [
    "FNP",
    "FPVAE",
    "AmortizedGuide",
    "Checkpoint",
    "Classes",
    "Euclidean",
    "FNPClassifier",
    "FNPRegressor",
    "FPAutoencoder",
    "FileError",
    "Flow",
    "FlowDensity",
    "FlowRegressor",
    "FunctionalProcess",
    "History",
    "LinearPath",
    "Manifold",
    "Module",
    "Numbers",
    "OptimalTransport",
    "Path",
    "Product",
    "Report",
    "ResidualFNP",
    "RigidFrames",
    "Rotations",
    "Solver",
    "SolverError",
    "Sphere",
    "Torus",
    "TrigonometricPath",
    "alone",
    "amortize",
    "compare",
    "crps_scorer",
    "diagnose",
    "distill",
    "fit",
    "load",
    "log_likelihood",
    "log_scorer",
    "matching",
    "nn",
    "plot_dag",
    "plot_densities",
    "plot_density",
    "plot_embedding",
    "plot_field",
    "plot_history",
    "plot_images",
    "plot_parents",
    "plot_paths",
    "plot_regression",
    "predicting",
    "save",
    "simulation_calibration",
    "split_reference",
    "to_arviz",
    "upgrade",
]

# These load on first use, since scikit-learn, ArviZ and matplotlib are slow to import.
_LAZY = {
    "saving.files": ("load", "save", "upgrade"),
    "estimators": (
        "FlowDensity",
        "FlowRegressor",
        "FNPClassifier",
        "FNPRegressor",
        "FPAutoencoder",
    ),
    "diagnostics.export": ("to_arviz",),
    "diagnostics.report": ("Report", "compare", "diagnose"),
    "diagnostics.scorers": ("crps_scorer", "log_scorer"),
    "diagnostics.simulations": ("simulation_calibration",),
    "diagnostics.plots": ("plot_images", "plot_parents"),
    "diagnostics.model_plots": ("plot_dag", "plot_embedding", "plot_history", "plot_regression"),
    "diagnostics.flow_plots": ("plot_densities", "plot_density", "plot_field", "plot_paths"),
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(importlib.import_module(f"pyroflow.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
