"""Networks, and conditionals with a closed form."""

from pyroflow.nn.fields import DenseField, Field
from pyroflow.nn.heads import BernoulliHead, CategoricalHead, NormalHead
from pyroflow.nn.networks import MLP
from pyroflow.nn.standardizer import Standardizer

__all__ = [
    "MLP",
    "BernoulliHead",
    "CategoricalHead",
    "DenseField",
    "Field",
    "NormalHead",
    "Standardizer",
]
