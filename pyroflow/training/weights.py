"""A program's weights during a fit: their optimiser, their running average and their best copy."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pyro.infer.autoguide import AutoGuide, AutoMessenger
from pyro.nn import PyroModule
from pyro.poutine import Trace
from torch import Tensor, nn

from pyroflow.nn.members import MemberLinear
from pyroflow.training.muon import Muon
from pyroflow.training.programs import Program

# A posterior's mean may have to travel much further than any weight of a network.
VARIATIONAL_RATE = 10.0


class Weights:
    """Adam over every parameter that the program's traces or modules turn out to have."""

    def __init__(self, program: Program, learning_rate: float, warmup: int = 0) -> None:
        self.program, self.learning_rate, self.warmup = program, learning_rate, warmup
        self.modules = set(program.modules)
        self.names: set[str] = set()
        self.average: dict[Tensor, Tensor] = {}
        self.variational: list[Tensor] = []
        self.kept: list[tuple[Tensor, Tensor]] = []
        self.optimizer: torch.optim.Optimizer | None = None
        layers = (layer for module in program.modules for layer in module.modules())
        self.muon = Muon(m.weight for m in layers if isinstance(m, MemberLinear) and m.orthogonal)
        self.steps = 0

    def step(self, loss: Tensor, params: Trace, done: float) -> None:
        """One update, from a loss, the trace of its parameters and the share of the run done."""
        if not self.steps or not self.names.issuperset(params.nodes):
            self._discover(params)
        if self.optimizer is None or not loss.requires_grad:
            raise ValueError(
                "The program has nothing to train. Call its flows and heads inside the model, "
                "register other networks with pyro.module, and do not fit under torch.no_grad()."
            )
        loss.backward()
        rate = self.learning_rate * 0.5 * (1 + math.cos(math.pi * done))
        rate *= min(1, (self.steps + 1) / (self.warmup + 1))
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["relative_rate"]
        before = _copies(self.variational if done < 0.5 else ())
        self.muon.step(rate)  # Adam then finds no gradient in these weights
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
        with torch.no_grad():
            # At first these steps grow with the parameter, so that it can reach any magnitude.
            for weight, old in before:
                weight.copy_(old.lerp(weight, old.abs().clamp(min=1) ** min(1, 2 - 4 * done)))
            # The average spans about the last tenth of the steps so far.
            torch._foreach_lerp_([*self.average.values()], [*self.average], 10 / (9 + self.steps))

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the running average in the place of the weights."""
        current = _copies(self.average)
        _assign(self.average.items())
        try:
            yield
        finally:
            _assign(current)

    def keep(self) -> None:
        """Remember the weights and the buffers that change with them, for :meth:`restore`."""
        if not all(weight.isfinite().all() for weight in self.average):
            raise FloatingPointError("The weights are not finite. Lower learning_rate.")
        buffers = {buffer: None for module in self.modules for buffer in module.buffers()}
        self.kept = _copies([*self.average, *buffers])

    def restore(self) -> None:
        _assign(self.kept)

    def _discover(self, params: Trace) -> None:
        self.names.update(params.nodes)
        owned = (weight for module in self.program.modules for weight in module.parameters())
        found: dict[Tensor, bool] = {weight: False for weight in owned if weight.requires_grad}
        site: Any
        for site in params.nodes.values():
            weight = site["value"].unconstrained()
            found[weight] = not isinstance(weight, nn.Parameter)
            # pyro.module's layers keep their own weights when the store has older ones.
            found |= {own: False for own in site["args"][1:] if isinstance(own, nn.Parameter)}
        for module in self.modules:
            if isinstance(module, AutoGuide | AutoMessenger):
                found |= dict.fromkeys(_posterior_parameters(module), True)
        for variational in (False, True):
            new = [w for w, kind in found.items() if kind == variational and w not in self.average]
            if new:
                self._add(new, variational)

    def _add(self, weights: list[Tensor], variational: bool) -> None:
        for weight in weights:
            weight.grad = None
            self.average[weight] = weight.detach().clone()
        group = {"params": weights, "relative_rate": 1.0, "betas": (0.9, 0.99)}
        if variational:  # their first gradients can be huge, and must soon be forgotten
            group |= {"relative_rate": VARIATIONAL_RATE, "betas": (0.9, 0.95)}
            self.variational += weights
        if self.optimizer is None:
            self.optimizer = torch.optim.Adam([group], fused=True)
        else:
            self.optimizer.add_param_group(group)


def _posterior_parameters(guide: nn.Module) -> Iterator[Tensor]:
    """An autoguide's own locations and scales, without any networks that it holds."""
    yield from guide.parameters(recurse=False)
    for child in guide.children():
        if type(child) is PyroModule or isinstance(child, AutoGuide):
            yield from _posterior_parameters(child)


def _copies(tensors: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return [(tensor, tensor.detach().clone()) for tensor in tensors]


@torch.no_grad()
def _assign(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    for tensor, value in pairs:
        tensor.copy_(value)
