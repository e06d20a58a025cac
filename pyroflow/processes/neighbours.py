"""A sparse graph: only a point's K nearest references can be its parents. No Pyro."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyroflow.core.rows import blocks, collect

BLOCK_ENTRIES = 2**21
_SURVEY_RANK = 20


class Neighbours(NamedTuple):
    """Each point's nearest references ``(N, K)``, nearest first, and their squared distances."""

    indices: Tensor
    squares: Tensor


def nearest(u: Tensor, u_reference: Tensor, k: int, offset: Tensor | None = None) -> Neighbours:
    """Search ``(R, U)`` for the ``k`` nearest to each of ``(N, U)``, in bounded memory.

    Repeated searches can pass ``offset``, from :func:`search_offset`.

    >>> nearest(torch.tensor([[2.0]]), torch.tensor([[0.0], [5.0], [3.0]]), 2)
    Neighbours(indices=tensor([[2, 0]]), squares=tensor([[1., 4.]]))
    """
    count = len(u_reference)
    offset = search_offset(u_reference) if offset is None else offset
    found = (
        _smallest(torch.addmm(offset, u[part], u_reference.T, alpha=-2), min(k, count))
        for part in blocks(len(u), BLOCK_ENTRIES // count)
    )
    partial, indices = collect(found, len(u))
    return Neighbours(indices, (partial + u.square().sum(-1, keepdim=True)).clamp(min=0))


def search_offset(u_reference: Tensor) -> Tensor:
    """The references' squared norms, with a ramp that settles ties whatever the rounding."""
    ramp = torch.arange(len(u_reference), dtype=u_reference.dtype, device=u_reference.device)
    return u_reference.square().sum(-1) + 1e-12 * ramp


def _smallest(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """``topk`` of each row. In a long one, they lie in the k groups with the least minima."""
    count = values.shape[1]
    if (size := math.isqrt(count // k)) < 4:
        return values.topk(k, largest=False)
    groups = count // size
    least = values[:, : size * groups].unflatten(1, (size, groups)).amin(1)
    chosen = least.topk(k, largest=False, sorted=False).indices
    places = torch.arange(count, device=values.device)
    members = (chosen[:, None] + places[: size * groups : groups, None]).flatten(1)
    candidates = torch.cat([members, places[size * groups :].expand(len(values), -1)], 1)
    found, order = values.gather(1, candidates).topk(k, largest=False)
    return found, candidates.gather(1, order)


def _survey(u_reference: Tensor) -> Tensor:
    """Evenly spaced references: 512 at most, and more in more dimensions."""
    count, size = u_reference.shape
    return u_reference[:: math.ceil(count / max(512, 16 * size))]


def bandwidths(surveyed: Neighbours, k: int) -> Tensor:
    r"""Each reference's s in :math:`\exp(-d^2 / s)`, from its distance to the 20th nearest.

    A point among the data then expects ten parents or more in any dimension: in many, all ``k``
    distances are alike, and in few, the nearest 20 dominate. Nine in ten references share one
    bandwidth. Those in the tails reach further, but an outlier cannot claim the space around it.
    """
    rank_square = surveyed.squares[
        :, : min(_SURVEY_RANK, max(surveyed.squares.shape[1] // 3, 2)) + 1
    ][:, -1]
    usual = rank_square.quantile(0.9).clamp(min=1e-3)
    return rank_square.clamp(usual, 3 * usual) / max(math.log(k / 10), 0.7)


def reference_bandwidths(u_reference: Tensor, k: int) -> Tensor:
    """:func:`bandwidths` in linear time. Copies count once, so a row between levels has parents."""
    distinct = (1e3 * _survey(u_reference)).round().unique(dim=0) / 1e3
    return bandwidths(nearest(u_reference, distinct, 3 * _SURVEY_RANK), min(k, len(u_reference)))


def spacing(u_reference: Tensor, k: int) -> Tensor:
    """The usual distance from a reference to the next, kept above 0 among duplicates."""
    distances = nearest(_survey(u_reference), u_reference, k).squares.sqrt()
    return distances[:, :2][:, -1].median().clamp(min=0.1 * distances.median() + 1e-3)


def pool(indices: Tensor, weights: Tensor, messages: Tensor) -> Tensor:
    """Weighted sums of messages ``(R, ...)`` at ``indices`` ``(N, K)``, for weights ``(*, N, K)``.

    >>> pool(torch.tensor([[2, 0]]), torch.tensor([[1.0, 0.5]]), torch.tensor([[4], [9], [1.0]]))
    tensor([[3.]])
    """
    table = messages.flatten(1)
    if table.requires_grad:  # a batch's own small graph, where a dense product is faster backward
        dense = weights.new_zeros(*weights.shape[:-1], len(table))
        sums = dense.scatter(-1, indices.expand_as(weights), weights) @ table
    else:
        sums = torch.nn.functional.embedding_bag(
            indices.expand_as(weights).flatten(0, -2),
            table.detach().requires_grad_(weights.requires_grad),  # torch 2.4 fails without it
            per_sample_weights=weights.flatten(0, -2),
            mode="sum",
        )
    return sums.reshape(*weights.shape[:-1], *messages.shape[1:])
