"""The tensor algebra of graphs over a reference set: N points, R references, no Pyro."""

import math

import torch
from torch import Tensor

_WEAKEST_EDGE = 1e-20  # below it, the gradient of an edge's logarithm would overflow


def ordering(u: Tensor) -> Tensor:
    r"""Score :math:`\sum_k \log \Phi(u_k)` that orders the DAG: ``(..., R, U)`` to ``(..., R)``.

    >>> ordering(torch.tensor([[2.0], [-30.0], [0.0]])).argsort().tolist()
    [1, 2, 0]
    """
    return torch.special.log_ndtr(u).sum(-1)


def may_be_parent(u: Tensor) -> Tensor:
    """``(..., R, R)``: whether reference j (a column) comes before i (a row) in the DAG."""
    score = ordering(u.detach())
    return score.unsqueeze(-1) > score.unsqueeze(-2)


def log_kernel(u: Tensor, u_reference: Tensor, bandwidth: Tensor) -> Tensor:
    r""":math:`-|u_i - u_j|^2 / 2s`: ``(..., N, U)`` and ``(..., R, U)`` to ``(..., N, R)``.

    >>> log_kernel(torch.tensor([[0.0]]), torch.tensor([[1.0], [3.0]]), torch.tensor(0.25))
    tensor([[ -2., -18.]])
    """
    # One matrix product, of rows (u, |u|^2, 1) and (r, 1, |r|^2). Centring limits cancellation.
    centre = u_reference.detach().mean(-2, keepdim=True)
    u, u_reference = u - centre, u_reference - centre
    square, square_reference = (-0.5 * v.square().sum(-1, keepdim=True) for v in (u, u_reference))
    left = torch.cat([u, square, torch.ones_like(square)], -1)
    right = torch.cat([u_reference, torch.ones_like(square_reference), square_reference], -1)
    return left @ (right / bandwidth).mT


def log_expected_kernel(difference: Tensor, variance: Tensor, bandwidth: Tensor) -> Tensor:
    """An edge's log probability when :math:`u_i - u_j` is Normal: ``(..., U)`` to ``(...)``."""
    total = bandwidth + variance
    return -0.5 * (difference.square() / total + (total / bandwidth).log()).sum(-1)


def log_complement(log_p: Tensor) -> Tensor:
    """log(1 - p), kept finite where two points coincide and p is 1."""
    return (-log_p.clamp(max=-1e-6).expm1()).log()


def hard_edges(log_p: Tensor, uniform: Tensor) -> Tensor:
    """Bernoulli draws from log probabilities and uniform noise."""
    return (log_p.detach() - uniform.log()).sign_().clamp_(min=0)  # faster than casting booleans


def relaxed_edges(log_p: Tensor, uniform: Tensor, temperature: float) -> Tensor:
    """Concrete draws in (0, 1). They pass 1/2 exactly where :func:`hard_edges` are 1."""
    logits = log_p - log_complement(log_p)
    return ((logits - uniform.logit(eps=1e-30)) / temperature).sigmoid()


def average_parents(edges: Tensor, messages: Tensor) -> Tensor:
    """The mean message of each point's parents, 0 with none: ``(..., N, R)`` and ``(R, M)``.

    >>> average_parents(torch.tensor([[1.0, 1.0], [0.0, 0.0]]), torch.tensor([[2.0], [4.0]]))
    tensor([[3.],
            [0.]])
    """
    return edges @ messages / edges.sum(-1, keepdim=True).clamp(min=1)


def log_edges(edges: Tensor) -> Tensor:
    """The logarithm of edges, with -inf and a zero gradient where there is none."""
    return edges.clamp(min=_WEAKEST_EDGE).log().masked_fill(edges < _WEAKEST_EDGE, -math.inf)


def pairwise_normal_log_prob(z: Tensor, loc: Tensor, log_scale: Tensor) -> Tensor:
    """Each z ``(..., Z)`` under each of R diagonal Normals ``(R, Z)``: ``(..., R)``."""
    # The expanded square cancels badly when scales are small, so it is summed in float64.
    value, mean, precision = z.double(), loc.double(), (-2 * log_scale.double()).exp()
    weights = torch.cat([-0.5 * precision, mean * precision], -1)
    constant = (0.5 * mean.square() * precision + log_scale + 0.5 * math.log(2 * math.pi)).sum(-1)
    return (torch.cat([value.square(), value], -1) @ weights.mT - constant).to(z.dtype)
