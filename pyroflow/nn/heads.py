"""Conditionals with a closed form: modules that map a context to a Pyro distribution."""

import math
from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from pyroflow.core.checks import check_count, check_finite, check_positive, check_trailing
from pyroflow.core.module import Module
from pyroflow.nn.networks import MLP
from pyroflow.nn.standardizer import Standardizer


class _Head(Module):
    def __init__(
        self,
        shape: tuple[int, ...],
        context: int,
        hidden: Sequence[int],
        network: nn.Module | None,
        name: str | None,
    ) -> None:
        super().__init__(name)
        self.shape = shape
        self.context = check_count("context", context)
        self.network = MLP(context, math.prod(shape), hidden) if network is None else network

    def derived_arguments(self) -> dict[str, Any]:
        return {"features": self.shape, "hidden": ...}

    def outputs(self, context: Tensor) -> Tensor:
        check_finite("context", check_trailing("context", context, (self.context,)))
        outputs = self.network(
            context.reshape(-1, self.context)
        )  # a user's sees one batch dimension
        if (found := math.prod(outputs.shape[1:])) != (size := math.prod(self.shape)):
            raise ValueError(f"network gives {found} outputs a row, but the head needs {size}.")
        return outputs.reshape((*context.shape[:-1], *self.shape))


class NormalHead(_Head):
    """Independent Normals, with means and scales that depend on the context.

    Args:
        features: The size or shape of one value; ``()`` for a scalar.
        context: The size of the context.
        hidden: Widths of the hidden layers.
        network: In place of those, any module from ``(rows, context)`` to all the means and then
            all the raw scales. The other heads take one too, with one output for each entry.
        min_scale: A floor under the scale, relative to ``units``.

    Attributes:
        units: The :class:`Standardizer` of the values. An FNP or FP-VAE sets it from its
            references; elsewhere call ``head.units.observe(y)``.

    >>> d = NormalHead(3, context=2)(torch.zeros(5, 2))
    >>> d.batch_shape, d.event_shape
    (torch.Size([5]), torch.Size([3]))
    """

    def __init__(
        self,
        features: int | Sequence[int] = (),
        *,
        context: int,
        hidden: Sequence[int] = (64,),
        network: nn.Module | None = None,
        min_scale: float = 1e-3,
        name: str | None = None,
    ) -> None:
        shape = event_shape(features)
        super().__init__((2, *shape), context, hidden, network, name)
        self.min_scale = check_positive("min_scale", min_scale)
        self.units = Standardizer(*shape)

    def derived_arguments(self) -> dict[str, Any]:
        return super().derived_arguments() | {"features": self.shape[1:]}

    def forward(self, context: Tensor) -> dist.TorchDistribution:
        loc, raw_scale = self.outputs(context).unbind(-len(self.shape))
        scale = (softplus(raw_scale) + self.min_scale) * self.units.scale
        return self._family(self.units.inverse(loc), scale).to_event(len(self.shape) - 1)

    def _family(self, loc: Tensor, scale: Tensor) -> dist.TorchDistribution:
        return dist.Normal(loc, scale)


class StudentTHead(NormalHead):
    """:class:`NormalHead` with heavy tails: its degrees of freedom, above 2, are learned.

    >>> StudentTHead(context=2)(torch.zeros(5, 2)).df.shape
    torch.Size([5])
    """

    def __init__(
        self,
        features: int | Sequence[int] = (),
        *,
        context: int,
        hidden: Sequence[int] = (64,),
        network: nn.Module | None = None,
        min_scale: float = 1e-3,
        name: str | None = None,
    ) -> None:
        super().__init__(
            features,
            context=context,
            hidden=hidden,
            network=network,
            min_scale=min_scale,
            name=name,
        )
        self.log_df = nn.Parameter(torch.ones(self.shape[1:]))

    def _family(self, loc: Tensor, scale: Tensor) -> dist.TorchDistribution:
        return dist.StudentT(2 + self.log_df.exp(), loc, scale)


class CountHead(_Head):
    """Independent negative binomial counts, of size or shape ``features``; ``()`` for a scalar.

    The context sets the mean, which an ``exposure`` with the batch's shape multiplies. The
    dispersion is learned, and can approach the Poisson's.

    >>> CountHead(3, context=2)(torch.zeros(5, 2)).sample().shape
    torch.Size([5, 3])
    """

    def __init__(
        self,
        features: int | Sequence[int] = (),
        *,
        context: int,
        hidden: Sequence[int] = (64,),
        network: nn.Module | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(event_shape(features), context, hidden, network, name)
        self.log_total = nn.Parameter(torch.ones(self.shape))
        self.units = Standardizer(*self.shape)

    def forward(self, context: Tensor, exposure: Tensor | None = None) -> dist.TorchDistribution:
        usual = self.units.loc.where(self.units.loc > 0, 1)
        logits = self.outputs(context) + usual.log() - self.log_total
        if exposure is not None:
            logits = logits + exposure.log()[(..., *[None] * len(self.shape))]
        return dist.NegativeBinomial(self.log_total.exp(), logits=logits).to_event(len(self.shape))


class BernoulliHead(_Head):
    """Independent 0/1 values of size or shape ``features``; ``()`` for a scalar.

    >>> BernoulliHead((8, 8), context=2)(torch.zeros(5, 2)).sample().shape
    torch.Size([5, 8, 8])
    """

    def __init__(
        self,
        features: int | Sequence[int] = (),
        *,
        context: int,
        hidden: Sequence[int] = (64,),
        network: nn.Module | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(event_shape(features), context, hidden, network, name)

    def forward(self, context: Tensor) -> dist.TorchDistribution:
        return dist.Bernoulli(logits=self.outputs(context)).to_event(len(self.shape))


class CategoricalHead(_Head):
    """One label from 0 to ``classes - 1``.

    >>> CategoricalHead(10, context=2)(torch.zeros(5, 2)).probs.shape
    torch.Size([5, 10])
    """

    def __init__(
        self,
        classes: int,
        *,
        context: int,
        hidden: Sequence[int] = (64,),
        network: nn.Module | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__((check_count("classes", classes, 2),), context, hidden, network, name)

    def derived_arguments(self) -> dict[str, Any]:
        return {"classes": self.shape[0], "hidden": ...}

    def forward(self, context: Tensor) -> dist.TorchDistribution:
        logits = self.outputs(context)  # torch's own checks fail on an empty batch
        return dist.Categorical(logits=logits, validate_args=None if logits.numel() else False)


def event_shape(features: int | Sequence[int]) -> tuple[int, ...]:
    """The shape of one value, from its size or shape."""
    sizes = features if isinstance(features, Sequence) else (features,)
    return tuple(check_count("features", size) for size in sizes)
