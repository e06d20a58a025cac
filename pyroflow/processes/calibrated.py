"""The FP-VAE's prior for new rows, once it has been fitted to the references."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from pyroflow.core.modes import seeded
from pyroflow.core.module import HoldsData
from pyroflow.core.rows import mostly_distinct, row_keys, take_rows
from pyroflow.processes.distributions import KernelMixture
from pyroflow.processes.kernels import DEFAULT_WIDTHS, Codes, Kernels, fit_widths, gumbel_noise

HELD_OUT_ROWS = 250
SHORTLIST_ENTRIES = 2560  # components times dimensions; in few dimensions, many overlap a row
_FOLDS = 10


class Calibration(HoldsData):
    """What :func:`calibrate` found. It belongs with the references, not with the weights."""

    widths: Tensor
    done: Tensor
    keeps_prior: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("widths", torch.tensor(DEFAULT_WIDTHS))
        self.register_buffer("done", torch.tensor(False))
        self.register_buffer("keeps_prior", torch.tensor(False))


@dataclasses.dataclass(frozen=True)
class CalibratedPrior:
    """p(u, z): ``kernels`` over both, or if ``uses_learned``, over z with ``learned`` for u."""

    kernels: Kernels
    keys: tuple[Tensor, Tensor]  # the references' hashes, sorted, and their positions
    u_features: int
    learned: Any
    uses_learned: bool

    def of_u(self) -> Any:
        if self.uses_learned:
            return self.learned
        return KernelMixture(self.kernels.marginal(slice(self.u_features)))

    def of_z(self, u: Tensor) -> KernelMixture:
        return KernelMixture(self.mixture, None if self.uses_learned else u)

    @property
    def dims(self) -> slice:
        """The dimensions that the mixture covers."""
        return slice(self.u_features if self.uses_learned else 0, None)

    @property
    def mixture(self) -> Kernels:
        return self.kernels.marginal(self.dims)

    @property
    def listed(self) -> int:
        """How many components stand in for all, for one row."""
        return min(len(self.kernels), max(64, SHORTLIST_ENTRIES // self.kernels.pool.shape[1]))

    def own(self, x: Tensor) -> Tensor:
        """For each row, the position of the one reference that equals it; -1 for none or many."""
        (keys, order), wanted = self.keys, row_keys(x)
        first, after = (torch.searchsorted(keys, wanted, side=side) for side in ("left", "right"))
        single = (after - first == 1) & (len(keys) > 1 and mostly_distinct(keys))
        return order[first.clamp(max=len(keys) - 1)].where(single, -1).to(x.device)

    def split(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """u and z."""
        return points[..., : self.u_features], points[..., self.u_features :]

    def log_prob(
        self, points: Tensor, codes: Codes, gumbel: Tensor, own: Tensor | None = None
    ) -> Tensor:
        """The log density at ``(N, S, W)``, which lie around ``codes``; unbiased as a density."""
        mixture, dims = self.mixture, self.dims
        listed = mixture.shortlist(
            codes.loc[:, dims], codes.variance[:, dims], gumbel, self.listed, own
        )
        total = mixture.log_prob(points[..., dims], listed)
        return total + self.learned.log_prob(self.split(points)[0]) if self.uses_learned else total

    def draw(self, size: int, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        index = torch.randint(len(self.kernels), (size,), generator=generator)
        noise = self._noise(size, generator)
        u, z = self.split(self.kernels.draw(index.to(noise.device), noise))
        if self.uses_learned:
            with seeded(generator):
                u = self.learned.sample((size,))
        return u, z

    def vary(
        self, examples: Codes, index: Tensor, spread: float, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """Points around the ``examples`` at ``index``, in the ways that nearby references vary."""
        never, local = -math.inf, 2 * math.log(spread) if spread else -math.inf
        widths = self.kernels.widths.new_tensor([never, never, local, never, never, 0, never])
        kernels = Kernels.around(examples, widths, self.kernels.pool)
        return self.split(kernels.draw(index, self._noise(len(index), generator)))

    def _noise(self, size: int, generator: torch.Generator | None) -> Tensor:
        pool = self.kernels.pool
        return torch.randn(size, pool.shape[1], generator=generator).to(pool)


def calibrate(calibration: Calibration, prior: CalibratedPrior, held: Codes | None) -> None:
    """Fit the widths, and keep a learned prior over u if it then does better than the mixture."""
    generator = torch.Generator().manual_seed(0)
    start = prior.kernels.widths.new_tensor(DEFAULT_WIDTHS)
    folds = _folds(prior.kernels.with_widths(start), held, generator)
    best = -math.inf, start, False
    for uses_learned in {False, prior.learned is not None} if folds else ():
        option = dataclasses.replace(prior, uses_learned=uses_learned)
        parts = [(k.marginal(option.dims), h.marginal(option.dims)) for k, h in folds]
        widths = fit_widths(parts, generator)
        score = 0.0 if prior.learned is None else _score(option, widths, folds)
        best = max(best, (score, widths, uses_learned), key=lambda found: found[0])
    calibration.widths.copy_(best[1])
    calibration.keeps_prior.fill_(best[2])
    calibration.done.fill_(True)


def _folds(
    kernels: Kernels, held: Codes | None, generator: torch.Generator
) -> list[tuple[Kernels, Codes]]:
    """Mixtures, each with codes that had no part in it."""
    if held is not None:
        if not len(held.loc):
            raise ValueError("x has no rows. Pass some, or None to cross-validate.")
        chosen = torch.randperm(len(held.loc), generator=generator)[:HELD_OUT_ROWS]
        return [(kernels, take_rows(held, chosen))]
    count, folds = len(kernels), []
    order = torch.randperm(count, generator=generator)
    size = min(math.ceil(count / _FOLDS), HELD_OUT_ROWS)
    for start in range(0, min(count, HELD_OUT_ROWS) if count > 1 else 0, size):
        rest = take_rows(kernels.codes, torch.cat([order[:start], order[start + size :]]))
        left_out = take_rows(kernels.codes, order[start : start + size])
        folds.append((Kernels.around(rest, kernels.widths), left_out))
    return folds


def _score(prior: CalibratedPrior, widths: Tensor, folds: list[tuple[Kernels, Codes]]) -> float:
    generator, total = torch.Generator().manual_seed(0), 0.0
    for kernels, held in folds:
        points = held.points(8, generator)
        fold = dataclasses.replace(prior, kernels=kernels.with_widths(widths))
        total += float(
            fold.log_prob(points, held, gumbel_noise(len(kernels), generator, widths)).sum()
        )
    return total
