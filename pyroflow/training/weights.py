"""A program's weights during a fit: their optimiser, their running average and their best copy."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from pyro.infer.autoguide import AutoGuide, AutoMessenger
from pyro.nn import PyroModule
from pyro.poutine import Trace
from torch import Tensor, nn

from pyroflow.core import private
from pyroflow.core.module import HoldsData
from pyroflow.nn.members import MemberLinear
from pyroflow.programs.program import Program, modules_of
from pyroflow.training.optimizers import Adam, Muon, VariationalAdam


class Weights:
    """Every parameter that the program's traces or modules turn out to have.

    Attributes:
        modules: Those that the program owns or was seen to call, in that order.
        average: Each weight's running average. Gradients come in the order of its keys.
    """

    def __init__(self, program: Program, learning_rate: float, warmup: int = 0) -> None:
        self.program, self.learning_rate, self.warmup = program, learning_rate, warmup
        self.modules = dict.fromkeys(program.modules)
        self.in_store: dict[str, Tensor] = {}
        self.average: dict[Tensor, Tensor] = {}
        self.buffers: list[Tensor] = []
        self.places: list[tuple[nn.Module, str, Tensor]] = []
        # A module whose methods are called, and not itself, is not seen at work.
        self.named = modules_of(program.parts)
        self.kept: dict[Tensor, Tensor] = {}
        self.adam, self.variational, self.muon = self.optimizers = Adam(), VariationalAdam(), Muon()
        self.steps = 0

    def gradients(self, loss: Tensor, params: Trace, afresh: bool) -> list[Tensor | None]:
        """From a loss and the trace of its parameters; ``afresh`` if some may have thawed."""
        self._pin_buffers()
        if afresh or not self.in_store.keys() >= params.nodes.keys():
            self._discover(params)
        if not (self.average and loss.requires_grad):
            raise ValueError(
                "The program has nothing to train. Call its flows and heads inside the model, "
                "and register other networks with pyro.module."
            )
        try:
            loss.backward()
            return [weight.grad for weight in self.average]
        finally:
            for weight in self.average:
                weight.grad = None

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor | None], done: float) -> None:
        """One update, when the share ``done`` of the run is over."""
        rate = self.learning_rate * 0.5 * (1 + math.cos(math.pi * done))
        rate *= min(1, (self.steps + 1) / (self.warmup + 1))
        given = {w: g for w, g in zip(self.average, gradients, strict=True) if g is not None}
        for optimizer in self.optimizers:
            if own := {weight: given[weight] for weight in optimizer.state if weight in given}:
                optimizer.step(own, rate, done)
        self.steps += 1
        # The average spans about the last tenth of the steps so far.
        private.lerp_each_([*self.average.values()], [*self.average], 10 / (9 + self.steps))

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the running average in the place of the weights."""
        current = _copies(self.average)
        try:
            _assign(self.average)
            yield
        finally:
            _assign(current)

    def keep(self) -> None:
        """Remember the average and the buffers that change with it, for :meth:`restore`."""
        if not all(average.isfinite().all() for average in self.average.values()):
            raise FloatingPointError("The weights are not finite. Lower learning_rate.")
        averages = {weight: average.clone() for weight, average in self.average.items()}
        self.kept = averages | _copies(self.buffers)

    def restore(self) -> None:
        _assign(self.kept)

    def state(self) -> dict[str, Tensor]:
        """The tensors that a run goes on from, not copied, under names that another run shares."""
        names, state = self._names(), {}
        frozen = (weight for module in self._holders() for weight in module.parameters())
        for tensor in dict.fromkeys((*self.average, *self.buffers, *frozen)):
            parts = [tensor, self.kept[tensor]] if tensor in self.kept else [tensor]
            if tensor in self.average:
                parts += [self.average[tensor]]
                parts += [part for each in self.optimizers for part in each.state.get(tensor, ())]
            state.update({f"{names[tensor]}:{place}": part for place, part in enumerate(parts)})
        return state

    def adopt(self, saved: Container[str]) -> None:
        """Take on the weights that are frozen now, but had an average in a ``saved`` state."""
        self._add({w: self.adam for w, name in self._names().items() if f"{name}:2" in saved})

    def _names(self) -> dict[Tensor, str]:
        names = {weight: name for name, weight in self.in_store.items()}
        for number, module in reversed([*enumerate(self._holders())]):
            own = (*module.named_parameters(), *module.named_buffers())
            names |= {tensor: f"{number}.{path}" for path, tensor in own}
        return names

    def _holders(self) -> list[nn.Module]:
        return [*dict.fromkeys([*self.program.modules, *self.named, *self.modules])]

    @torch.no_grad()
    def _pin_buffers(self) -> None:
        """Turn an assignment to a buffer into a write, so that what we hold stays the buffer."""
        for layer, name, ours in self.places:
            theirs = private.buffers_of(layer)[name]
            if theirs is not ours and theirs is not None and _alike(ours, theirs):
                private.buffers_of(layer)[name] = ours.copy_(theirs)

    def find_buffers(self) -> None:
        """List the buffers that training may change: all but data."""
        self._pin_buffers()
        layers = dict.fromkeys(layer for module in self._holders() for layer in module.modules())
        self.places = [
            (layer, name, buffer)
            for layer in layers
            for name, buffer in layer.named_buffers(recurse=False)
            if buffer.layout == torch.strided and not isinstance(layer, HoldsData)
        ]
        self.buffers = [*dict.fromkeys(buffer for *_, buffer in self.places)]
        self.kept = _copies(b for b in self.buffers if b not in self.kept) | self.kept

    def _discover(self, params: Trace) -> None:
        owned = (weight for module in self.program.modules for weight in module.parameters())
        found: dict[Tensor, Any] = {weight: self.adam for weight in owned if weight.requires_grad}
        site: Any
        for name, site in params.nodes.items():
            self.in_store[name] = weight = site["value"].unconstrained()
            found[weight] = self.adam if isinstance(weight, nn.Parameter) else self.variational
            # pyro.module's layers keep their own weights when the store has older ones.
            for own in site["args"][1:]:
                if isinstance(own, nn.Parameter):
                    found[own], self.in_store[name + " (own)"] = self.adam, own
        for module in self.modules:
            if isinstance(module, AutoGuide | AutoMessenger):
                found |= dict.fromkeys(_posterior_parameters(module), self.variational)
        self._add(found)

    def _add(self, found: dict[Tensor, Any]) -> None:
        for layer in self.program.layers:
            if isinstance(layer, MemberLinear) and layer.orthogonal and layer.weight in found:
                found[layer.weight] = self.muon
        holders = Counter(weight.untyped_storage() for weight in found)
        for weight, optimizer in found.items():
            if weight not in self.average:
                # A slice of a user's tensor gets memory of its own, unless weights share that.
                if (
                    weight.nbytes != weight.untyped_storage().nbytes()
                    and holders[weight.untyped_storage()] == 1
                ):
                    weight.data = weight.detach().clone(memory_format=torch.contiguous_format)
                weight.grad = None
                self.average[weight], self.kept[weight] = (weight.detach().clone() for _ in "ak")
                optimizer.add(weight)
        self.find_buffers()


def _posterior_parameters(guide: nn.Module) -> Iterator[Tensor]:
    """An autoguide's own locations and scales, without any networks that it holds."""
    yield from guide.parameters(recurse=False)
    for child in guide.children():
        if type(child) is PyroModule or isinstance(child, AutoGuide):
            yield from _posterior_parameters(child)


def _alike(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


def _copies(tensors: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    return {tensor: tensor.detach().clone() for tensor in tensors}


@torch.no_grad()
def _assign(values: dict[Tensor, Tensor]) -> None:
    for tensor, value in values.items():
        tensor.copy_(value)
