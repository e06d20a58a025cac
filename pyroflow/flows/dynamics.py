"""What a field does to standardised rows: transport, exact density and the matching bound.

Solves run in y = x / s(t), which equals x at both ends. That integrates the standard Normal's part
of the velocity exactly, and leaves dy/dt = (1 - t) g / s.
"""

import math

import torch
from torch import Tensor

from pyroflow.flows import paths
from pyroflow.flows.solver import Solver
from pyroflow.nn.fields import Field

MIN_TIMES = 64


def transport(field: Field, solver: Solver, noise: Tensor, context: Tensor | None) -> Tensor:
    """Carry ``noise`` ``(n, D)`` along :math:`dx/dt = v` from t = 0 to 1."""
    embedding = field.embed(context)

    def derivative(t: Tensor, y: Tensor) -> Tensor:
        s = paths.spread(t)
        return (1 - t) / s * field(s * y, t.reshape(1, 1), embedding)

    return solver.integrate(derivative, noise, 0.0, 1.0)


def exact_log_prob(field: Field, solver: Solver, data: Tensor, context: Tensor | None) -> Tensor:
    r""":math:`\log p_1(x_1) = \log p_0(x_0) - \int_0^1 \operatorname{div} v \, dt`: ``(n,)``."""
    embedding = field.embed(context)

    def derivative(t: Tensor, state: Tensor) -> Tensor:
        s = paths.spread(t)
        g, trace = field.with_trace(s * state[:, :-1], t.reshape(1, 1), embedding)
        return (1 - t) * torch.cat([g / s, trace[:, None]], 1)

    state = solver.integrate(derivative, torch.nn.functional.pad(data, (0, 1)), 1.0, 0.0)
    return paths.standard_log_prob(state[:, :-1]) + state[:, -1]


def matching_bound(field: Field, data: Tensor, context: Tensor | None) -> Tensor:
    """An unbiased estimate of a lower bound on the log density, with no solve: ``(n,)``.

    The value, and the gradients to ``data`` and ``context``, are the bound's. The field's weights
    get the gradient of the plain CFM loss, which has the same optimum and learns faster.
    """
    rows, dimension = data.shape
    times = math.ceil(MIN_TIMES / max(rows, 1))
    target = data.repeat(times, 1)
    t = paths.stratified_times(len(target), data)
    noise = torch.randn_like(target)
    noise = torch.stack([noise, -noise])  # the pair cancels most of the estimate's variance

    # Gradients turn from the bound's weighting to CFM's at the field's output, and back at its
    # inputs, so one pass serves both.
    odds = t / (1 - t)
    x = _scale_gradient(paths.interpolate(noise, target, t), odds)
    embedding = field.embed(
        None if context is None else _scale_gradient(context.repeat(times, 1), odds)
    )
    g = field(
        x.reshape(-1, dimension),
        t.repeat(2, 1),
        None if embedding is None else torch.cat([embedding, embedding]),
    )
    excess = paths.bound_excess(_scale_gradient(g.view_as(x), 1 / odds), noise, target, t)
    return paths.standard_log_prob(data) - excess.reshape(2 * times, rows).mean(0)


def _scale_gradient(value: Tensor, factor: Tensor) -> Tensor:
    if not value.requires_grad:
        return value
    constant = value.detach()
    return torch.addcmul(constant, value - constant, factor)
