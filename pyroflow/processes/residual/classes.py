"""The residual FNP's likelihood for labels."""

from collections.abc import Sequence

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyroflow.core.checks import check_count
from pyroflow.nn.standardizer import Standardizer
from pyroflow.processes.residual.outcome import Evidence, Outcome


class Classes(Outcome):
    """One label from 0 to ``classes - 1``, corrected by the parents' observed over expected counts.

    Args:
        classes: The number of classes.
        context: The number of the encoder's features.
        members: The number of heads: that of the encoder's members, if it has any.
        hidden: Widths of each head's hidden layers. Heads on one shared encoder need some.
    """

    num_settings = 1
    classes: int
    _CHANCE = 0.05  # a share of the parents that says little

    def __init__(
        self, classes: int, *, context: int, members: int = 8, hidden: Sequence[int] = ()
    ) -> None:
        super().__init__(context, check_count("classes", classes, 2), members, hidden)
        self.classes, self.moments = classes, Standardizer(classes)

    def observe(self, y: Tensor) -> None:
        self.moments.observe(nn.functional.one_hot(y, self.classes))

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features).log_softmax(-1)

    def messages(self, own: Tensor, y: Tensor) -> Tensor:
        """The label, which all members share, and then each member's probabilities."""
        return torch.cat([nn.functional.one_hot(y, self.classes).to(own)[:, None], own.exp()], 1)

    def combine(
        self, own: Tensor, parents: Evidence | None, settings: Tensor | None, shares: Tensor
    ) -> Tensor:
        if parents is not None:
            observed, expected = (parents.z + self._CHANCE).tensor_split([1], -2)
            ratio = observed / expected
            # A class that the parents have and the network rules out comes back by addition.
            surplus = (self._CHANCE * (ratio - 1)).clamp(min=1e-30)
            own = torch.logaddexp(own + ratio.log(), surplus.log())
        return own if settings is None else own * (-0.5 * settings[0]).exp()

    def marginal(self) -> Tensor:
        return (self.moments.loc + 1e-3 / (1 + self.moments.count)).log()

    def distribution(self, parameters: Tensor) -> dist.Categorical:
        return dist.Categorical(logits=parameters, validate_args=False)

    def mixture(self, log_weights: Tensor, parameters: Tensor) -> dist.Categorical:
        return self.distribution(
            (log_weights[..., None] + parameters.log_softmax(-1)).logsumexp(-2)
        )
