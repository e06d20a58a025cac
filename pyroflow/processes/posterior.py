"""What an FP-VAE infers about given rows, by importance sampling outside Pyro's handlers."""

import copy
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyroflow.core.modes import predicting, seeded
from pyroflow.core.rows import blocks, take_rows
from pyroflow.processes.kernels import Codes, gumbel_noise
from pyroflow.processes.observations import Observations
from pyroflow.processes.referencing import Parents

BLOCK_ENTRIES = 2**21
BLOCK_ROWS = 64
MAX_DRAWS = 100_000
IMPUTATION_DRAWS, MEDIAN_DRAWS = 480, 15
DONORS, DONOR_POOL = 9, 1024
_OWN = 3  # a row with gaps gets so many proposals from its own q, and one from each donor
_PROPOSALS = _OWN + DONORS
_WIDENINGS = 0.0, 0.5, 1.0, 3.0


class Draws(NamedTuple):
    """The positions of some rows, their latents ``(N, S, W)``, and two terms ``(N, S)``.

    ``fit`` is log p(x | latents), and ``cost`` is the log of the proposal over the prior.
    """

    positions: Tensor
    points: Tensor
    fit: Tensor
    cost: Tensor


def proposal_noise(count: int, size: int, generator: torch.Generator | None) -> Tensor:
    """At least ``count`` draws of N(0, I) and of three wider Normals, in turn.

    The encoder's q is narrower than the posterior, which would give the weights a heavy tail.
    """
    scales = 1 + torch.tensor(_WIDENINGS) / math.sqrt(size)
    noise = torch.randn(math.ceil(count / len(scales)), len(scales), size, generator=generator)
    return (noise * scales[:, None]).flatten(0, 1)


def proposal_log_prob(noise: Tensor) -> Tensor:
    """The density of :func:`proposal_noise`: ``(..., W)`` to ``(...)``."""
    size = noise.shape[-1]
    scales = 1 + noise.new_tensor(_WIDENINGS) / math.sqrt(size)
    each = -0.5 * noise.square().sum(-1, keepdim=True) / scales**2 - size * scales.log()
    return each.logsumexp(-1) - math.log(len(scales)) - size / 2 * math.log(2 * math.pi)


class Posterior:
    """Rows under the calibrated prior. All share their noise, so none depends on its batch.

    A row that is exactly one of the references does not get that one as a parent.

    Args:
        vae: The ``FPVAE``.
        generator: The source of all noise.
        references: Use only the first so many, to be quick.
    """

    def __init__(
        self, vae: Any, generator: torch.Generator | None = None, references: int | None = None
    ) -> None:
        self.vae, self.generator = vae, generator
        self.prior = vae.calibrated_prior(references)
        self.gumbel = gumbel_noise(len(self.prior.kernels), generator, vae.log_bandwidth)

    def log_prob(self, rows: Observations, own: Tensor | None = None, *, count: int) -> Tensor:
        """Each row's log density, from about ``count`` draws. Gaps are integrated out."""
        scores = self.gumbel.new_empty(len(rows.x))
        for draws in self.draws(rows, count, own):
            weights = draws.fit - draws.cost
            scores[draws.positions] = weights.logsumexp(1) - math.log(weights.shape[1])
        return scores

    def surprise(self, rows: Observations, own: Tensor | None = None) -> Tensor:
        """``(N, 2)``: the mean cost of a row's latents, and of the row given them.

        Gaps are first filled by their medians, so that all rows have as many entries to pay for.
        """
        if _gaps(rows.x).any():
            imputer = copy.copy(self)  # with its own generator, so the other rows keep their noise
            imputer.generator = copy.deepcopy(self.generator)
            rows = rows._replace(x=imputer.complete(rows, own, count=MEDIAN_DRAWS).median(0).values)
        costs = self.gumbel.new_empty(len(rows.x), 2)
        for draws in self.draws(rows, 16, own):
            costs[draws.positions] = torch.stack([draws.cost.mean(1), -draws.fit.mean(1)], 1)
        return costs

    def complete(self, rows: Observations, own: Tensor | None = None, *, count: int) -> Tensor:
        """``count`` draws of the rows with their gaps filled in: ``(count, N, ...)``."""
        needed = max(IMPUTATION_DRAWS, 2 * _checked(count))
        result = rows.x.expand(count, *rows.x.shape).clone()
        holed = _gaps(rows.x).nonzero()[:, 0]
        rows, own = take_rows((rows, own), holed)
        for draws in self.draws(rows, min(needed, MAX_DRAWS), own):
            block = take_rows(rows, draws.positions)
            weights = _truncated(draws.fit - draws.cost, block.x).softmax(1).cpu()
            chosen = weights.multinomial(count, replacement=True, generator=self.generator)
            points = draws.points.take_along_dim(chosen[..., None].to(holed), 1).transpose(0, 1)
            with predicting(), seeded(self.generator):
                values = self.vae.decode(*self.prior.split(points), block).sample()
            result[:, holed[draws.positions]] = values.where(block.x.isnan(), block.x)
        return result

    def draws(self, rows: Observations, count: int, own: Tensor | None = None) -> Iterator[Draws]:
        """Weighted draws for blocks of the rows. Given enough, rows with gaps also use donors."""
        size, width = self.prior.kernels.pool.shape[1], math.prod(rows.x.shape[1:])
        noise = proposal_noise(_checked(count) + 4 * _PROPOSALS, size, self.generator)
        own = self.prior.own(rows.x) if own is None else own
        holed = (_gaps(rows.x) > 0) & (count >= 4 * _PROPOSALS)
        for group, proposals in (~holed, 1), (holed, _PROPOSALS):
            each = 4 * math.ceil(count / proposals / 4)
            shared = noise[: proposals * each].view(proposals, each, size).to(self.gumbel)
            entries = max(
                count * max(width, self.prior.listed), (proposals > 1) * DONOR_POOL * width
            )
            most = max(1, min(BLOCK_ROWS * 2 // (proposals + 1), 4 * BLOCK_ENTRIES // entries))
            for positions in group.nonzero()[:, 0].split(most) if group.any() else ():
                block = take_rows(rows, positions)
                codes = self._with_donors(block) if proposals > 1 else self.vae.codes(block)
                yield Draws(positions, *self._weigh(block, codes, shared, own[positions]))

    def _weigh(
        self, rows: Observations, codes: Codes, noise: Tensor, own: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """From M proposals for each row, one after another in ``codes``, and noise (M, S, W)."""
        count, proposals = len(rows.x), len(noise)
        loc, scale = (c.view(count, proposals, 1, -1) for c in (codes.loc, codes.variance.sqrt()))
        points = loc + scale * noise
        log_p = self.prior.log_prob(
            points.flatten(0, 1), codes, self.gumbel, own.repeat_interleave(proposals)
        )
        points = points.flatten(1, 2)
        log_q = proposal_log_prob((points[:, None] - loc) / scale) - scale.log().sum(-1)
        cost = log_q.logsumexp(1) - math.log(proposals) - log_p.view(count, -1)
        parts = points.transpose(0, 1).split(max(1, BLOCK_ENTRIES // rows.x.numel()))
        with predicting():
            fit = [self.vae.decode(*self.prior.split(p), rows).log_prob(rows.x) for p in parts]
        return points, torch.cat(fit).T, cost

    def _with_donors(self, rows: Observations) -> Codes:
        """Each row's own q, and then q with its gaps filled from similar references.

        One Normal would cover only one of the things that a row with gaps may be.
        """
        donors, decoded = self._donors
        keys = decoded.log_prob(rows.x[:, None]) + self.gumbel[: len(donors)]
        similar = keys.topk(min(DONORS, len(donors))).indices  # drawn in proportion to their fit
        filling = donors[similar[:, torch.arange(-_OWN, DONORS) % similar.shape[1]]]
        filling[:, :_OWN] = torch.nan
        repeated = take_rows(rows, torch.arange(len(rows.x)).repeat_interleave(_PROPOSALS))
        x = filling.flatten(0, 1).where(repeated.x.isnan(), repeated.x)
        codes = self.vae.codes(repeated._replace(x=x))
        variance = codes.variance.unflatten(0, (len(rows.x), -1))
        return codes._replace(variance=variance.maximum(variance[:, :1]).flatten(0, 1))

    @functools.cached_property
    def _donors(self) -> tuple[Tensor, Any]:
        """Some references, and what the decoder makes of their codes."""
        count = len(self.prior.kernels)
        spaced = slice(0, count, math.ceil(count / DONOR_POOL))
        rows = self.vae.conform(*take_rows(Observations.of(self.vae.reference.rows), spaced))
        with predicting():
            return rows.x, self.vae.decode(*self.prior.split(self.prior.kernels.pool[spaced]), rows)

    def parents(self, rows: Observations, k: int) -> Parents:
        """The ``k`` references whose components best explain each row's code."""
        self.vae.check_k(k)
        mixture, dims = self.prior.mixture, self.prior.dims
        found = [(self.gumbel.new_empty(0, k), self.gumbel.new_empty(0, k, dtype=torch.long))]
        for part in blocks(len(rows.x), BLOCK_ROWS) if len(rows.x) else ():
            codes, left_out = self.vae.codes(take_rows(rows, part)), self.prior.own(rows.x[part])
            loc, variance = codes.loc[:, dims], codes.variance[:, dims]
            indices, weights = mixture.shortlist(
                loc, variance, self.gumbel, k + self.prior.listed, left_out
            )
            terms = mixture.log_terms(loc[:, None], indices)[:, 0]
            # The sum stands for all the references, and each term for its own alone.
            share = terms - (terms + weights).logsumexp(1, keepdim=True)
            others = len(mixture) - (left_out[:, None] >= 0).to(terms)
            share = (share - others.log()).masked_fill(weights.isinf() | share.isnan(), -math.inf)
            best, place = share.topk(k)
            found.append(
                (best.exp(), indices.gather(1, place).where(best.isfinite(), left_out[:, None]))
            )
        probabilities, indices = map(torch.cat, zip(*found, strict=True))
        return Parents(indices, probabilities)


def _checked(count: int) -> int:
    if count > MAX_DRAWS:
        raise ValueError(f"{count:,} draws a row are asked for. The limit is {MAX_DRAWS:,}.")
    return count


def _gaps(x: Tensor) -> Tensor:
    return x.isnan().reshape(len(x), x.shape[1:].numel()).sum(1)


def _truncated(log_weights: Tensor, x: Tensor) -> Tensor:
    """Level the largest weights of rows with many gaps, where one draw would hide all others."""
    largest = log_weights.topk(math.isqrt(log_weights.shape[1])).values
    rank = (_gaps(x)[:, None] // 8).clamp(max=largest.shape[1] - 1)
    return log_weights.minimum(largest.gather(1, rank))
