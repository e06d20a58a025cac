"""Networks, and conditionals with a closed form."""

from pyroflow.nn.autoencoding import Decoder, Encoder
from pyroflow.nn.conv_field import ConvField
from pyroflow.nn.dense_field import DenseField
from pyroflow.nn.fields import Field
from pyroflow.nn.heads import BernoulliHead, CategoricalHead, CountHead, NormalHead, StudentTHead
from pyroflow.nn.images import ConvEncoder
from pyroflow.nn.members import PeriodicMLP
from pyroflow.nn.networks import MLP, SetEncoder
from pyroflow.nn.standardizer import Standardizer

__all__ = [
    "MLP",
    "BernoulliHead",
    "CategoricalHead",
    "ConvEncoder",
    "ConvField",
    "CountHead",
    "Decoder",
    "DenseField",
    "Encoder",
    "Field",
    "NormalHead",
    "PeriodicMLP",
    "SetEncoder",
    "Standardizer",
    "StudentTHead",
]
