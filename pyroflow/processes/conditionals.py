"""Fitting a user's conditional into a program."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.util import broadcast_shape
from torch import Tensor, nn
from torch.distributions import Distribution

from pyroflow.core.modes import evaluating, is_predicting
from pyroflow.core.rows import collect
from pyroflow.nn.standardizer import Standardizer


def try_out(name: str, conditional: nn.Module, context: int, parts: str) -> Distribution:
    """What ``conditional`` returns for two rows of ``context`` features, made of ``parts``."""
    if not isinstance(conditional, nn.Module):
        raise TypeError(f"{name} is a {type(conditional).__name__}. Pass a torch.nn.Module.")
    if (declared := getattr(conditional, "context", context)) != context:
        raise ValueError(
            f"{name} has context={declared}, but will be given {parts}. "
            f"Build it with context={context}."
        )
    like = next(conditional.parameters(), torch.empty(0))
    with torch.no_grad(), evaluating(conditional):
        result = conditional(like.new_zeros(2, context)) if context else conditional()
    if not isinstance(result, Distribution) or result.batch_shape != ((2,) if context else ()):
        raise ValueError(
            f"{name} returned {result!r}. It must return a Pyro distribution with one batch entry "
            "per row of its context; use .to_event(1) for vectors."
        )
    return result


def check_event_shape(name: str, values: Tensor, role: str, event_shape: torch.Size) -> None:
    """Refuse values that would broadcast against the distribution in place of matching it."""
    if values.shape[1:] != event_shape:
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}, but the {role} gives values of shape "
            f"{tuple(event_shape)}. Reshape it to {(len(values), *event_shape)}, or change the "
            f"{role}'s features."
        )


def unset_units(conditional: nn.Module) -> Standardizer | None:
    """The standardizer of a conditional that works in units and has none yet."""
    units = getattr(conditional, "units", None)
    return units if isinstance(units, Standardizer) and not units.count else None


def learn_units(conditional: nn.Module, values: Tensor) -> None:
    """Set a conditional's :func:`unset_units` from the references' values."""
    if (units := unset_units(conditional)) is not None:
        units.observe(values)


def call(conditional: nn.Module, *context: Tensor) -> Any:
    """The conditional's distribution, with no dropout or batch statistics in prediction."""
    with evaluating(conditional) if is_predicting() else nullcontext():
        return conditional(*context)


def join(*parts: Tensor) -> Tensor:
    """One context from several, whose batch shapes broadcast."""
    batch_shape = broadcast_shape(*(part.shape[:-1] for part in parts))
    return torch.cat([part.expand(*batch_shape, part.shape[-1]) for part in parts], -1)


def can_concatenate(distribution: Any) -> bool:
    """Whether :func:`concatenate` takes distributions like this one."""
    if type(distribution) is dist.Independent:
        distribution = distribution.base_dist
    return type(distribution) in (dist.Normal, dist.StudentT)


def concatenate(like: Any, parts: Iterator[Any], rows: int) -> Any:
    """One distribution over ``rows``, from blocks of them that are each ``like`` this one."""
    kind = type(getattr(like, "base_dist", like))
    entries = (getattr(part, "base_dist", part) for part in parts)
    wholes = collect(([getattr(e, name) for name in kind.arg_constraints] for e in entries), rows)
    named = dict(zip(kind.arg_constraints, wholes, strict=True))
    return kind(**named, validate_args=False).to_event(len(like.event_shape))


def centre(distribution: Any) -> Tensor:
    """A typical value: the mean, the entries' own ``centre``, or where a flow takes 0."""
    if hasattr(distribution, "decode"):
        return distribution.decode(distribution.flow.units.loc.new_zeros(distribution.shape()))
    entries: Any = getattr(distribution, "base_dist", None)
    return entries.centre if hasattr(entries, "centre") else distribution.mean
