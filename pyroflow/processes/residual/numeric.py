"""The residual FNP's likelihood for real targets."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyroflow.core.checks import check_count
from pyroflow.nn.heads import event_shape
from pyroflow.nn.standardizer import Standardizer
from pyroflow.processes.residual.outcome import Evidence, Outcome
from pyroflow.processes.residual.student import StudentMixture, student_log_prob


class Numbers(Outcome):
    """Real targets: a mixture of Student-t's, shifted and stretched by the parents' residuals.

    Args:
        features: The size or shape of one target; ``()`` for a scalar.
        context: The number of the encoder's features.
        members: The number of heads: that of the encoder's members, if it has any.
        hidden: Widths of each head's hidden layers. Heads on one shared encoder need some.
        components: The size of every second member's mixture; the rest have one component.
        skewed: Give every member a mixture: one Student-t finds the mode, and not the mean.
    """

    absent: Tensor
    extent: Tensor
    _MIN_LOG_SCALE, _MAX_LOG_SCALE = -7.0, 8.0
    _MIN_DF, _MARGINAL_DF = 2.5, 8.0

    def __init__(
        self,
        features: int | Sequence[int] = (),
        *,
        context: int,
        members: int = 8,
        hidden: Sequence[int] = (),
        components: int = 3,
        skewed: bool = False,
    ) -> None:
        self.features = self.shape = event_shape(features)
        self.size, self.components = math.prod(self.shape), check_count("components", components)
        super().__init__(context, self.size + components * (1 + 2 * self.size), members, hidden)
        self.num_settings, self.skewed = 5 + self.size, skewed
        self.log_df = nn.Parameter(torch.full((members, 1, 1), 2.0))
        single = (members - torch.arange(members)[:, None]) % 2 == 0
        single &= not skewed
        self.register_buffer("absent", -40.0 * (single & (torch.arange(components) > 0))[..., None])
        self.register_buffer("extent", torch.zeros(2, self.size))
        self.units, self.moments = Standardizer(self.size), Standardizer(self.size)

    def observe(self, y: Tensor) -> None:
        y = y.reshape(len(y), -1)
        seen = torch.cat([y.to(self.extent), self.extent]) if self.moments.count else y
        self.extent.copy_(torch.stack(seen.aminmax(dim=0)))
        self.moments.observe(y)
        # Outliers belong in the marginal, but would shrink all else in the network's units.
        ranked, trimmed = y.sort(0).values, math.ceil(len(y) / 100) * (len(y) >= 20)
        low, high = ranked[trimmed], ranked[-1 - trimmed]
        self.units.observe(torch.where(low < high, y.clamp(low, high), y)).settle()

    def marginal_buffers(self) -> list[Tensor]:
        return [self.extent, *self.moments.buffers(), *self.units.buffers()]

    def forward(self, features: Tensor) -> Tensor:
        mean, rest = super().forward(features).unsqueeze(-2).tensor_split([self.size], -1)
        rest = rest.reshape(*rest.shape[:2], self.components, 1 + 2 * self.size)
        logits, offset, log_scale = rest.split([1, self.size, self.size], -1)
        log_weights = (logits + self.absent).log_softmax(-2)
        log_scale = log_scale + torch.linspace(-0.5, 0.5, self.components).to(rest)[:, None]
        log_scale = log_scale.clamp(self._MIN_LOG_SCALE, self._MAX_LOG_SCALE)
        # Offsets are centred, so that the mean has outputs of its own, and shrink with the noise.
        weights = log_weights.exp()
        offset = offset * (weights * log_scale.exp()).sum(-2, keepdim=True).detach()
        loc = mean + offset - (weights * offset).sum(-2, keepdim=True)
        return self._pack(log_weights, self.log_df.expand_as(logits), loc, log_scale)

    def messages(self, own: Tensor, y: Tensor) -> Tensor:
        """The residual in units of its component's scale, and the excess of its clipped square."""
        log_weights, log_df, loc, log_scale = self._unpack(own)
        y, scale = self._standardized(y), log_scale.exp()
        with torch.no_grad():
            each = student_log_prob(y, self._df(log_df), loc, scale).sum(-1, keepdim=True)
        residual = ((log_weights.detach() + each).softmax(-2) * (y - loc) / scale).sum(-2)
        # Pooled in asinh, one outlier counts for little and many that agree count in full.
        square, df = (10 * (residual / 10).tanh()).square(), self._df(log_df[..., 0, :])
        return torch.cat([(residual / 2).asinh(), square * (df - 1) / (df + 1) - 1], -1)

    def combine(
        self, own: Tensor, parents: Evidence | None, settings: Tensor | None, shares: Tensor
    ) -> Tensor:
        log_weights, log_df, loc, log_scale = self._unpack(own)
        if settings is not None:
            loc, log_scale = self._bounded(loc, log_scale)
        wider, apart, lighter, parent_weight, closer = (
            own.new_zeros(5) if settings is None else settings[:5]
        )
        if parents is not None:
            shift, excess = parents.z.unsqueeze(-2).chunk(2, -1)
            loc = torch.addcmul(loc, log_scale.exp(), shift.sinh(), value=2)
            log_scale = (
                log_scale + 0.5 * ((0.5 * parent_weight).exp() * excess).clamp(min=-0.75).log1p()
            )
            wider = wider + 0.3 * closer * parents.closeness[:, None, None, None]
        if settings is not None:
            means = (log_weights.exp() * loc).sum(-2, keepdim=True)
            loc = loc + apart.expm1() * (means - (shares[:, None, None] * means).sum(-3, True))
            log_df, log_scale = log_df + lighter, log_scale + wider
            # Moving the wide components moves the mean, and leaves the mode.
            loc = loc + settings[5:] * log_scale.exp() * (2 * log_scale + log_weights).softmax(-2)
            loc, log_scale = self._bounded(loc, log_scale)
        return self._pack(log_weights, log_df, loc, log_scale)

    def marginal(self) -> Tensor:
        df, one = self._MARGINAL_DF, self.log_df.new_ones(self.components, 1)
        scale = self.moments.spread / self.units.scale * math.sqrt((df - 2) / df)
        return self._pack(
            -math.log(self.components) * one,
            math.log(df - self._MIN_DF) * one,
            self.units(self.moments.loc) * one,
            scale.log().clamp(min=self._MIN_LOG_SCALE) * one
            if self.moments.count
            else 0 * scale * one,
        )

    def no_parent_fallback(self, parameters: Tensor, shares: Tensor, trust: Tensor) -> Tensor:
        """The marginal's spread at once, but its mean only slowly: trends outlast the data."""
        log_weights, _, *own = self._unpack(parameters)
        loc, _ = self._bounded(*own)
        means, shares = (log_weights.exp() * loc).sum(-2), shares[:, None]
        mean = (shares * means).sum(-2, keepdim=True)
        disagreement = (shares * (means - mean).square()).sum(-2, keepdim=True)
        log_weights, log_df, loc, log_scale = self._unpack(self.marginal())
        trust = trust[:, None, None]
        doubt = trust * ((1 - trust) * (mean - loc).square() + disagreement)
        log_scale = 0.5 * ((2 * log_scale).exp() + doubt).log()
        return self._pack(log_weights, log_df, loc + trust * (mean - loc), log_scale)

    def distribution(self, parameters: Tensor) -> StudentMixture:
        log_weights, log_df, loc, log_scale = self._unpack(parameters)
        loc, scale = self.units.inverse(loc), self.units.scale * log_scale.exp()
        return StudentMixture(log_weights.squeeze(-1), self._df(log_df), loc, scale, self.shape)

    def mixture(self, log_weights: Tensor, parameters: Tensor) -> StudentMixture:
        each = self.distribution(parameters)
        df, loc, scale = (part.flatten(-3, -2) for part in (each.df, each.loc, each.scale))
        log_weights = (log_weights[..., None] + each.log_weights).flatten(-2)
        return StudentMixture(log_weights, df, loc, scale, self.shape)

    def penalty(self, own: Tensor, y: Tensor, weight: Tensor, num_data: int) -> Tensor:
        log_weights, _, loc, log_scale = self._unpack(own)
        weights = log_weights.exp()
        mean = (weights * loc).sum(-2, keepdim=True)
        # A likelihood whose scale varies gives up on hard rows; one with a single scale does not.
        error = (self._standardized(y) - mean).square().clamp(max=1e8)
        mean_square = torch.einsum("n,nmct->mt", weight, error) / len(weight)
        single_scale = 0.25 * num_data * (mean_square + math.exp(2 * self._MIN_LOG_SCALE)).log()
        # The noise has one Student-t shape for all rows, until the data say otherwise.
        uneven = (log_scale - log_scale.mean(0)).square() + (
            (loc - mean) / log_scale.exp()
        ).square()
        uneven = (weights.detach() * uneven).sum() + (weights - weights.mean(0)).square().sum()
        return self.network.penalty() + single_scale.sum() + 3 * uneven / len(own)

    def bias(self, predicted: Any, y: Tensor, weight: Tensor) -> Tensor:
        """Heavy tails excuse a long tail on one side, and the mean then falls short."""
        errors = ((y - predicted.mean) / predicted.stddev.detach()).reshape(len(y), -1)
        errors = errors * weight[:, None]
        return 5 * (errors.sum(0).square() / (errors.detach().square().sum(0) + 1)).sum()

    def _bounded(self, loc: Tensor, log_scale: Tensor) -> tuple[Tensor, Tensor]:
        """Within one range of the targets seen. On an odd row a network can give any number."""
        if not self.moments.count:
            return loc, log_scale
        low, high = self.units(self.extent)
        width = (high - low).clamp(min=math.exp(self._MIN_LOG_SCALE))
        return loc.clamp(low - width, high + width), log_scale.minimum(width.log())

    def _standardized(self, y: Tensor) -> Tensor:
        return self.units(y.reshape(len(y), 1, 1, self.size))

    def _df(self, log_df: Tensor) -> Tensor:
        return self._MIN_DF + log_df.clamp(max=6).exp()

    def _pack(self, *parts: Tensor) -> Tensor:
        batch_shape = parts[2].shape[:-1]
        return torch.cat([part.expand(*batch_shape, -1) for part in parts], -1).flatten(-2)

    def _unpack(self, parameters: Tensor) -> Sequence[Tensor]:
        sizes = [1, 1, self.size, self.size]
        return parameters.unflatten(-1, (self.components, sum(sizes))).split(sizes, -1)
