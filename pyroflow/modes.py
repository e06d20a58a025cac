"""Whether a program is being trained or asked for predictions."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pyro import poutine
from torch import nn

_PREDICTING = ContextVar("predicting", default=False)


@contextmanager
def predicting(enabled: bool = True) -> Iterator[None]:
    """Run programs as predictors: hard edges, z from the parents, and no scaled site.

    ``Predictive``, :func:`~pyroflow.log_likelihood` and :func:`~pyroflow.to_arviz` imply it.
    Use it when you trace and replay a program by hand.
    """
    token = _PREDICTING.set(enabled or _PREDICTING.get())
    try:
        yield
    finally:
        _PREDICTING.reset(token)


def is_predicting() -> bool:
    """True under :func:`predicting`, and under ``Predictive``, which masks every site."""
    return _PREDICTING.get() or poutine.get_mask() is False


@contextmanager
def evaluating(*modules: nn.Module) -> Iterator[None]:
    """Switch off dropout and batch statistics, then give each layer its own mode back."""
    training = [layer for module in modules for layer in module.modules() if layer.training]
    for layer in training:
        layer.training = False
    try:
        yield
    finally:
        for layer in training:
            layer.training = True
