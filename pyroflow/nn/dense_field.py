"""The default network of a flow, whose trace needs no autograd."""

import math
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, silu

from pyroflow.core.checks import check_count, check_positive
from pyroflow.core.rows import out_buffer
from pyroflow.nn.fields import Field, clock
from pyroflow.nn.networks import MLP


class DenseField(Field):
    r"""Residual dense layers on the path of x, scaled and shifted by time and context.

    .. math::
        h_1 = \sigma(a_1 \odot W_1 x + b_1), \quad
        h_k = h_{k-1} + \sigma(a_k \odot W_k h_{k-1} + b_k), \quad
        f = V h_L + a \odot x + b

    Every :math:`a` and :math:`b` is the sum of a network of t and a network of the context. With
    two layers and :math:`d_k = a_k \odot \sigma'`, the trace costs one more matrix product in any
    dimension: :math:`(d_2^\top (W_2 \odot (W_1 V)^\top) + \text{diag}(W_1 V)) d_1 + \sum a`.
    Deeper networks carry the Jacobian forward, at a cost in proportion to the dimension.

    Args:
        features: The size of x.
        context: The size of the context; 0 for none.
        hidden: The width of the layers.
        depth: Their number, 2 or more.
        outputs: The size of the result on a curved space; ``None`` on a flat one.
        max_frequency: Above 0, half of the first layer is plane waves of up to this many radians
            per unit of x, which resolve fine detail in few dimensions.

    >>> output, trace = DenseField(3).with_trace(torch.ones(5, 3), torch.zeros(5, 1), None)
    >>> output.shape, trace.shape
    (torch.Size([5, 3]), torch.Size([5]))
    """

    frequencies: Tensor

    def __init__(
        self,
        features: int,
        context: int = 0,
        *,
        hidden: int = 128,
        depth: int = 2,
        outputs: int | None = None,
        max_frequency: float = 0.0,
    ) -> None:
        super().__init__()
        self.features, self.context, self.hidden, self.depth = features, context, hidden, depth
        self.outputs, self.max_frequency, self.flat = outputs, max_frequency, outputs is None
        self.closed_form = self.flat and depth == 2
        outputs = check_count("features", features) if outputs is None else outputs
        self.first = nn.Linear(features, check_count("hidden", hidden), bias=False)
        check_count("depth", depth, 2)
        self.layers = nn.ModuleList(nn.Linear(hidden, hidden, bias=False) for _ in range(depth - 1))
        self.last = nn.Linear(hidden, outputs, bias=False)
        self.sizes = [hidden] * 2 * depth + [outputs] * 2
        self.of_time = MLP(6, sum(self.sizes), (64,))
        self.of_context = MLP(context, sum(self.sizes), (hidden, hidden)) if context else None
        waves = hidden // 2 if check_positive("max_frequency", max_frequency, or_zero=True) else 0
        self.register_buffer(
            "frequencies", torch.logspace(0, math.log10(max_frequency or 1), waves)
        )
        with torch.no_grad():
            self.first.weight[:waves] = normalize(torch.randn(waves, features))
            self.last.weight.zero_()
            for network in filter(None, (self.of_time, self.of_context)):
                for tensor in network.layers[-1].parameters():
                    tensor[-2 * outputs :] = 0
            biases = self.of_time.get_parameter("layers.1.bias").split(self.sizes)
            for gain in biases[:-2:2]:
                gain += 1
            biases[1].uniform_(-1, 1)

    def embed(self, context: Tensor | None) -> Tensor | None:
        return None if self.of_context is None else self.of_context(context)

    def forward(self, x: Tensor, t: Tensor, embedding: Tensor | None) -> Tensor:
        return self._on_rows(x, t, embedding, None)[0]

    def stacked(self, x: Tensor, t: Tensor, embedding: Tensor | None) -> Tensor:
        output, _ = self._evaluate(x.reshape(*x.shape[:2], -1), t, embedding, None)
        return output.view(x.shape) if self.flat else output

    def with_trace(
        self, x: Tensor, t: Tensor, embedding: Tensor | None, directions: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        slopes: list[Tensor] = []
        output, skip = self._on_rows(x, t, embedding, slopes)
        first, last = self.first.weight, self.last.weight
        if self.closed_form:
            loops = first @ last
            (second,) = cast(Iterable[nn.Linear], self.layers)
            through = (slopes[1] @ (second.weight * loops.T)).add_(loops.diagonal())
            return output, torch.mul(through, slopes[0], out=out_buffer(through)).sum(-1) + skip
        tangents = (first.T if directions is None else directions @ first.T) * slopes[0][:, None]
        for layer, slope in zip(self.layers, slopes[1:], strict=True):
            tangents = torch.addcmul(
                tangents, layer(tangents), slope[:, None], out=out_buffer(tangents)
            )
        return output, tangents.flatten(1) @ last.flatten() + skip

    def _on_rows(self, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor | float]:
        output, skip = self._evaluate(x.reshape(len(x), self.first.in_features), *rest)
        return output.view(x.shape) if self.flat else output, skip

    def _evaluate(
        self, x: Tensor, t: Tensor, embedding: Tensor | None, slopes: list[Tensor] | None
    ) -> tuple[Tensor, Tensor | float]:
        """The output and the skip connection's trace; each layer's slope goes into ``slopes``."""
        modulation = self.of_time(clock(t))
        if embedding is not None:
            modulation = modulation + (embedding[:1] if embedding.stride(0) == 0 else embedding)
        *hidden, gain, shift = modulation.split(self.sizes, -1)
        h = self._first_layer(self.first(x), hidden[0], hidden[1], t, slopes)
        for layer, a, b in zip(self.layers, hidden[2::2], hidden[3::2], strict=True):
            h = torch.add(h, _activate(layer(h), a, b, slopes), out=out_buffer(h))
        if not self.flat:
            return self.last(h) + shift, 0.0
        return self.last(h) + torch.addcmul(shift, gain, x), gain.sum(-1)

    def _first_layer(
        self, z: Tensor, gain: Tensor, shift: Tensor, t: Tensor, slopes: list[Tensor] | None
    ) -> Tensor:
        if not (waves := len(self.frequencies)):
            return _activate(z, gain, shift, slopes)
        # Noise blurs a wave away while 1 - t is near its length; fading it keeps the ODE smooth.
        amplitude = gain[:, :waves] * torch.exp(-((1 - t) * self.frequencies).square() / 32)
        phase = torch.addcmul(shift[:, :waves], z[..., :waves], self.frequencies)
        rest = _activate(z[..., waves:], gain[:, waves:], shift[:, waves:], slopes)
        if slopes is not None:
            slopes[0] = torch.cat([amplitude * self.frequencies * phase.cos(), slopes[0]], -1)
        return torch.cat([amplitude * phase.sin(), rest], -1)


def _activate(z: Tensor, gain: Tensor, shift: Tensor, slopes: list[Tensor] | None) -> Tensor:
    z = torch.addcmul(shift, gain, z, out=out_buffer(z))
    if slopes is None:
        return silu(z, inplace=out_buffer(z) is not None)
    gate = z.sigmoid()
    value = torch.mul(z, gate, out=out_buffer(z))
    slope = torch.lerp(value, z.new_ones(()), gate, out=out_buffer(gate))
    slopes.append(torch.mul(slope, gain, out=out_buffer(slope)))
    return value
