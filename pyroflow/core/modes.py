"""The modes that a program runs in: fitting or predicting, watched, or seeded."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar

import torch
from pyro import poutine
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from pyroflow.core import private
from pyroflow.core.scopes import setting

_PREDICTING = ContextVar("predicting", default=False)

# Pyro's handler stack and torch's generator are global, so threads that need either take turns.
TURN = threading.RLock()


@contextmanager
def fitting() -> Iterator[None]:
    """This thread's turn, with gradients and full precision whatever the caller has switched on."""
    with TURN, torch.inference_mode(False), torch.enable_grad(), ExitStack() as precision:
        # Autocast would keep its casts of the first step's weights for the whole run.
        devices = filter(torch.amp.is_autocast_available, ("cpu", "cuda", "mps", "xpu"))
        for device in filter(torch.is_autocast_enabled, devices):
            precision.enter_context(torch.autocast(device, enabled=False))
        yield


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


def global_generators() -> list[torch.Generator]:
    """The CPU's, and those of the GPUs in use. Asking for any other would start its driver."""
    apple = [private.apple_generator()] if torch.backends.mps.is_available() else []
    gpus = *torch.cuda.default_generators, *torch.xpu.default_generators, *apple
    return [torch.default_generator, *gpus]


@contextmanager
def forked(seed: int | None = None) -> Iterator[None]:
    """Draw from ``seed``, or on from the global generators, and leave those as they were."""
    with TURN:
        states = {generator: generator.get_state() for generator in global_generators()}
        try:
            if seed is not None:
                for generator in states:
                    generator.manual_seed(seed)
            yield
        finally:
            for generator, state in states.items():
                generator.set_state(state)


def seeded(generator: torch.Generator | None) -> AbstractContextManager[None]:
    """Let ``generator`` decide the draws of distributions, which only know torch's global one."""
    if generator is None:
        return nullcontext()
    return forked(int(torch.randint(2**62, (), generator=generator)))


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
