"""Several networks of one shape that share a step: the members of an ensemble."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyroflow.core.checks import check_count, check_positive, check_trailing

_PRUNED = 1e-3  # a squared norm under which a column's weights count as switched off
_EACH, _SHARED = 2.25, 3.0  # how strongly one member, and all together, favour few columns
_FREE_COLUMNS = 256  # past so many, columns are seldom either needed or useless


class MemberLinear(nn.Module):
    """One dense layer for each member: ``(members, rows, inputs)`` to ``(members, rows, outputs)``.

    Args:
        gain: The spread of the first outputs, for inputs of spread 1.
        orthogonal: Have :func:`~pyroflow.fit` take orthogonalised steps, which suit hidden layers.
    """

    def __init__(
        self, members: int, inputs: int, outputs: int, gain: float = 1.0, orthogonal: bool = False
    ) -> None:
        super().__init__()
        self.orthogonal = orthogonal
        self.weight = nn.Parameter(torch.randn(members, inputs, outputs) * gain / math.sqrt(inputs))
        self.bias = nn.Parameter((torch.rand(members, 1, outputs) - 0.5) * gain)

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x.expand(len(self.weight), -1, -1), self.weight)


class MemberMLP(nn.Module):
    """An MLP for each member, whose outputs start near 0: ``([members,] rows, inputs)`` in."""

    def __init__(self, members: int, inputs: int, outputs: int, hidden: Sequence[int]) -> None:
        super().__init__()
        widths = [inputs, *(check_count("A width in hidden", width) for width in hidden)]
        self.hidden = _hidden_layers(check_count("members", members), widths)
        self.last = MemberLinear(members, widths[-1], outputs, gain=0.1)

    def forward(self, h: Tensor) -> Tensor:
        for layer in self.hidden:
            h = nn.functional.silu(layer(h))
        return self.last(h)

    def penalty(self) -> Tensor:
        """Minus the log of a standard Normal prior on the weights."""
        return 0.5 * _squared_norms(*self.hidden, self.last).sum()


class PeriodicMLP(nn.Module):
    """Several encoders of a standardised table: ``(rows, inputs)`` to ``(members, rows, H)``.

    Each numeric column is joined by sine waves of itself. The first members' waves are slow and
    the last resolve fine detail, so that validation rows can choose between them.

    Args:
        inputs: The number of columns.
        hidden: The layers' widths; the last is H.
        members: The number of networks.
        periodic: The positions of the columns that get waves; all by default.
        waves: Waves for each such column.
        max_frequency: The spread of the last member's frequencies, in radians a unit.
        strength: The weight of :meth:`penalty`.

    >>> PeriodicMLP(3, (16, 8), members=4)(torch.zeros(5, 3)).shape
    torch.Size([4, 5, 8])
    """

    periodic: Tensor
    pace: Tensor

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int] = (48, 48, 48),
        *,
        members: int = 8,
        periodic: Sequence[int] | None = None,
        waves: int = 4,
        max_frequency: float = 6.0,
        strength: float = 1.0,
    ) -> None:
        super().__init__()
        self.inputs = check_count("inputs", inputs)
        self.strength = check_positive("strength", strength, or_zero=True)
        self.hidden, self.members = tuple(hidden), check_count("members", members)
        self.waves, self.max_frequency = waves, max_frequency
        columns = range(inputs) if periodic is None else periodic
        self.register_buffer("periodic", torch.as_tensor(columns, dtype=torch.long).clone())
        self.register_buffer("pace", _spaced(0.3, max_frequency, members).view(-1, 1, 1, 1))
        shape = members, 1, check_count("waves", waves), len(columns)
        self.frequency = nn.Parameter(torch.randn(shape))
        self.phase = nn.Parameter(2 * math.pi * torch.rand(shape))
        # A gain in front of the weights lets a column be switched off in few steps.
        self.gain = nn.Parameter(torch.ones(members, inputs, 1))
        self.wave_gain = nn.Parameter(torch.ones(members, waves, len(columns), 1))
        widths = [inputs + waves * len(columns), *(check_count("A width", w) for w in hidden)]
        self.first = MemberLinear(members, widths[0], widths[1])
        self.rest = _hidden_layers(members, widths[1:])

    def forward(self, x: Tensor) -> Tensor:
        x = check_trailing("The network's input", x, (self.inputs,)).to(self.gain.dtype)
        plain, waved = self._first_weights()
        angles = torch.addcmul(self.phase, x[:, None, self.periodic], self.frequency * self.pace)
        h = torch.baddbmm(self.first.bias, x.expand(len(plain), -1, -1), plain)
        h = nn.functional.silu(torch.baddbmm(h, angles.sin().flatten(2), waved.flatten(1, 2)))
        for layer in self.rest:
            h = nn.functional.silu(layer(h))
        return h

    def penalty(self) -> Tensor:
        """Minus the log prior of the weights. It favours small ones, and few columns in use."""
        plain, waved = (weight.square().sum(-1) for weight in self._first_weights())
        waved = waved.sum(1)
        each = (torch.cat([plain, waved], 1) + _PRUNED).log().sum(1)
        # Members that share the evidence about a column tell noise from signal far better.
        shared = (plain.index_add(1, self.periodic, waved).mean(0) + _PRUNED).log().sum()
        sparsity = _EACH * each.sum() + _SHARED * len(each) * shared
        size = _squared_norms(self.first, *self.rest)
        return self.strength * (min(1, _FREE_COLUMNS / self.inputs) * sparsity + size.sum())

    def _first_weights(self) -> tuple[Tensor, Tensor]:
        plain, waved = self.first.weight.tensor_split([self.inputs], 1)
        gain = 0.5 * self.wave_gain * self.gain[:, None, self.periodic]
        return plain * self.gain, waved.unflatten(1, gain.shape[1:3]) * gain


def _hidden_layers(members: int, widths: Sequence[int]) -> nn.ModuleList:
    pairs = itertools.pairwise(widths)
    return nn.ModuleList(MemberLinear(members, *pair, gain=1.4, orthogonal=True) for pair in pairs)


def _squared_norms(*layers: Any) -> Any:
    return sum(layer.weight.square().sum((1, 2)) for layer in layers)


def _spaced(first: float, last: float, count: int) -> Tensor:
    """The middle of the range for one member; else from end to end, evenly in the logarithm."""
    place = torch.linspace(0, 1, count) if count > 1 else torch.tensor([0.5])
    return first * (last / first) ** place
