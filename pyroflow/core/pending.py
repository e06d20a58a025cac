"""What a training step changes besides the weights: its schedules, and the units of its data."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from pyro.poutine import Trace
from pyro.poutine.messenger import block_messengers
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor

_WRITTEN: weakref.WeakKeyDictionary[Trace, set[int]] = weakref.WeakKeyDictionary()


class Pending:
    """New values for some buffers, which are written only if the loss is back-propagated.

    So scoring a loss changes nothing, and any training loop advances the buffers, once a step.

    >>> steps, loss = torch.zeros(()), torch.ones((), requires_grad=True).square()
    >>> Pending({steps: steps + 1}).write_on_backward(loss)
    >>> steps.item(), loss.backward(), steps.item()
    (0.0, None, 1.0)
    """

    def __init__(self, values: dict[Tensor, Tensor] | None = None) -> None:
        self.values = values or {}

    @contextmanager
    def applied(self, buffers: Iterable[Tensor] = ()) -> Iterator[None]:
        """Inside, the new values hold. What is written to ``buffers`` there becomes pending too."""
        before = {buffer: buffer.clone() for buffer in (*self.values, *buffers)}
        try:
            _write(self.values)
            yield
            self.values = {buffer: buffer.clone() for buffer in before}
        finally:
            _write(before)

    def write_on_backward(self, *parts: Tensor) -> None:
        """Write the values when a gradient reaches any of ``parts``, which this call computed."""
        if not (values := self.values):
            return
        written = _written_in_this_step()

        def write(gradient: Tensor) -> None:
            _write({buffer: new for buffer, new in values.items() if id(buffer) not in written})
            written.update(map(id, values))

        for part in parts:
            if part.requires_grad:
                part.register_hook(write)


def _written_in_this_step() -> set[int]:
    """``SVI.step`` back-propagates its particles one by one, inside one trace of the parameters.

    The particles of a differentiable loss need no such record: all start from the same values.
    """
    with block_messengers(lambda handler: getattr(handler, "param_only", False)) as handlers:
        traces = [handler.trace for handler in handlers if isinstance(handler, TraceMessenger)]
    return _WRITTEN.setdefault(traces[-1], set()) if traces else set()


@torch.no_grad()
def _write(values: dict[Tensor, Tensor]) -> None:
    for buffer, value in values.items():
        buffer.copy_(value)
