"""Distributions over a point's edges, and over its z given its parents."""

import copy
import functools
import math
from typing import Any, Self

import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution, constraints
from pyro.distributions.util import broadcast_shape
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pyroflow.core.checks import checks_values
from pyroflow.processes import graphs
from pyroflow.processes.conditionals import join
from pyroflow.processes.kernels import Kernels

MIXTURE_ENTRIES = 2**23


class DiagonalNormal(dist.Independent):
    """The Normal over ``(..., D)`` whose means and log-scales are ``(..., 2 D)``.

    In a trusted step of ``fit``, it scores its own draw from the noise, and scores a value once.
    """

    has_rsample = True
    reinterpreted_batch_ndims = 1
    _validate_args = False

    def __init__(self, parameters: Tensor) -> None:
        self.parameters = parameters
        self.loc, self.log_scale = parameters.chunk(2, -1)
        self._drawn: tuple[Any, Any] = None, None
        self._scored: tuple[Any, Any] = None, None
        shape = self.loc.shape
        torch.distributions.Distribution.__init__(self, shape[:-1], shape[-1:], False)

    @functools.cached_property
    def base_dist(self) -> dist.Normal:
        with torch.enable_grad():
            return dist.Normal(self.loc, self.log_scale.exp(), validate_args=False)

    def expand(self, batch_shape: Any, _instance: object = None) -> "DiagonalNormal":
        if torch.Size(batch_shape) == self.batch_shape:
            return self
        return DiagonalNormal(self.parameters.expand(*batch_shape, -1))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        like = self.loc
        noise = torch.randn(self.shape(sample_shape), dtype=like.dtype, device=like.device)
        self._drawn = self.shift(noise), noise
        return self._drawn[0]

    def shift(self, noise: Tensor) -> Tensor:
        """The draw that standard Normal ``noise`` leads to."""
        return self.loc + self.log_scale.exp() * noise

    def log_prob(self, value: Tensor) -> Tensor:
        drawn, noise = self._drawn
        quick = torch.is_grad_enabled() and not checks_values()
        if quick and value is self._scored[0]:
            return self._scored[1]
        if not (quick and value is drawn and value.requires_grad):
            noise = (value - self.loc) * (-self.log_scale).exp()
        total = self.log_scale.add(noise * noise, alpha=0.5).sum(-1)
        log_prob = -self.event_shape[0] / 2 * math.log(2 * math.pi) - total
        self._scored = (value if quick else None), log_prob
        return log_prob


def parents_average(edges: Tensor, messages: Tensor) -> dist.Independent:
    """The FNP's p(z | parents): their mean and log-scale on average, or N(0, I) with none."""
    return DiagonalNormal(graphs.average_parents(edges, messages))


class _Broadcasting(TorchDistribution):
    """Keeps its parameters as they are when a plate widens its batch shape."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def expand(self, batch_shape: Any, _instance: object = None) -> Self:
        new = copy.copy(self)
        new._batch_shape = torch.Size(broadcast_shape(self.batch_shape, batch_shape))
        return new


class Edges(_Broadcasting):
    r"""Which references are a point's parents: :math:`\text{Bernoulli}(g(u_i, u_j))` for each j.

    Nothing is computed until a draw or a density is asked for.

    Args:
        u: The points' embeddings, ``(..., N, U)``.
        u_reference: The references' embeddings, ``(..., R, U)``; ``None`` for the DAG among ``u``.
        bandwidth: The kernel's s.
        temperature: Above 0, draws are relaxed into (0, 1) and differentiable. ``log_prob``
            stays the Bernoulli's, extended linearly, so it cancels between model and guide.
            A row's relaxed edges are independent, but the next row has the same noise, one place
            on. That leaves any loss that sums over rows unbiased, with N + R draws and not N R.
    """

    support = constraints.independent(constraints.unit_interval, 1)

    def __init__(
        self, u: Tensor, u_reference: Tensor | None, bandwidth: Tensor, temperature: float = 0.0
    ) -> None:
        self.acyclic = u_reference is None
        self.u, self.u_reference = u, u if u_reference is None else u_reference
        self.bandwidth, self.temperature = bandwidth, temperature
        self.has_rsample = temperature > 0
        batch_shape = torch.Size(broadcast_shape(u.shape[:-1], (*self.u_reference.shape[:-2], 1)))
        super().__init__(batch_shape, self.u_reference.shape[-2:-1], validate_args=False)

    @property
    def probs(self) -> Tensor:
        return self._only_allowed(self._log_kernel().exp().clamp(max=1))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        if not self.has_rsample:
            raise NotImplementedError("Hard edges have no gradient. Pass a temperature above 0.")
        *batch_shape, rows, count = self._extended_shape(sample_shape)
        noise = self._uniform(*batch_shape, rows + count).logit_(1e-30) / self.temperature
        windows = noise.unfold(-1, count, 1)[..., :rows, :]
        others = None if self.acyclic else self.u_reference
        return graphs.relaxed_edges(self.u, others, self.bandwidth, windows, self.temperature)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        if self.has_rsample:
            return self.rsample(sample_shape)
        uniform = self._uniform(*self._extended_shape(sample_shape))
        log_p = self._log_kernel().expand_as(uniform).contiguous()
        return self._only_allowed(graphs.hard_edges_(log_p, uniform))

    def log_prob(self, value: Tensor) -> Tensor:
        log_p = self._log_kernel()
        terms = torch.lerp(graphs.log_complement(log_p), log_p, value)
        if self.acyclic:
            forbidden = torch.zeros_like(terms).masked_fill(value > 0, -torch.inf)
            terms = torch.where(graphs.may_be_parent(self.u) > 0, terms, forbidden)
        return terms.sum(-1).expand(broadcast_shape(terms.shape[:-1], self.batch_shape))

    def _log_kernel(self) -> Tensor:
        return graphs.log_kernel(self.u, self.u_reference, self.bandwidth)

    def _only_allowed(self, edges: Tensor) -> Tensor:
        return edges * graphs.may_be_parent(self.u) if self.acyclic else edges

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, dtype=self.u.dtype, device=self.u.device)


class FixedEdges(dist.Bernoulli):
    """Hard edges whose probabilities carry no gradient, so that they need no score function."""

    has_rsample = True

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.sample(sample_shape)


class ParentsMixture(_Broadcasting):
    """The FP-VAE's p(z | parents): one Normal per parent, and N(0, I) with a small weight.

    Args:
        edges: ``(..., R)``, each parent's weight before the weights are normalised.
        messages: ``(R, 2 Z)``, each reference's means and log-scales.
    """

    support = constraints.real_vector
    ORPHAN_WEIGHT = 0.01

    def __init__(self, edges: Tensor, messages: Tensor) -> None:
        self.edges, self.messages = edges, messages
        self.components = torch.nn.functional.pad(messages, (0, 0, 0, 1))
        event_shape = torch.Size([messages.shape[-1] // 2])
        super().__init__(edges.shape[:-1], event_shape, validate_args=False)

    @functools.cached_property
    def weights(self) -> Tensor:
        with torch.enable_grad():
            return torch.nn.functional.pad(self.edges, (0, 1), value=self.ORPHAN_WEIGHT)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        choice = dist.Categorical(self.weights, validate_args=False).expand(self.batch_shape)
        return DiagonalNormal(self.components[choice.sample(sample_shape)]).sample()

    def log_prob(self, value: Tensor) -> Tensor:
        rows = max(1, MIXTURE_ENTRIES // self.edges.shape[-1])
        if self.edges.shape[:-1] == value.shape[:-1] and value.dim() == 2 and len(value) > rows:
            # Each block's many temporaries are made again for its gradient, and not kept.
            def score(edges: Tensor, value: Tensor) -> Tensor:
                return ParentsMixture(edges, self.messages).log_prob(value)

            parts = zip(self.edges.split(rows), value.split(rows), strict=True)
            total = torch.cat([checkpoint(score, *part, use_reentrant=False) for part in parts])
        else:
            total = self.log_terms(value).logsumexp(-1) - self.weights.sum(-1).log()
        return total.expand(broadcast_shape(total.shape, self.batch_shape))

    def log_terms(self, value: Tensor) -> Tensor:
        """``(..., R + 1)``: each component's log weight plus log density; N(0, I) comes last."""
        each = graphs.pairwise_normal_log_prob(value, *self.components.chunk(2, -1))
        return graphs.log_edges(self.weights) + each


class WithGaps(_Broadcasting):
    """A distribution with independent entries, of which those that are NaN go unscored."""

    def __init__(self, whole: Any) -> None:
        if not isinstance(whole, torch.distributions.Independent) or whole.base_dist.event_shape:
            raise ValueError(
                f"A {type(whole).__name__} cannot leave out unknown entries. Fill in the gaps, or "
                "use a decoder whose entries are independent, such as a NormalHead."
            )
        self.whole = whole
        super().__init__(whole.batch_shape, whole.event_shape, validate_args=False)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return self.whole.support

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.whole.expand(self.batch_shape).sample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        known = value.clamp(0, 0).add_(1).nan_to_num_()  # faster than casting booleans
        entries = self.whole.base_dist.log_prob(value.nan_to_num()) * known
        total = entries.flatten(-self.event_dim).sum(-1)
        return total.expand(broadcast_shape(total.shape, self.batch_shape))


class KernelMixture(_Broadcasting):
    """:class:`~.kernels.Kernels` over their last dimensions, ``given`` the values of the first."""

    support = constraints.real_vector

    def __init__(self, kernels: Kernels, given: Tensor | None = None) -> None:
        self.kernels = kernels
        self.given = kernels.pool.new_empty(0) if given is None else given
        self.known = self.given.shape[-1]
        event_shape = torch.Size([kernels.pool.shape[1] - self.known])
        super().__init__(self.given.shape[:-1], event_shape, validate_args=False)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape, known = torch.Size(sample_shape) + self.batch_shape, self.known
        choice = dist.Categorical(logits=self._log_weights(), validate_args=False).expand(shape)
        index = choice.sample().flatten()
        noise = torch.randn(len(index), self.kernels.pool.shape[1]).to(self.given)
        if known:  # the noise that would have led to the given values
            first = self.kernels.marginal(slice(known))
            loc, factor = first.components(index).gaussians(first.widths)
            apart = (self.given.expand(*shape, known).reshape_as(loc) - loc)[..., None]
            noise[:, :known] = torch.linalg.solve_triangular(factor, apart, upper=False)[..., 0]
        return self.kernels.draw(index, noise)[:, known:].reshape(shape + self.event_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        joint = self.kernels.all_log_terms(join(self.given, value)).logsumexp(-1)
        total = joint - self._log_weights().logsumexp(-1)
        return total.expand(broadcast_shape(total.shape, self.batch_shape))

    def _log_weights(self) -> Tensor:
        if not self.known:
            return self.given.new_zeros(len(self.kernels))
        return self.kernels.marginal(slice(self.known)).all_log_terms(self.given)
