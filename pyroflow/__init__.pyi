from . import nn
from .core.archive import FileError
from .core.modes import predicting
from .core.module import Module
from .diagnostics.export import to_arviz
from .diagnostics.flow_plots import plot_densities, plot_density, plot_field, plot_paths
from .diagnostics.model_plots import (
    plot_dag,
    plot_embedding,
    plot_history,
    plot_regression,
)
from .diagnostics.plots import plot_images, plot_parents
from .diagnostics.report import Report, compare, diagnose
from .diagnostics.scorers import crps_scorer, log_scorer
from .diagnostics.simulations import simulation_calibration
from .estimators import (
    FlowDensity,
    FlowRegressor,
    FNPClassifier,
    FNPRegressor,
    FPAutoencoder,
)
from .flows.couplings import OptimalTransport
from .flows.flow import Flow
from .flows.matching import matching
from .flows.paths import LinearPath, Path, TrigonometricPath
from .flows.solver import Solver, SolverError
from .geometry.compact import Rotations, Sphere, Torus
from .geometry.manifold import Euclidean, Manifold
from .geometry.product import Product, RigidFrames
from .inference.amortized import AmortizedGuide, amortize
from .processes.fnp import FNP
from .processes.fpvae import FPVAE
from .processes.functional import FunctionalProcess
from .processes.reference import split_reference
from .processes.residual.classes import Classes
from .processes.residual.numeric import Numbers
from .processes.residual.program import ResidualFNP
from .programs.likelihood import log_likelihood
from .recipes.distillation import distill
from .saving.files import load, save
from .saving.migrations.pickles import upgrade
from .training.checkpoints import Checkpoint
from .training.fit import fit
from .training.progress import History
from .training.ranks import alone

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
