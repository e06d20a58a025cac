"""The tensor algebra of graphs over a reference set: N points, R references, no Pyro."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from pyroflow.core.rows import blocks, collect

_BLOCK_ENTRIES = 2**18  # small enough to stay in the cache
_WEAKEST_EDGE = 1e-20  # below it, the gradient of an edge's logarithm would overflow
_CLOSEST = 1e-6  # minus the log probability of an edge between two points that coincide


# A custom backward gets no gradient through a tensor subclass, such as TraceGraph_ELBO's. This
# lets the subclass unwrap the arguments first.
_on_plain_tensors = wrap_torch_function(lambda *arguments: arguments)


def ordering(u: Tensor) -> Tensor:
    r"""Score :math:`\sum_k \log \Phi(u_k)` that orders the DAG: ``(..., R, U)`` to ``(..., R)``.

    >>> ordering(torch.tensor([[2.0], [-30.0], [0.0]])).argsort().tolist()
    [1, 2, 0]
    """
    return torch.special.log_ndtr(u).sum(-1)


def may_be_parent(u: Tensor) -> Tensor:
    """``(..., R, R)``: 1 if reference j (a column) comes before i (a row) in the DAG, or 0."""
    score = ordering(u.detach())
    allowed = score.new_empty(*score.shape, score.shape[-1])  # booleans are slow to multiply by
    return torch.gt(score.unsqueeze(-1), score.unsqueeze(-2), out=allowed)


def log_kernel(u: Tensor, u_reference: Tensor, bandwidth: Tensor) -> Tensor:
    r""":math:`-|u_i - u_j|^2 / 2s`: ``(..., N, U)`` and ``(..., R, U)`` to ``(..., N, R)``.

    >>> log_kernel(torch.tensor([[0.0]]), torch.tensor([[1.0], [3.0]]), torch.tensor(0.25))
    tensor([[ -2., -18.]])
    """
    return _squares(*_centred(u, u_reference), -bandwidth)


def _centred(u: Tensor, u_reference: Tensor | None) -> tuple[Tensor, Tensor]:
    """Both, moved so that :func:`_squares` loses little to cancellation."""
    centre = (u if u_reference is None else u_reference).detach().mean(-2, keepdim=True)
    return (u := u - centre), u if u_reference is None else u_reference - centre


def _squares(u: Tensor, u_reference: Tensor, scale: Tensor) -> Tensor:
    """``|u - r|^2 / 2 scale`` by one matrix product, of rows (u, |u|^2, 1) and (-2r, 1, |r|^2)."""
    square = (u * u).sum(-1, keepdim=True)
    other = square if u_reference is u else (u_reference * u_reference).sum(-1, keepdim=True)
    left = torch.cat([u, square, torch.ones_like(square)], -1)
    right = torch.cat([-2 * u_reference, torch.ones_like(other), other], -1)
    return left @ (right / (2 * scale)).mT


def log_expected_kernel(difference: Tensor, variance: Tensor, bandwidth: Tensor) -> Tensor:
    """An edge's log probability when :math:`u_i - u_j` is Normal: ``(..., U)`` to ``(...)``."""
    total = bandwidth + variance
    return -0.5 * (difference.square() / total + (total / bandwidth).log()).sum(-1)


def log_complement(log_p: Tensor) -> Tensor:
    """log(1 - p), kept finite where two points coincide and p is 1."""
    return (-log_p.clamp(max=-_CLOSEST).expm1()).log()


def hard_edges_(log_p: Tensor, uniform: Tensor) -> Tensor:
    """Bernoulli draws from uniform noise, written over their log probabilities."""
    return log_p.gt_(uniform.log())


@_on_plain_tensors
def relaxed_edges(
    u: Tensor, u_reference: Tensor | None, bandwidth: Tensor, noise: Tensor, temperature: float
) -> Tensor:
    """Concrete draws in (0, 1), from logistic ``noise`` over the temperature.

    They pass 1/2 with the probability that :func:`log_kernel` gives. Without references, they are
    a DAG among ``u``.
    """
    return _RelaxedEdges.apply(u, u_reference, bandwidth, noise, temperature)


class _RelaxedEdges(torch.autograd.Function):
    """Autograd would keep a dozen N x R tensors, and pass over each twice. This keeps two."""

    @staticmethod
    def forward(
        ctx: Any, u: Tensor, others: Tensor | None, s: Tensor, noise: Tensor, temperature: float
    ) -> Tensor:
        ctx.temperature = temperature
        points, references = _centred(u, others)
        odds_against = _odds_against(points, references, s)
        edges = odds_against.expand(noise.shape).log()
        edges = torch.add(noise, edges, alpha=-1 / temperature, out=edges).sigmoid_()
        if others is None:
            edges = edges.mul_(may_be_parent(u))
        ctx.save_for_backward(u, others, points, references, s, odds_against, edges)
        return edges

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        u, others, points, references, s, odds_against, edges = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs their history
            points, references = _centred(u, others)
            odds_against = _odds_against(points, references, s)
        # An edge's logit is -log(exp(d) - 1), where d = |u - r|^2 / 2s.
        pull = torch.ops.aten.sigmoid_backward(gradient, edges)
        pull = torch.addcdiv(pull, pull, odds_against)
        factor = 1 / (ctx.temperature * s)
        # With the narrow matrix on the left, these products are three times as fast.
        of_u = (references.mT @ pull.mT).mT.addcmul(pull.sum(-1, True), points, value=-1) * factor
        of_r = (points.mT @ pull).addcmul(pull.sum(-2, True), references.mT, value=-1).mT * factor
        # Doubling every point is the same as quartering s.
        of_s = ((of_u * points).sum() + (of_r * references).sum()) / (-2 * s)
        return (
            (of_u + of_r, None, of_s, None, None)
            if others is None
            else (of_u, of_r, of_s, None, None)
        )


def _odds_against(u: Tensor, u_reference: Tensor, bandwidth: Tensor) -> Tensor:
    return _squares(u, u_reference, bandwidth).clamp_(_CLOSEST, 80).exp_() - 1


def average_parents(edges: Tensor, messages: Tensor) -> Tensor:
    """The mean message of each point's parents, 0 with none: ``(..., N, R)`` and ``(R, M)``.

    >>> average_parents(torch.tensor([[1.0, 1.0], [0.0, 0.0]]), torch.tensor([[2.0], [4.0]]))
    tensor([[3.],
            [0.]])
    """
    return edges @ messages * edges.sum(-1, keepdim=True).clamp(min=1).reciprocal()


def log_edges(edges: Tensor) -> Tensor:
    """The logarithm of edges, with -inf and a zero gradient where there is none."""
    return edges.clamp(min=_WEAKEST_EDGE).log().masked_fill(edges < _WEAKEST_EDGE, -math.inf)


@_on_plain_tensors
def pairwise_normal_log_prob(z: Tensor, loc: Tensor, log_scale: Tensor) -> Tensor:
    """Each z ``(..., Z)`` under each of R diagonal Normals ``(R, Z)``: ``(..., R)``."""
    squares = _WeightedSquares.apply(z.reshape(-1, z.shape[-1]), loc, (-2 * log_scale).exp())
    constant = log_scale.sum(-1) + z.shape[-1] / 2 * math.log(2 * math.pi)
    return torch.add(-constant, squares, alpha=-0.5).reshape(*z.shape[:-1], len(loc))


class _WeightedSquares(torch.autograd.Function):
    r""":math:`\sum_k w_{jk} (z_{ik} - m_{jk})^2`: ``(N, Z)`` and twice ``(R, Z)`` to ``(N, R)``.

    Expanded into a matrix product, the square would lose all its digits at small scales. Autograd
    would keep the N x R x Z differences; this makes them again, a block at a time.
    """

    @staticmethod
    def forward(ctx: Any, z: Tensor, loc: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(z, loc, weights)
        sums = ([weights[part, None] @ squares] for part, squares in _squared_differences(z, loc))
        return collect(sums, len(loc))[0][:, 0].mT.contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        z, loc, weights = ctx.saved_tensors
        # These two are linear in z - m, so expanding them loses no more than rounding z did.
        of_z = 2 * (z * (gradient @ weights) - gradient @ (weights * loc))
        of_loc = 2 * weights * (loc * gradient.sum(0)[:, None] - gradient.mT @ z)
        columns = gradient.mT.contiguous()[:, None]
        sums = ([columns[part] @ squares.mT] for part, squares in _squared_differences(z, loc))
        return of_z, of_loc, collect(sums, len(loc))[0][:, 0]


def _squared_differences(z: Tensor, loc: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """For each block of r rows of ``loc``, their squared differences from ``z``: ``(r, Z, N)``."""
    columns = z.mT.contiguous()
    for part in blocks(len(loc), _BLOCK_ENTRIES // max(1, z.numel())):
        points, centres = torch.broadcast_tensors(columns, loc[part, :, None])
        yield part, torch.nn.functional.mse_loss(points, centres, reduction="none")  # in one pass
