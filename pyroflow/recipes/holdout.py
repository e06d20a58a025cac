"""Which rows are held out for stopping and calibration."""

from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.model_selection import GroupShuffleSplit
from sklearn.utils import check_consistent_length
from torch import Tensor

FOLDS = 5


class Split(NamedTuple):
    """Of rows to train on and rows held out: their positions, or their keys."""

    kept: Tensor
    held: Tensor


def validation_size(rows: int) -> int:
    """How many of so many rows to hold out: a fifth of few, a tenth of many, 4,000 at most."""
    return max(1, min(4000, max(rows // 10, min(rows // 5, 200))))


def split_rows(order: Tensor, groups: Any, *, given: bool = False) -> Split:
    """Hold out whole ``groups``, or the start of a random ``order``; none if rows are ``given``."""
    count, size = len(order), validation_size(len(order))
    check_one_way(groups, given)
    if groups is None:
        return Split(order[0 if given else size :], order[: 0 if given else size])
    check_consistent_length(order, groups)
    codes = np.unique(np.asarray(groups).astype(str), return_inverse=True)[1]
    if not codes.any():
        raise ValueError("groups has one value, so none can be held out. Pass at least two.")
    splitter = GroupShuffleSplit(1, test_size=size / count, random_state=int(order[0]))
    return Split(*map(torch.as_tensor, next(splitter.split(codes, groups=codes))))


def check_one_way(groups: Any, given: bool) -> None:
    if given and groups is not None:
        raise ValueError("Both groups and X_val are given. Pass one of them.")


def make_folds(units: Tensor, labels: Tensor | None, grouped: bool, count: int) -> list[Split]:
    """Up to ``count`` splits with no held-out row in common. Rows of one unit stay together."""
    if grouped:
        held = split_rows(torch.randperm(len(units)), units.numpy()).held
        rest = units[~torch.isin(units, units[held])].unique()
        first, rest = units[held], rest[torch.randperm(len(rest))]
    else:
        distinct = units.unique()
        order = torch.randperm(len(distinct)) if labels is None else _stratified(labels[distinct])
        rest, first = (distinct[part] for part in split_rows(order, None))
    parts = [first, *rest.tensor_split(FOLDS - 1)][:count]
    return usable([torch.isin(units, part) for part in parts], labels)


def usable(held: list[Tensor], labels: Tensor | None) -> list[Split]:
    """Splits from masks. Each holds out some rows, and trains on two or more and every class."""
    if labels is not None:
        held = [mask & torch.isin(labels, labels[~mask]) for mask in held]
    folds = [Split((~mask).nonzero()[:, 0], mask.nonzero()[:, 0]) for mask in held]
    return [fold for fold in folds if len(fold.kept) > 1 and len(fold.held)]


def copies(x_keys: Tensor, y_keys: Tensor) -> Tensor:
    """Each row's unit: the position of its first copy, as copies held out would be given away.

    Where equal x come with different y, repeats are real observations, and stay apart.
    """
    keys = x_keys + 31 * y_keys
    _, first, inverse = np.unique(keys.numpy(), return_index=True, return_inverse=True)
    if len(first) < 20 or len(x_keys.unique()) < 0.9 * len(first):
        return torch.arange(len(keys))
    return torch.as_tensor(first[inverse])


def follow(
    folds: list[Split], earlier: list[Split], keys: Tensor, units: Tensor, labels: Tensor | None
) -> list[Split]:
    """Keep rows where the ``earlier`` folds had their ``keys``: trained rows cannot validate.

    The result is empty if these are mostly other rows, or too few are left to hold out.
    """
    if torch.isin(torch.cat(earlier[0]), keys).float().mean() < 0.5:
        return []
    new, masks = ~torch.isin(keys, torch.cat(earlier[0])), []
    for fold, before in zip(folds, earlier, strict=False):
        held = torch.isin(keys, before.held) | new & torch.isin(torch.arange(len(keys)), fold.held)
        masks.append(held & ~torch.isin(units, units[torch.isin(keys, before.kept)]))
    followed = usable(masks, labels)
    enough = len(followed) == len(masks) and 2 * len(followed[0].held) >= len(folds[0].held)
    return followed if enough else []


def _stratified(labels: Tensor) -> Tensor:
    """A random order in which the first rows, however many, hold the classes in proportion."""
    place = torch.empty(len(labels))
    for label in labels.unique():
        rows = (labels == label).nonzero()[:, 0]
        place[rows] = (torch.randperm(len(rows)) + torch.rand(())) / len(rows)
    return place.argsort()
