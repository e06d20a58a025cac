"""Rows that mix numbers, 0/1 columns and categories: their likelihood, and a network's view."""

from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid, softplus

from pyroflow.core import private
from pyroflow.core.module import Module
from pyroflow.nn.standardizer import Standardizer, compress, expand, log_stretch
from pyroflow.nn.support import Support

MIN_SCALE = 0.003
_LIMIT = 30.0  # standard deviations; no network is trained on inputs further out


class RowLayout(nn.Module):
    """What a row's columns are: standardised numbers, then bits, then positions among categories.

    Args:
        support: That of the numbers.
        heavy: Whether a number's tails are drawn in by asinh.
        bits: The count of 0/1 columns.
        levels: How many categories each of the last columns has.
    """

    heavy: Tensor

    def __init__(self, support: Support, heavy: Tensor, bits: int, levels: list[int]) -> None:
        super().__init__()
        for name, value in {**support._asdict(), "heavy": heavy}.items():
            self.register_buffer(name, value)
        self.bits, self.levels, self.sizes = bits, levels, [len(heavy), bits, len(levels)]
        self.output_sizes = [len(heavy), len(heavy), bits, sum(levels)]

    @property
    def support(self) -> Support:
        return Support(*(private.buffers_of(self)[name] for name in Support._fields))

    def spread_out(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The numbers with tails drawn in, and all else as 0/1 columns. Gaps stay NaN."""
        numbers, bits, labels = x.split(self.sizes, -1)
        pairs = zip(labels.unbind(-1), self.levels, strict=True)
        # Unlike ==, this keeps a NaN.
        hot = [(1 - (c[..., None] - torch.arange(n).to(x)).abs()).clamp(min=0) for c, n in pairs]
        return compress(numbers, self.heavy), torch.cat([bits, *hot], -1) if hot else bits


class TableInputs(nn.Module):
    """Rows as a network takes them: near 0 and 1, with NaN at gaps."""

    centre: Tensor

    def __init__(self, layout: RowLayout, centre: Tensor) -> None:
        super().__init__()
        self.layout = layout
        self.register_buffer("centre", centre)

    @classmethod
    def of(cls, layout: RowLayout, sample: Tensor) -> "TableInputs":
        return cls(layout, torch.cat(layout.spread_out(sample), -1).nanmean(0).nan_to_num())

    def forward(self, x: Tensor) -> Tensor:
        numbers, bits = self.layout.spread_out(x)
        if numbers.shape[-1]:
            bits = torch.cat([numbers.clamp(-_LIMIT, _LIMIT), bits], -1)
        return bits - self.centre

    def usual_outputs(self) -> Tensor:
        """A :class:`TableHead`'s outputs for a model that knows only the columns' means."""
        count, _, bits, _ = self.layout.output_sizes
        loc, bit, share = self.centre.tensor_split([count, count + bits])
        return torch.cat([loc, torch.full_like(loc, -1.5), bit.logit(1e-3), (share + 1e-3).log()])


class CountInputs(nn.Module):
    """Counts or rates as a network takes them: standardised logarithms, with NaN at gaps."""

    def __init__(self, units: Standardizer) -> None:
        super().__init__()
        self.units = units

    @classmethod
    def of(cls, sample: Tensor) -> "CountInputs":
        units = Standardizer(sample.shape[1]).observe(sample.log1p().nan_to_num())
        # A floor, so that a rare count is not scaled up to dominate the input.
        units.spread.clamp_(min=0.3)
        return cls(units)

    def forward(self, x: Tensor) -> Tensor:
        return self.units(x.log1p()).clamp(-_LIMIT, _LIMIT)


class TableHead(Module):
    """A conditional over rows of a :class:`RowLayout`, whose columns are independent.

    Args:
        layout: What the columns are.
        network: Maps the context to ``sum(layout.output_sizes)`` outputs.
    """

    def __init__(self, layout: RowLayout, network: nn.Module) -> None:
        super().__init__()
        self.layout, self.network = layout, network

    def forward(self, context: Tensor) -> TorchDistribution:
        return Entries(self.layout, self.network(context)).to_event(1)


class _Parameters(NamedTuple):
    loc: Tensor
    scale: Tensor
    bits: Tensor
    categories: tuple[Tensor, ...]


class Entries(TorchDistribution):
    """One batch entry for each column: logistic numbers, Bernoulli bits and categories.

    The logistic is over the latents of the numbers' support, so tied values cannot make the density
    grow without bound.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.real

    def __init__(self, layout: RowLayout, outputs: Tensor) -> None:
        self.layout, self.outputs = layout, outputs
        super().__init__(torch.Size([*outputs.shape[:-1], sum(layout.sizes)]), validate_args=False)

    def expand(self, batch_shape: Any, _instance: object = None) -> "Entries":
        return Entries(self.layout, self.outputs.expand(*batch_shape[:-1], -1))

    def log_prob(self, value: Tensor) -> Tensor:
        loc, scale, logits, categories = self._parameters()
        value = value.expand(torch.broadcast_shapes(value.shape, self.batch_shape))
        numbers, bits, labels = value.split(self.layout.sizes, -1)
        parts = [self._number_log_prob(numbers, loc, scale)] if loc.shape[-1] else []
        parts += [-binary_cross_entropy_with_logits(logits.expand_as(bits), bits, reduction="none")]
        for label, scores in zip(labels.unbind(-1), categories, strict=True):
            parts.append(_categorical(scores).log_prob(label)[..., None])
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        loc, scale, logits, categories = self.expand(self.shape(sample_shape))._parameters()
        numbers = self._numbers(loc + scale * torch.rand_like(loc).logit(1e-7))
        numbers = self.layout.support.on_grid(numbers)
        labels = [_categorical(scores).sample()[..., None] for scores in categories]
        return torch.cat([numbers, logits.sigmoid().bernoulli(), *labels], -1)

    @property
    def centre(self) -> Tensor:
        """The numbers' medians, the bits' probabilities and the likeliest categories."""
        loc, _, logits, categories = self._parameters()
        labels = [scores.argmax(-1, keepdim=True) for scores in categories]
        return torch.cat([self._numbers(loc), logits.sigmoid(), *labels], -1)

    def _parameters(self) -> _Parameters:
        loc, raw_scale, bits, labels = self.outputs.split(self.layout.output_sizes, -1)
        categories = labels.split(self.layout.levels, -1) if self.layout.levels else ()
        return _Parameters(loc, softplus(raw_scale) + MIN_SCALE, bits, categories)

    def _numbers(self, compressed: Tensor) -> Tensor:
        return self.layout.support.unrounded(expand(compressed.clamp(-100, 100), self.layout.heavy))

    def _number_log_prob(self, x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        cells, heavy = self.layout.support.cells(x), self.layout.heavy
        has_lower, has_upper = cells.lower.isfinite(), cells.upper.isfinite()
        lower = compress(cells.lower.where(has_lower, cells.point), heavy)
        upper = compress(cells.upper.where(has_upper, cells.point), heavy)
        width = upper - lower
        is_wide = width > 1e-3 * (1 + lower.abs())  # or it is mostly rounding error
        log_ratio = cells.log_slope - log_stretch(lower, heavy)
        log_ratio = (width.log() - cells.log_unit).where(is_wide, log_ratio)
        # A cell's mass is P(above its lower end) P(below its upper end) (1 - exp(-width / scale)).
        above, below = logsigmoid((loc - lower) / scale), logsigmoid((upper - loc) / scale)
        reach = (width / scale).clamp(min=1e-9)
        inside = (-(-reach).expm1() / reach / scale).log() + log_ratio
        return (
            above * has_lower
            + below * has_upper
            + inside.where(has_lower & has_upper, -cells.log_unit)
        )


def _categorical(logits: Tensor) -> dist.Categorical:
    return dist.Categorical(logits=logits, validate_args=False)
