"""Errors for impossible settings and values. Each gives the rule, the value and the remedy."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real

import torch
from torch import Tensor

from pyroflow.core.scopes import setting

MAX_DRAWN_VALUES = 10**9

_TRUSTING = ContextVar("trusting", default=False)


@contextmanager
def trusting() -> Iterator[None]:
    """Skip the checks that read a tensor's values, for rows that have passed them before."""
    with setting(_TRUSTING, True):
        yield


def checks_values() -> bool:
    return not _TRUSTING.get()


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Return ``value`` if it is an integer of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} is {value!r}. Pass an integer of at least {minimum}.")
    return int(value)


def check_size(name: str, count: object, each: int) -> int:
    """Return ``count`` if it is a count, and that many draws of ``each`` values are not absurd."""
    if (draws := check_count(name, count)) * each > MAX_DRAWN_VALUES:
        raise ValueError(
            f"{name} is {draws:,}, which takes {draws * each:,} values. The limit is "
            f"{MAX_DRAWN_VALUES:,}. Ask for fewer, or for fewer rows at a time."
        )
    return draws


def check_positive(name: str, value: object, *, or_zero: bool = False) -> float:
    """Return ``value`` if it is a finite number above zero."""
    number = float(value) if isinstance(value, Real) else math.nan
    if not (0 < number < math.inf or (or_zero and number == 0)):
        least = "of at least 0" if or_zero else "above 0"
        raise ValueError(f"{name} is {value!r}. Pass a finite number {least}.")
    return number


def check_finite(name: str, value: Tensor) -> None:
    """Refuse NaN and infinity, and say where the first one is."""
    if not (checks_values() and value.is_floating_point()):
        return
    if value.detach().sum().isfinite():  # one pass, and true in all but the bad or overflowing case
        return
    if len(bad := (~value.isfinite()).nonzero()):
        first = tuple(bad[0].tolist())
        raise ValueError(
            f"{name} must be finite, but has {value[first].item()} at index {first} "
            f"({len(bad)} such entries in all). Drop those rows or fill in the values."
        )


def check_trailing(name: str, value: object, shape: tuple[int, ...]) -> Tensor:
    """Return ``value`` if it is a tensor whose last dimensions are ``shape``."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass a torch.Tensor.")
    if shape and value.shape[-len(shape) :] != shape:
        wanted = ", ".join(map(str, shape))
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, but must have shape (..., {wanted}). "
            "Reshape it, or build the module with the size that it has."
        )
    return value
