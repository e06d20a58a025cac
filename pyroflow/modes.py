"""The modes that a program runs in: training or predicting, watched, or seeded."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar

import torch
from pyro import poutine
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from pyroflow.scopes import setting

_PREDICTING = ContextVar("predicting", default=False)
_DRAWING = threading.RLock()


@contextmanager
def predicting(enabled: bool = True) -> Iterator[None]:
    """Run programs as predictors: hard edges, z from the parents, and no scaled site.

    ``Predictive``, :func:`~pyroflow.log_likelihood` and :func:`~pyroflow.to_arviz` imply it.
    Use it when you trace and replay a program by hand.
    """
    with setting(_PREDICTING, enabled or _PREDICTING.get()):
        yield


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


@contextmanager
def seeded(generator: torch.Generator | None) -> Iterator[None]:
    """Let ``generator`` decide the draws of distributions, which only know torch's global one."""
    if generator is None:
        yield
        return
    with _DRAWING, torch.random.fork_rng():
        torch.manual_seed(int(torch.randint(2**62, (), generator=generator)))
        yield


def repeatable() -> AbstractContextManager[None]:
    """The same draws each time, with the caller's generator left as it was."""
    return seeded(torch.Generator().manual_seed(0))


@contextmanager
def watching(on_call: Callable[[nn.Module], object]) -> Iterator[None]:
    """Hear of each torch module that this thread calls, also from inside plain functions."""
    thread = threading.get_ident()

    def hook(module: nn.Module, inputs: object) -> None:
        if threading.get_ident() == thread:
            on_call(module)

    with register_module_forward_pre_hook(hook):
        yield


@contextmanager
def evaluating_all() -> Iterator[None]:
    """:func:`evaluating`, for whichever modules are called inside."""
    with ExitStack() as modes:
        modes.enter_context(watching(lambda m: m.training and modes.enter_context(evaluating(m))))
        yield
