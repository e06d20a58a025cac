"""What takes the place of a flow's log density in training, on flat, standardised rows."""

import math

import torch
from torch import Tensor

from pyroflow.flows import bound
from pyroflow.flows.flow import Flow
from pyroflow.flows.sources import Source

TIMES = 64  # a site with fewer rows repeats them, and one with more shares these among its rows
_INSIDE = 1e-6, 1 - 1e-6


def matching_bound(flow: Flow, data: Tensor, context: Tensor | None) -> Tensor:
    """An unbiased estimate of a lower bound on the log density: ``(n,)``.

    The value, and the gradients to ``data`` and ``context``, are the bound's. The flow's weights
    get the gradient of the plain CFM loss, which has the same optimum and learns faster.
    """
    target, t, importance, distinct = _repeat_over_times(flow, data)
    noise = torch.randn_like(target)
    noise = torch.stack([noise, -noise])  # the pair cancels most of the estimate's variance

    # Gradients turn from the bound's weighting to CFM's at the field's output, and back at its
    # inputs, so one pass serves both.
    odds = importance * t / (1 - t)
    x = _scale_gradient(torch.lerp(noise, target, t), odds)
    if context is not None and context.requires_grad:
        context = _scale_gradient(_tile(context, len(t)), odds.view(-1, *[1] * (context.dim() - 1)))
    output = _output(flow, x, distinct, context)
    g = bound.gain(t) * _scale_gradient(output, 1 / odds)
    excess = importance[:, 0] * bound.excess(g, noise, target, t)
    return flow.source.log_prob(data) - excess.reshape(-1, len(data)).mean(0)


def negative_cfm_loss(flow: Flow, data: Tensor, context: Tensor | None) -> Tensor:
    r""":math:`-|v(x_t, t) - \dot x_t|^2`, which is no log density: ``(n,)``."""
    target, t, _, distinct = _repeat_over_times(flow, data)
    noise, space = flow.source.sample(len(target)), flow.space
    if flow.coupling is not None:
        noise = noise[flow.coupling(space.inputs(noise), space.inputs(target))]
    # As in the bound, a mirrored pair cancels much of the noise.
    mirrored = type(flow.source) is Source and flow.coupling is None
    noise = torch.stack([noise, space.mirror(noise, target)] if mirrored else [noise])
    x, wanted = flow.path.point(space, noise, target.expand_as(noise), t)
    velocity = space.velocity(x, _output(flow, x, distinct, context))
    return -(velocity - wanted).square().sum(-1).reshape(-1, len(data)).mean(0)


def _repeat_over_times(flow: Flow, data: Tensor) -> tuple[Tensor, ...]:
    """The rows, each one's time and 1 / p(t), and the distinct times, which rows take in turn."""
    rows = len(data) * (flow.times or math.ceil(TIMES / len(data)))
    shares = 1 if flow.times or flow.context_shape is not None else min(rows // TIMES, 8)
    count = math.ceil(rows / shares)
    if flow.time_distribution is None:  # one time in each of `count` equal parts of (0, 1)
        strata = torch.randperm(count, device=data.device)
        t = (strata + torch.rand(count, dtype=data.dtype, device=data.device)) / count
        t, importance = t.clamp(*_INSIDE), torch.ones_like(t)
    else:
        t = flow.time_distribution.sample((count,)).clamp(*_INSIDE)
        importance = (-flow.time_distribution.log_prob(t)).exp()
    t, importance = t.to(data)[:, None], importance.to(data)[:, None]
    return _tile(data, rows), *(_tile(part, shares * count)[:rows] for part in (t, importance)), t


def _output(flow: Flow, x: Tensor, times: Tensor, context: Tensor | None) -> Tensor:
    """The network at ``(k, n, size)``. Its work on t is done once for each time."""
    (points, rows, size), embedding = x.shape, flow.embed(context)
    if len(times) == rows:
        return flow.dynamics.output(x, times, None if embedding is None else _tile(embedding, rows))
    filled = torch.cat([x, x[:, : -rows % len(times)]], 1).view(-1, len(times), size)
    return (
        flow.dynamics.output(filled, times, embedding)
        .unflatten(0, (points, -1))
        .flatten(1, 2)[:, :rows]
    )


def _tile(value: Tensor, rows: int) -> Tensor:
    return value if len(value) == rows else torch.cat([value] * (rows // len(value)))


def _scale_gradient(value: Tensor, factor: Tensor) -> Tensor:
    if not value.requires_grad:
        return value
    constant = value.detach()
    return torch.addcmul(constant, value - constant, factor)
