"""Weighted posterior draws, and whether their weights can be trusted."""

import math
from dataclasses import dataclass

import torch
from pyro.distributions import MultivariateStudentT, Normal
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

WIDE_SHARE = 0.3


@dataclass(frozen=True)
class WeightedDraws:
    """Draws from a guide, with the log of the model's joint density over the guide's.

    Attributes:
        samples: By site, ``(draws, *shape)``.
        log_weights: ``(draws,)``, not normalised.
    """

    samples: dict[str, Tensor]
    log_weights: Tensor

    @property
    def pareto_k(self) -> float:
        """The shape of the weights' tail. Above 0.7, or less with few draws, distrust averages."""
        return pareto_k(self.log_weights)

    @property
    def effective_size(self) -> float:
        """How many independent posterior draws these are worth."""
        return 1 / self.log_weights.softmax(0).square().sum().item()

    @property
    def log_evidence(self) -> float:
        """The estimate of the observation's log marginal likelihood."""
        return self.log_weights.logsumexp(0).item() - math.log(len(self.log_weights))

    def resample(self, count: int) -> dict[str, Tensor]:
        """Draws of equal weight, taken with replacement."""
        chosen = self.log_weights.softmax(0).multinomial(count, replacement=True)
        return {name: values[chosen] for name, values in self.samples.items()}


def defensive_noise(count: int, size: int) -> tuple[Tensor, Tensor]:
    """Mostly N(0, I), partly Student-t; and the log of that mixture's density over N(0, I)'s.

    A flow's tails are Gaussian, and lighter than many a posterior's, which would leave the
    weights with no variance.
    """
    normal = Normal(torch.zeros(size), 1).to_event(1)
    wide = MultivariateStudentT(5.0, torch.zeros(size), torch.eye(size))
    chosen = torch.rand(count, 1) < WIDE_SHARE
    noise = torch.where(chosen, wide.sample((count,)), normal.sample((count,)))
    ratio = wide.log_prob(noise) - normal.log_prob(noise) + math.log(WIDE_SHARE)
    return noise, ratio.logaddexp(torch.tensor(math.log(1 - WIDE_SHARE)))


def pareto_k_limit(draws: int) -> float:
    """ArviZ's limit, from Vehtari et al. (2024): few draws need lighter tails.

    >>> round(pareto_k_limit(100), 2), pareto_k_limit(4000)
    (0.5, 0.7)
    """
    return min(1 - 1 / math.log10(draws), 0.7)


def pareto_k(log_weights: Tensor) -> float:
    """The shape of a generalised Pareto fit to the largest weights; infinite if they are too few.

    >>> round(pareto_k(-0.5 * torch.linspace(1e-5, 1, 50_000).log()), 1)
    0.5
    """
    size = math.ceil(min(len(log_weights) / 5, 3 * math.sqrt(len(log_weights))))
    largest = (log_weights.double() - log_weights.max()).exp().topk(size + 1).values.cpu()
    excess = largest[:-1] - largest[-1]
    if size < 5 or not largest[-1] > 0:
        return math.inf
    if (excess > 0).sum() < 5:  # equal weights have no tail
        return -math.inf
    return fit_generalized_pareto(excess[excess > 0])[0]
