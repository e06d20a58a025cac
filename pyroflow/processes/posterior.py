"""What an FP-VAE infers about given rows, by importance sampling outside Pyro's handlers."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from pyroflow.modes import predicting, seeded
from pyroflow.processes.calibrated import SHORTLIST
from pyroflow.processes.kernels import Codes, gumbel_noise
from pyroflow.processes.observations import Observations
from pyroflow.processes.process import Parents
from pyroflow.rows import blocks, take_rows

if TYPE_CHECKING:
    from pyroflow.processes.fpvae import FPVAE

BLOCK_ENTRIES = 2**21
BLOCK_ROWS = 64
MAX_DRAWS = 100_000
IMPUTATION_DRAWS = 500


class Draws(NamedTuple):
    """Latents ``(N, S, W)`` for some rows, with log p(x | latents) and log q / p, ``(N, S)``."""

    points: Tensor
    fit: Tensor
    cost: Tensor

    @property
    def log_prob(self) -> Tensor:
        """Each row's log density."""
        return (self.fit - self.cost).logsumexp(1) - math.log(self.fit.shape[1])


def proposal_noise(
    count: int, size: int, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """Draws ``(count, size)`` of N(0, I) and two wider Normals in turn, and their log density.

    The encoder's q is narrower than the posterior, which gives the weights a heavy tail.
    """
    scales = 1 + torch.tensor([0.0, 0.5, 1.0, 3.0]) / math.sqrt(size)
    which = torch.arange(count) % len(scales)
    noise = torch.randn(count, size, generator=generator) * scales[which, None]
    shares = which.bincount(minlength=len(scales)) / count
    each = torch.distributions.Normal(0, scales[:, None]).log_prob(noise[:, None]).sum(-1)
    return noise, (each + shares.log()).logsumexp(1)


class Posterior:
    """Rows under the calibrated prior. All share their noise, so none depends on its batch.

    A row that is exactly one of the references does not get that one as a parent.

    Args:
        vae: The model.
        generator: The source of all noise.
        references: Use only the first so many, to be quick.
    """

    def __init__(
        self, vae: "FPVAE", generator: torch.Generator | None = None, references: int | None = None
    ) -> None:
        self.vae, self.generator = vae, generator
        self.prior = vae.calibrated_prior(references)
        self.gumbel = gumbel_noise(len(self.prior.kernels), generator, vae.log_bandwidth)

    def log_prob(self, rows: Observations, own: Tensor | None = None, *, count: int) -> Tensor:
        """Each row's log density, from ``count`` draws. Gaps are integrated out."""
        return torch.cat([draws.log_prob for _, draws in self.draws(rows, count, own)])

    def surprise(self, rows: Observations, own: Tensor | None = None) -> Tensor:
        """``(N, 2)``: the mean cost of a row's latents, and of the row given them."""
        found = [
            torch.stack([draws.cost.mean(1), -draws.fit.mean(1)], 1)
            for _, draws in self.draws(rows, 16, own)
        ]
        return torch.cat(found)

    def draws(
        self, rows: Observations, count: int, own: Tensor | None = None
    ) -> Iterator[tuple[Observations, Draws]]:
        """Blocks of the rows, each with ``count`` weighted draws for each row."""
        if count > MAX_DRAWS:
            raise ValueError(f"{count:,} draws a row are asked for. The limit is {MAX_DRAWS:,}.")
        size = self.prior.kernels.pool.shape[1]
        noise, log_q = (
            part.to(self.gumbel) for part in proposal_noise(count, size, self.generator)
        )
        width = math.prod(rows.x.shape[1:])
        for block, codes, left_out in self._blocks(rows, own, count * max(width, SHORTLIST)):
            scale = codes.variance.sqrt()[:, None]
            points = codes.loc[:, None] + scale * noise
            cost = log_q - scale.log().sum(-1)
            cost = cost - self.prior.log_prob(points, codes, self.gumbel, left_out)
            parts = points.transpose(0, 1).split(max(1, BLOCK_ENTRIES // (len(points) * width)))
            with predicting():
                fit = [
                    self.vae.decode(*self.prior.split(p), block).log_prob(block.x) for p in parts
                ]
            yield block, Draws(points, torch.cat(fit).T, cost)

    def complete(self, rows: Observations, own: Tensor | None = None, *, count: int) -> Tensor:
        """``count`` draws of the rows with their gaps filled in: ``(count, N, ...)``."""
        result = rows.x.expand(count, *rows.x.shape).clone()
        holed = rows.x.isnan().flatten(1).any(1).nonzero()[:, 0]
        if not len(holed):
            return result
        filled, (rows, own) = [], take_rows((rows, own), holed)
        for block, draws in self.draws(rows, max(IMPUTATION_DRAWS, 2 * count), own):
            weights = _truncated(draws.fit - draws.cost, block.x).softmax(1).cpu()
            chosen = weights.multinomial(count, replacement=True, generator=self.generator)
            points = draws.points.take_along_dim(chosen[..., None].to(holed), 1).transpose(0, 1)
            with predicting(), seeded(self.generator):
                values = self.vae.decode(*self.prior.split(points), block).sample()
            filled.append(values.where(block.x.isnan(), block.x))
        result[:, holed] = torch.cat(filled, 1)
        return result

    def parents(self, rows: Observations, k: int) -> Parents:
        """The ``k`` references whose components best explain each row's code."""
        self.vae.check_k(k)
        mixture, dims = self.prior.mixture, self.prior.dims
        found = [(self.gumbel.new_empty(0, k), self.gumbel.new_empty(0, k, dtype=torch.long))]
        for _, codes, left_out in self._blocks(rows, None, 1):
            loc, variance = codes.loc[:, dims], codes.variance[:, dims]
            indices, weights = mixture.shortlist(
                loc, variance, self.gumbel, k + SHORTLIST, left_out
            )
            terms = mixture.log_terms(loc[:, None], indices)[:, 0]
            # The sum stands for all the references, and each term for its own alone.
            share = terms - (terms + weights).logsumexp(1, keepdim=True)
            others = len(mixture) - (left_out[:, None] >= 0).to(terms)
            share = (share - others.log()).masked_fill(weights.isinf(), -math.inf)
            best, place = share.topk(k)
            found.append(
                (best.exp(), indices.gather(1, place).where(best.isfinite(), left_out[:, None]))
            )
        probabilities, indices = map(torch.cat, zip(*found, strict=True))
        return Parents(indices, probabilities)

    def _blocks(
        self, rows: Observations, own: Tensor | None, entries: int
    ) -> Iterator[tuple[Observations, Codes, Tensor]]:
        own = self.prior.own(rows.x) if own is None else own
        size = min(BLOCK_ROWS, max(1, 4 * BLOCK_ENTRIES // entries))
        for part in blocks(len(own), size) if len(own) else ():
            block = take_rows(rows, part)
            yield block, self.vae.codes(block), own[part]


def _truncated(log_weights: Tensor, x: Tensor) -> Tensor:
    """Level the largest weights of rows with many gaps, where one draw would hide all others."""
    largest = log_weights.topk(math.isqrt(log_weights.shape[1])).values
    rank = (x.isnan().flatten(1).sum(1, keepdim=True) // 8).clamp(max=largest.shape[1] - 1)
    return log_weights.minimum(largest.gather(1, rank))
