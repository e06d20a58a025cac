"""The only classes and functions that a file can name.

Ours go by a name without its module, so that moving one does not change the format.
"""

import importlib
import sys
from typing import Any

import torch
from torch import nn
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint

from pyroflow.saving.migrations import FORMER

_BY_MODULE = {
    "estimators.autoencoder": "FPAutoencoder",
    "estimators.codec": "RowCodec=Codec",
    "estimators.features": "Features Images OneHot Scaling",
    "estimators.flow_density": "FlowDensity",
    "estimators.flow_regressor": "FlowRegressor",
    "estimators.fnp_classifier": "FNPClassifier",
    "estimators.fnp_estimator": "_Start",
    "estimators.fnp_regressor": "FNPRegressor",
    "flows.couplings": "OptimalTransport",
    "flows.flow": "Flow",
    "flows.paths": "LinearPath TrigonometricPath",
    "flows.solver": "Solver",
    "flows.sources": "Source _DataSource _DistributionSource",
    "geometry.compact": "Rotations Sphere Torus",
    "geometry.manifold": "Euclidean",
    "geometry.product": "Product RigidFrames",
    "inference.amortized": "AmortizedGuide",
    "recipes.autoencoding": "Practice _Prepared",
    "recipes.ensemble": "Split",
    "recipes.density": "FittedDensity _FlatUnits",
    "recipes.gaussian": "LinearGaussian Tails",
    "inference.simulation": "Simulator",
    "nn.autoencoding": "Decoder Encoder _Residual",
    "nn.conv_field": "ConvField _Block",
    "nn.dense_field": "DenseField",
    "nn.heads": "BernoulliHead CategoricalHead CountHead NormalHead StudentTHead",
    "nn.images": "ConvEncoder",
    "nn.members": "MemberLinear MemberMLP PeriodicMLP",
    "nn.networks": "MLP SetEncoder",
    "nn.standardizer": "Standardizer",
    "nn.support": "Support",
    "nn.table": "CountInputs RowLayout TableHead TableInputs",
    "processes.calibrated": "Calibration",
    "processes.fnp": "FNP",
    "processes.fpvae": "FPVAE",
    "processes.free_bits": "KLWeight",
    "processes.functional": "FunctionalProcess",
    "processes.reference": "ReferenceCache StoredRows",
    "processes.residual.calibration": "ResidualCalibration=Calibration",
    "processes.residual.classes": "Classes",
    "processes.residual.conditional": "AnyConditional",
    "processes.residual.embedding": "Embedding",
    "processes.residual.numeric": "Numbers",
    "processes.residual.program": "ResidualFNP",
    "tables.categories": "Categories",
    "tables.columns": "Column",
    "tables.dates": "Calendar",
    "tables.durations": "Durations",
    "tables.numerals": "Numerals",
    "tables.schema": "TableSchema=Schema",
    "training.run": "History",
}
_OURS = {
    entry.partition("=")[0]: (f"pyroflow.{module}", entry.rpartition("=")[2])
    for module, entries in _BY_MODULE.items()
    for entry in entries.split()
}
_NAMES = {place: name for name, place in _OURS.items()}
_FORMER = {name: cls for classes in FORMER.values() for name, cls in classes.items()}
_STOCK_MODULES = "torch.nn.modules.", "torch.distributions.", "pyro.distributions."
_STOCK_BASES = nn.Module, Distribution, Transform, Constraint
FUNCTIONS = {
    "bernoulli": torch.bernoulli,
    "gelu": nn.functional.gelu,
    "relu": nn.functional.relu,
}


def name_of(cls: type) -> str | None:
    """The name of ``cls`` in a file; ``None`` for a user's class."""
    if (ours := _NAMES.get((cls.__module__, cls.__qualname__))) is not None:
        return ours
    name = f"{cls.__module__}:{cls.__qualname__}"
    return name if _stock(name) is cls else None


def named(name: str) -> Any:
    """The class that :func:`name_of` gives ``name``."""
    if name in _OURS:
        module, attribute = _OURS[name]
        return getattr(importlib.import_module(module), attribute)
    if (cls := _FORMER.get(name) or _stock(name)) is None:
        raise LookupError(f"it names {name!r}, which is no layer or distribution of torch or Pyro")
    return cls


def _stock(name: str) -> type | None:
    module, _, attribute = name.partition(":")
    cls = getattr(sys.modules.get(module), attribute, None)
    allowed = isinstance(cls, type) and issubclass(cls, _STOCK_BASES)
    return cls if allowed and f"{cls.__module__}.".startswith(_STOCK_MODULES) else None
