"""A program's weights during a fit: their optimiser, their running average and their best copy."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pyro.poutine import Trace
from torch import Tensor, nn

from pyroflow.training.programs import Program

# A posterior's mean may have to travel much further than any weight of a network.
VARIATIONAL_RATE = 10.0


class Weights:
    """Adam over every parameter that the program's traces or modules turn out to have."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.modules: list[nn.Module] = []
        self.names: set[str] = set()
        self.average: dict[Tensor, Tensor] = {}
        self.kept: list[tuple[Tensor, Tensor]] = []
        self.optimizer: torch.optim.Optimizer | None = None
        self.steps = 0

    def step(self, loss: Tensor, params: Trace, learning_rate: float) -> None:
        """One update, from a loss and the trace of the parameters that it used."""
        if not self.steps or not self.names.issuperset(params.nodes):
            self._discover(params)
        if self.optimizer is None or not loss.requires_grad:
            raise ValueError(
                "The program has nothing to train. Call its flows and heads inside the model, "
                "register other networks with pyro.module, and do not fit under torch.no_grad()."
            )
        loss.backward()
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["relative_rate"]
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
        with torch.no_grad():  # the average spans about the last tenth of the steps so far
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
        self.modules = self.program.modules_with(self.names)
        rates = {w: 1.0 for module in self.modules for w in module.parameters() if w.requires_grad}
        site: Any
        for site in params.nodes.values():
            weight = site["value"].unconstrained()
            in_network = isinstance(weight, nn.Parameter) and site["kwargs"]["event_dim"] is None
            rates[weight] = 1.0 if in_network else VARIATIONAL_RATE
        for rate in (1.0, VARIATIONAL_RATE):
            new = [w for w, own in rates.items() if own == rate and w not in self.average]
            if not new:
                continue
            for weight in new:
                weight.grad = None
                self.average[weight] = weight.detach().clone()
            group = {"params": new, "relative_rate": rate}
            if self.optimizer is None:
                self.optimizer = torch.optim.Adam([group], betas=(0.9, 0.99), fused=True)
            else:
                self.optimizer.add_param_group(group)


def _copies(tensors: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return [(tensor, tensor.detach().clone()) for tensor in tensors]


@torch.no_grad()
def _assign(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    for tensor, value in pairs:
        tensor.copy_(value)
