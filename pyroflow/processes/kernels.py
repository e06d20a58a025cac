"""A mixture with one Gaussian for each reference, shaped by the references around it. No Pyro."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyroflow.core.rows import blocks
from pyroflow.processes import graphs
from pyroflow.processes.neighbours import nearest

BLOCK_ENTRIES = 2**19
# Logits of the pulls toward the local and the overall mean. Then the log weights of the local
# covariance, its diagonal, the overall covariance, q's own variance and the trained variance.
DEFAULT_WIDTHS = -0.5, -2.0, -1.0, -2.5, -3.0, 0.0, -3.0


class Codes(NamedTuple):
    """Some rows' latents, ``(N, W)`` each: q's mean and variance, and their message's variance."""

    loc: Tensor
    variance: Tensor
    trained_variance: Tensor

    def marginal(self, dims: slice) -> "Codes":
        return Codes(*(part[:, dims] for part in self))

    def points(self, count: int, generator: torch.Generator) -> Tensor:
        """Draws of q, ``(N, count, W)``."""
        noise = torch.randn(len(self.loc), count, self.loc.shape[1], generator=generator)
        return self.loc[:, None] + self.variance[:, None].sqrt() * noise.to(self.loc)


class Shortlist(NamedTuple):
    """Each row's components ``(N, K)``, with log weights that make their sum stand for all."""

    indices: Tensor
    log_weights: Tensor


@dataclasses.dataclass(frozen=True)
class Kernels:
    r"""Equal weights on :math:`N(\mu_j, \Sigma_j)`, for references with codes :math:`m_j`.

    :math:`\mu_j` is :math:`m_j` pulled toward the mean of its neighbours and of all. The covariance
    is a weighted sum of theirs. ``widths`` holds the seven numbers that say by how much.
    """

    codes: Codes
    pool: Tensor  # the codes that `neighbours` points into
    neighbours: Tensor
    local_loc: Tensor
    local_variance: Tensor
    covariance: Tensor
    widths: Tensor

    @classmethod
    def around(cls, codes: Codes, widths: Tensor, pool: Tensor | None = None) -> "Kernels":
        """Components at ``codes``, with neighbours among themselves or else in ``pool``."""
        pool = codes.loc if pool is None else pool
        centre = pool.mean(0)
        covariance = (pool - centre).T @ (pool - centre) / len(pool)
        # A dimension counts by the share of it that is signal, so collapsed ones do not.
        metric = covariance.diagonal().sqrt() / (covariance.diagonal() + codes.variance.mean(0))
        count = max(8, round(0.55 * len(pool) ** 0.5))
        found = nearest((codes.loc - centre) * metric, (pool - centre) * metric, count).indices
        moments = [torch.var_mean(pool[part], 1, correction=0) for part in found.split(1024)]
        variance, loc = map(torch.cat, zip(*moments, strict=True))
        return cls(codes, pool, found, loc, variance, covariance, widths)

    def __len__(self) -> int:
        return len(self.neighbours)

    def with_widths(self, widths: Tensor) -> "Kernels":
        return dataclasses.replace(self, widths=widths)

    def marginal(self, dims: slice) -> "Kernels":
        """The same mixture over some of its dimensions."""
        return dataclasses.replace(
            self,
            codes=self.codes.marginal(dims),
            pool=self.pool[:, dims],
            local_loc=self.local_loc[:, dims],
            local_variance=self.local_variance[:, dims],
            covariance=self.covariance[dims, dims],
        )

    def components(self, index: Tensor) -> "Components":
        """The components at ``index`` ``(n,)``, with their neighbours' covariances."""
        local = []
        for part in index.split(64):  # small enough to stay in the cache
            apart = self.pool[self.neighbours[part]].sub_(self.local_loc[part, None])
            local.append((apart.mT @ apart).div_(apart.shape[1]))
        return Components(self, index, torch.cat(local))

    def draw(self, index: Tensor, noise: Tensor) -> Tensor:
        """A point of each component in ``index`` ``(n,)``, from standard Normal ``(n, W)``."""
        points = []
        for part in blocks(len(index), 512):
            loc, factor = self.components(index[part]).gaussians(self.widths)
            points.append(loc + (factor @ noise[part, :, None])[..., 0])
        return torch.cat(points)

    def log_terms(self, points: Tensor, index: Tensor) -> Tensor:
        """Points ``(N, S, W)`` under their row's components ``(N, K)``: ``(N, S, K)``."""
        terms, size = [], points.shape[-1]
        for part in blocks(len(points), BLOCK_ENTRIES // (index.shape[1] * size**2)):
            needed, place = index[part].unique(return_inverse=True)
            gaussians = self.components(needed).gaussians(self.widths)
            terms.append(_log_normal(points[part], *(each[place] for each in gaussians)))
        return torch.cat(terms)

    def all_log_terms(self, points: Tensor) -> Tensor:
        """Points ``(..., W)`` under every component: ``(..., R)``."""
        flat = points.reshape(1, -1, points.shape[-1])
        every = torch.arange(len(self), device=points.device)[None]
        terms = torch.cat([self.log_terms(flat, part) for part in every.split(1024, 1)], -1)
        return terms.view(*points.shape[:-1], len(self))

    @torch.no_grad()
    def shortlist(
        self, loc: Tensor, variance: Tensor, gumbel: Tensor, count: int, own: Tensor | None = None
    ) -> Shortlist:
        """``count`` components for each row, whose points are about N(``loc``, ``variance``).

        Those that overlap it most are sure to be listed, and the others by chance, from the noise
        ``gumbel`` ``(R,)``. Dividing by that chance keeps the mixture's density unbiased.
        ``own`` gives each row a component to leave out, or -1.
        """
        means, _, total = self.moments(slice(None), self.widths)
        usual = (variance + total.mean(0)).log() / 2
        by_theirs = graphs.pairwise_normal_log_prob(loc, means, total.log() / 2)
        by_ours = graphs.pairwise_normal_log_prob(means, loc, usual).T
        scores = by_theirs.log_softmax(1).maximum((by_ours / 2).log_softmax(1))
        listed = loc.new_full((len(loc), 1), len(self))
        if own is not None:
            scores = scores.masked_fill(own[:, None] == torch.arange(len(self)).to(own), -math.inf)
            listed = listed - (own[:, None] >= 0).to(loc)
        # The first key that misses the list sets every other's chance of making it.
        keys = torch.nn.functional.pad(scores + gumbel, (0, 1), value=-1e30)
        keys, indices = keys.topk(min(count, len(self)) + 1)
        real = indices[:, :-1] < len(self)
        indices = indices[:, :-1] * real
        chance = -(-(scores.gather(1, indices) - keys[:, -1:].clamp(min=-1e30)).exp()).expm1()
        return Shortlist(indices, (-chance.log() - listed.log()).masked_fill(~real, -math.inf))

    def log_prob(self, points: Tensor, shortlist: Shortlist) -> Tensor:
        """The log of an unbiased estimate of the density at ``(N, S, W)``: ``(N, S)``."""
        terms = self.log_terms(points, shortlist.indices)
        return (terms + shortlist.log_weights[:, None]).logsumexp(-1)

    def moments(self, index: Tensor | slice, widths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The means, the diagonal part of the covariances, and their whole diagonal."""
        pulls = torch.nn.functional.pad(widths[:2], (0, 1)).softmax(0)
        local, apart, overall, own, trained = widths[2:].exp()
        loc, variance, trained_variance = (part[index] for part in self.codes)
        loc = pulls[0] * self.local_loc[index] + pulls[1] * self.pool.mean(0) + pulls[2] * loc
        near = self.local_variance[index]
        diagonal = apart * near + own * variance + trained * trained_variance
        return loc, diagonal, diagonal + local * near + overall * self.covariance.diagonal()


class Components(NamedTuple):
    """Some of a mixture's components, ready for any widths."""

    kernels: Kernels
    chosen: Tensor
    local_covariance: Tensor

    def gaussians(self, widths: Tensor) -> tuple[Tensor, Tensor]:
        """The means ``(n, W)`` and Cholesky factors ``(n, W, W)``."""
        loc, diagonal, total = self.kernels.moments(self.chosen, widths)
        local, _, overall, *_ = widths[2:].exp()
        covariance = torch.addcmul(overall * self.kernels.covariance, self.local_covariance, local)
        covariance.diagonal(0, 1, 2).add_(diagonal + 1e-4 * total)
        return loc, torch.linalg.cholesky(covariance)


def _log_normal(points: Tensor, loc: Tensor, factor: Tensor) -> Tensor:
    """``(N, S, W)`` under Normals ``(N, K, W)`` and ``(N, K, W, W)``: ``(N, S, K)``."""
    count, size = points.shape[1:]
    constant = factor.diagonal(0, -2, -1).log().sum(-1) + size / 2 * math.log(2 * math.pi)
    if count <= size:
        apart = (points[:, None] - loc[:, :, None]).mT
        squares = torch.linalg.solve_triangular(factor, apart, upper=False).square().sum(2).mT
        return -0.5 * squares - constant[:, None]
    # With many points it pays to invert the factors, as one matrix product then serves them all.
    whiten = torch.linalg.solve_triangular(factor, torch.eye(size).to(loc), upper=False)
    centre = points.mean(1, keepdim=True)
    offset = (whiten @ (centre - loc)[..., None]).flatten(1)[:, None]
    whiten, lengths = whiten.flatten(1, 2).mT, []
    for part in blocks(count, BLOCK_ENTRIES // max(1, offset.numel())):
        white = torch.baddbmm(offset, points[:, part] - centre, whiten)
        lengths.append(torch.linalg.vector_norm(white.unflatten(2, (-1, size)), dim=-1))
    return -0.5 * torch.cat(lengths, 1).square() - constant[:, None]


def gumbel_noise(count: int, generator: torch.Generator | None, like: Tensor) -> Tensor:
    """The noise that :meth:`Kernels.shortlist` takes."""
    return -torch.empty(count).exponential_(generator=generator).clamp(min=1e-20).log().to(like)


def fit_widths(folds: Sequence[tuple[Kernels, Codes]], generator: torch.Generator) -> Tensor:
    """The widths under which each mixture gives draws of its held-out codes the most density."""
    start, rows = folds[0][0].widths, sum(len(held.loc) for _, held in folds)
    cases = []
    for kernels, held in folds:
        gumbel = gumbel_noise(len(kernels), generator, start)
        indices, log_weights = kernels.shortlist(held.loc, held.variance, gumbel, 24)
        points = held.points(4, generator)
        for part in blocks(len(points), BLOCK_ENTRIES // (24 * points.shape[2] ** 2)):
            components = kernels.components(indices[part].flatten())
            cases.append((components, points[part], log_weights[part]))
    free = torch.zeros_like(start, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [free], max_iter=12, tolerance_change=5e-4, line_search_fn="strong_wolfe"
    )

    def widths() -> Tensor:
        return start + 8 * (free / 8).tanh()  # a line search may try anything

    def loss() -> Tensor:
        total = free.square().sum() / 8 / rows
        (free.grad,) = torch.autograd.grad(total, free)
        for components, points, log_weights in cases:
            gaussians = (g.unflatten(0, log_weights.shape) for g in components.gaussians(widths()))
            terms = _log_normal(points, *gaussians) + log_weights[:, None]
            (value := -terms.logsumexp(-1).mean(1).sum() / rows).backward()
            total = total + value
        return total.detach()

    optimizer.step(loss)
    return widths().detach()
