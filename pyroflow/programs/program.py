"""Programs as users give them, and how they are called with a batch."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from pyro import poutine
from pyro.poutine import Trace
from torch import nn

from pyroflow.core.reach import Reach
from pyroflow.core.rows import Rows
from pyroflow.core.store import assign


@dataclass(frozen=True)
class Program:
    """A model and guide, the modules known to own them, and whether they broadcast over draws."""

    model: Callable[..., Any]
    guide: Callable[..., Any]
    modules: tuple[nn.Module, ...] = ()
    parallel: bool = False
    parts: tuple[Any, ...] = ()  # as the user gave them
    given_device: torch.device | None = None

    @classmethod
    def of(cls, program: Any) -> "Program":
        """From an object with ``model`` and ``guide``, a pair of them, or a model alone."""
        if hasattr(program, "model") and hasattr(program, "guide"):
            model, guide = program.model, program.guide
        elif isinstance(program, tuple | list) and len(program) == 2:
            model, guide = program
        else:
            model, guide = program, None
        guide = _no_guide if guide is None else guide
        if not (callable(model) and callable(guide)):
            raise TypeError(
                f"program is a {type(program).__name__}. Pass a (model, guide) pair, or an object "
                "with model and guide methods."
            )
        holders = [getattr(function, "__self__", function) for function in (model, guide)]
        modules = tuple(part for part in (program, *holders) if isinstance(part, nn.Module))
        parallel = getattr(program, "parallel", False) is True
        return cls(model, guide, modules, parallel, tuple(holders))

    @property
    def dtype(self) -> torch.dtype | None:
        """That of its weights, which the data's floats take."""
        like = self._some_weight()
        return None if like is None else like.real.dtype

    @property
    def layers(self) -> list[nn.Module]:
        """The modules and all inside them, each once."""
        return [*dict.fromkeys(layer for module in self.modules for layer in module.modules())]

    @property
    def device(self) -> torch.device | None:
        like = self._some_weight()
        return self.given_device if like is None else like.device

    def to(self, device: Any) -> "Program":
        """Move the modules that it is known to own, and have batches follow."""
        for module in self.modules:
            module.to(device)
        return dataclasses.replace(self, given_device=torch.empty(0, device=device).device)

    def make_trainable(self) -> None:
        """Replace the tensors of modules that were built under ``inference_mode``."""
        for module in modules_of(self.parts):
            for tensor in (*module.parameters(), *module.buffers()):
                if not nn.parameter.is_lazy(tensor) and tensor.is_inference():
                    assign(tensor, tensor.detach().clone())

    def _some_weight(self) -> torch.Tensor | None:
        return next((weight for module in self.modules for weight in module.parameters()), None)


def modules_of(parts: Iterable[Any]) -> list[nn.Module]:
    """Those among ``parts``, and those that the others hold or name."""
    return [part for part in Reach([*parts]).parts.values() if isinstance(part, nn.Module)]


def arguments(batch: Rows) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple as positional arguments, a dict as keywords, and anything else as the only one."""
    if isinstance(batch, dict):
        if "context" in batch:
            raise TypeError(
                "Pyro's handlers take the keyword 'context' for themselves. Pass data as a tuple, "
                "or rename that argument."
            )
        return (), batch
    return (tuple(batch) if isinstance(batch, tuple | list) else (batch,)), {}


def trace(function: Callable[..., Any], batch: Rows) -> Trace:
    """The trace of a model or guide on ``batch``."""
    args, kwargs = arguments(batch)
    return poutine.trace(function).get_trace(*args, **kwargs)


def _no_guide(*args: Any, **kwargs: Any) -> None:
    pass
