"""The interface of a flow's network, and the traces that autograd gives any network."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


class Field(nn.Module):
    """Base of a flow's network. Write :meth:`forward`; the trace then comes from autograd.

    Rows must not interact, so use no batch normalisation. Start the output at zero, so that the
    flow starts as its source.

    Attributes:
        closed_form: Whether :meth:`with_trace` costs the same in any dimension.
    """

    closed_form = False

    def embed(self, context: Tensor | None) -> Tensor | None:
        """The work on the context ``(n, C)`` that does not depend on x or t: once per solve."""
        return context

    def forward(self, x: Tensor, t: Tensor, embedding: Tensor | None) -> Tensor:
        """Map standardised x ``(n, *shape)`` at times t ``(n, 1)`` to ``(n, *shape)``.

        On a curved space, x is ``(n, space.num_inputs)`` and the result ``(n, space.num_fields)``.
        """
        raise NotImplementedError

    def stacked(self, x: Tensor, t: Tensor, embedding: Tensor | None) -> Tensor:
        """:meth:`forward` on ``(k, n, ...)``: k points for each row of t and the embedding."""
        embeddings = None if embedding is None else torch.cat([embedding] * len(x))
        return self(x.flatten(0, 1), torch.cat([t] * len(x)), embeddings).unflatten(0, x.shape[:2])

    def units_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """``shape``, with 1 along any axis whose entries should be standardised together."""
        return shape

    def with_trace(
        self, x: Tensor, t: Tensor, embedding: Tensor | None, directions: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output, and the trace ``(n,)`` of its Jacobian in x.

        With ``directions`` ``(n, outputs, inputs)``, each output is differentiated along its own.
        """
        size = x.shape[1:].numel() if directions is None else directions.shape[1]
        return self._quadratic_forms(x, t, embedding, directions, torch.eye(size).to(x)[:, None])

    def with_probe(
        self,
        x: Tensor,
        t: Tensor,
        embedding: Tensor | None,
        directions: Tensor | None,
        probe: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The same with Hutchinson's estimate of the trace, from signs ``(n, outputs)``."""
        return self._quadratic_forms(x, t, embedding, directions, [probe])

    def _quadratic_forms(
        self,
        x: Tensor,
        t: Tensor,
        embedding: Tensor | None,
        directions: Tensor | None,
        probes: Iterable[Tensor],
    ) -> tuple[Tensor, Tensor]:
        differentiable = torch.is_grad_enabled()
        # Tensors made under inference_mode cannot enter a graph, but their clones can.
        with torch.inference_mode(False), torch.enable_grad():
            x = x.clone().requires_grad_()
            output = self(x, t.clone(), None if embedding is None else embedding.clone())
        trace = x.new_zeros(len(x))
        for probe in probes if output.requires_grad else ():
            with torch.inference_mode(False):
                probe = probe.expand(len(x), -1).clone()
                (pulled,) = torch.autograd.grad(
                    output,
                    x,
                    probe.view(output.shape),
                    retain_graph=True,
                    create_graph=differentiable,
                    materialize_grads=True,
                )
            along = probe if directions is None else (probe[:, None] @ directions)[:, 0]
            trace = trace + (pulled.reshape(along.shape) * along).sum(-1)
        return output if differentiable else output.detach(), trace


def clock(t: Tensor) -> Tensor:
    """Features of time, ``(n, 1)`` to ``(n, 6)``; one row if all share a time, as in a solve."""
    t = t[:1] if t.stride(0) == 0 else t
    waves = torch.cos(t * torch.linspace(torch.pi, 4 * torch.pi, 4, dtype=t.dtype, device=t.device))
    # Fine detail forms as t nears 1, so time enters on a log scale there too.
    return torch.cat([t, (1.01 - t).log() / 2, waves], -1)
