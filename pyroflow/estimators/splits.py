"""Which rows are held out for stopping and calibration."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.model_selection import GroupShuffleSplit
from sklearn.utils import check_consistent_length
from torch import Tensor

from pyroflow.inference.defaults import Split
from pyroflow.inference.density import validation_size


def split_rows(order: Tensor, groups: Any, *, given: bool = False) -> Split:
    """Hold out whole ``groups``, or the start of a random ``order``; none if rows are ``given``."""
    count, size = len(order), validation_size(len(order))
    if given and groups is not None:
        raise ValueError("Both groups and X_val are given. Pass one of them.")
    if groups is None:
        return Split(order[0 if given else size :], order[: 0 if given else size])
    check_consistent_length(order, groups)
    codes = np.unique(np.asarray(groups).astype(str), return_inverse=True)[1]
    if not codes.any():
        raise ValueError("groups has one value, so none can be held out. Pass at least two.")
    splitter = GroupShuffleSplit(1, test_size=size / count, random_state=int(order[0]))
    return Split(*map(torch.as_tensor, next(splitter.split(codes, groups=codes))))


def further_folds(first: Split, order: Tensor, keys: Tensor | None) -> list[Split]:
    """Four more, which hold out the rows that ``first`` keeps. Equal ``keys`` stay together."""
    rest = order[torch.isin(order, first.kept)]
    place = torch.arange(len(rest)) * 4 // len(rest)
    if keys is not None:
        place = keys[rest].unique(return_inverse=True)[1] % 4
    return [Split(torch.cat([first.held, rest[place != k]]), rest[place == k]) for k in range(4)]


def stratified_order(labels: Tensor) -> Tensor:
    """A random order in which the first rows, however many, hold the classes in proportion."""
    place = torch.empty(len(labels))
    for label in labels.unique():
        rows = (labels == label).nonzero()[:, 0]
        place[rows] = (torch.randperm(len(rows)) + torch.rand(())) / len(rows)
    return place.argsort()


def keep_every_class(split: Split, labels: Tensor) -> Split:
    """Train on the held-out rows of any class that would have no others."""
    missing = ~torch.isin(labels[split.held], labels[split.kept])
    return Split(torch.cat([split.kept, split.held[missing]]), split.held[~missing])


def follow(split: Split, keys: Tensor, earlier: Split) -> Split:
    """Keep rows on the side where ``earlier`` had their ``keys``: trained rows cannot validate."""
    held = torch.isin(torch.arange(len(keys)), split.held) | torch.isin(keys, earlier.held)
    held &= ~torch.isin(keys, earlier.kept)
    return Split((~held).nonzero()[:, 0], held.nonzero()[:, 0])


def group_keys(groups: Any) -> Tensor:
    hashes = pd.util.hash_array(np.asarray(groups).astype(str).astype(object))
    return torch.as_tensor(hashes.view(np.int64))


def row_keys(*parts: Tensor) -> Tensor:
    """A hash of each row's bits."""
    bits = torch.cat([part.float().reshape(len(part), -1) for part in parts], 1).view(torch.int32)
    mixed = pd.util.hash_array(np.arange(bits.shape[1])).view(np.int64)
    return (bits * torch.as_tensor(mixed)).sum(1)
