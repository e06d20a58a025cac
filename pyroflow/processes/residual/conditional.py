"""Any conditional as the residual FNP's likelihood."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyroflow.core.checks import check_count
from pyroflow.nn.members import MemberMLP
from pyroflow.nn.standardizer import Standardizer
from pyroflow.processes.conditionals import call, learn_units, try_out, unset_units
from pyroflow.processes.residual.outcome import Evidence, Outcome


class AnyConditional(Outcome):
    """A conditional that the members share. The parents' learned messages add to its context."""

    def __init__(self, conditional: nn.Module, context: int, members: int) -> None:
        if not isinstance(size := getattr(conditional, "context", None), int):
            raise TypeError(
                f"likelihood is a {type(conditional).__name__} with no context size. Pass "
                "pf.Numbers, pf.Classes, or a conditional whose .context is the size of its input."
            )
        example = try_out("likelihood", conditional, check_count("context", size), "")
        super().__init__(context, size, members, hidden=(64,))
        self.conditional, self.shape = conditional, tuple(example.event_shape)
        if isinstance(example, dist.Categorical):
            self.classes = example.param_shape[-1]
        self.moments = Standardizer(self.classes or math.prod(self.shape))
        self.message = MemberMLP(members, size + len(self.moments.loc), size, (32,))
        self.orphan = nn.Parameter(torch.zeros(size))

    def observe(self, y: Tensor) -> None:
        self.moments.observe(self._flat(y))
        learn_units(self.conditional, y)

    def marginal_buffers(self) -> list[Tensor]:
        units = unset_units(self.conditional)
        return [*self.moments.buffers(), *(() if units is None else units.buffers())]

    def messages(self, own: Tensor, y: Tensor) -> Tensor:
        label = self.moments(self._flat(y)).asinh()[:, None].expand(-1, self.members, -1)
        return self.message(torch.cat([own, label], -1).transpose(0, 1)).transpose(0, 1)

    def combine(
        self, own: Tensor, parents: Evidence | None, settings: Tensor | None, shares: Tensor
    ) -> Tensor:
        return own if parents is None else own + parents.z

    def marginal(self) -> Tensor:
        return self.orphan

    def distribution(self, parameters: Tensor) -> Any:
        return call(self.conditional, parameters)

    def _flat(self, y: Tensor) -> Tensor:
        return nn.functional.one_hot(y, self.classes) if self.classes else y.reshape(len(y), -1)
