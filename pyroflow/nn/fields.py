"""Time-dependent vector fields, and the traces of their Jacobians."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from pyroflow.checks import check_count
from pyroflow.nn.networks import MLP


class Field(nn.Module):
    """Base of a flow's network. Write :meth:`forward`; the trace then comes from autograd.

    Rows must not interact: no batch normalisation, and no dropout.
    """

    def embed(self, context: Tensor | None) -> Tensor | None:
        """The work on the context that does not depend on x or t. It runs once per solve."""
        return context

    def forward(self, x: Tensor, t: Tensor, embedding: Tensor | None) -> Tensor:
        """Map x ``(n, D)`` at times t ``(n, 1)`` or ``(1, 1)`` to ``(n, D)``."""
        raise NotImplementedError

    def with_trace(self, x: Tensor, t: Tensor, embedding: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output and the trace of its Jacobian in x, ``(n,)``, at one time ``(1, 1)``."""
        differentiable = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            # Tensors made under inference_mode cannot enter a graph, but their clones can.
            x, t = x.clone(), t.clone()
            embedding = None if embedding is None else embedding.clone()
            output = self(x.requires_grad_(), t, embedding)
            trace = x.new_zeros(len(x))
            for k in range(x.shape[1] if output.requires_grad else 0):
                (row,) = torch.autograd.grad(
                    output[:, k].sum(),
                    x,
                    retain_graph=True,
                    create_graph=differentiable,
                    materialize_grads=True,
                )
                trace = trace + row[:, k]
        return (output, trace) if differentiable else (output.detach(), trace)


class DenseField(Field):
    r"""Two hidden layers on the path of x, scaled and shifted by time and context.

    .. math::
        h_1 = \sigma(a_1 \odot W_1 x + b_1), \quad h_2 = \sigma(a_2 \odot W_2 h_1 + b_2), \quad
        g = (W_3 h_2 + a_3 \odot x + b_3) \, / \, (1 - t + \epsilon)

    Every :math:`a` and :math:`b` is the sum of a network of t and a network of the context.
    With :math:`d_k = a_k \odot \sigma'`, the trace costs one more matrix product in any
    dimension: :math:`d_2^\top (W_2 \odot (W_1 W_3)^\top) d_1 + \sum a_3`. It starts at zero.

    >>> output, trace = DenseField(3).with_trace(torch.ones(5, 3), torch.zeros(1, 1), None)
    >>> output.shape, trace.shape
    (torch.Size([5, 3]), torch.Size([5]))
    """

    EPSILON = 0.05
    frequencies: Tensor

    def __init__(self, features: int, context: int = 0, hidden: int = 128) -> None:
        super().__init__()
        self.sizes = [check_count("hidden", hidden)] * 4 + [check_count("features", features)] * 2
        self.first = nn.Linear(features, hidden, bias=False)
        self.second = nn.Linear(hidden, hidden, bias=False)
        self.last = nn.Linear(hidden, features, bias=False)
        self.register_buffer("frequencies", math.pi * torch.arange(1.0, 5.0), persistent=False)
        self.of_time = MLP(6, sum(self.sizes), (64,))
        self.of_context = MLP(context, sum(self.sizes), (hidden, hidden)) if context else None
        with torch.no_grad():
            self.last.weight.zero_()
            for network in filter(None, (self.of_time, self.of_context)):
                for tensor in network.layers[-1].parameters():
                    tensor[4 * hidden :] = 0
            gain1, shift1, gain2, *_ = self.of_time.get_parameter("layers.1.bias").split(self.sizes)
            gain1 += 1
            gain2 += 1
            shift1.uniform_(-1, 1)

    def embed(self, context: Tensor | None) -> Tensor | None:
        return None if self.of_context is None else self.of_context(context)

    def forward(self, x: Tensor, t: Tensor, embedding: Tensor | None) -> Tensor:
        return self._evaluate(x, t, embedding, trace=False)[0]

    def with_trace(self, x: Tensor, t: Tensor, embedding: Tensor | None) -> tuple[Tensor, Tensor]:
        output, trace = self._evaluate(x, t, embedding, trace=True)
        return output, trace

    def _evaluate(
        self, x: Tensor, t: Tensor, embedding: Tensor | None, *, trace: bool
    ) -> tuple[Tensor, ...]:
        # Fine detail forms as t nears 1, so time enters on a log scale there too.
        remaining = 1 + self.EPSILON - t
        clock = torch.cat([t, remaining.log(), torch.cos(t * self.frequencies)], dim=-1)
        modulation = self.of_time(clock)
        if embedding is not None:
            modulation = modulation + embedding
        gain1, shift1, gain2, shift2, gain3, shift3 = modulation.split(self.sizes, dim=-1)
        h1, slope1 = _activate(torch.addcmul(shift1, gain1, self.first(x)), trace)
        h2, slope2 = _activate(torch.addcmul(shift2, gain2, self.second(h1)), trace)
        output = (self.last(h2) + torch.addcmul(shift3, gain3, x)) / remaining
        if slope1 is None or slope2 is None:
            return (output,)
        loops = self.second.weight * (self.first.weight @ self.last.weight).T
        through_layers = torch.linalg.vecdot((gain2 * slope2) @ loops, gain1 * slope1)
        return output, (through_layers + gain3.sum(-1)) / remaining[:, 0]


def _activate(x: Tensor, with_slope: bool) -> tuple[Tensor, Tensor | None]:
    if not with_slope:
        return silu(x), None
    gate = x.sigmoid()
    value = x * gate
    return value, torch.lerp(value, x.new_ones(()), gate)
