r"""The linear path from noise at t = 0 to data at t = 1, and the bound that trains on it.

With :math:`x_t = t x_1 + (1-t) x_0` and :math:`s^2 = t^2 + (1-t)^2`, the velocity is written as
:math:`v = (2t-1) x / s^2 + (1-t) g(x, t)`, so that :math:`g = 0` is exactly the standard Normal.
"""

import math

import torch
from torch import Tensor


def interpolate(noise: Tensor, data: Tensor, t: Tensor) -> Tensor:
    """The point :math:`x_t`; its conditional velocity is ``data - noise``."""
    return torch.lerp(noise, data, t)


def velocity(g: Tensor, x: Tensor, t: Tensor) -> Tensor:
    """:math:`v` from :math:`g`."""
    return (2 * t - 1) / _variance(t) * x + (1 - t) * g


def spread(t: Tensor) -> Tensor:
    """:math:`s`, the standard deviation of :math:`x_t` when the data are standard Normal."""
    return _variance(t).sqrt()


def standard_log_prob(x: Tensor) -> Tensor:
    r""":math:`\log N(x; 0, I)`: ``(..., D)`` to ``(...)``."""
    return -0.5 * (x.square().sum(-1) + x.shape[-1] * math.log(2 * math.pi))


def bound_excess(g: Tensor, noise: Tensor, data: Tensor, t: Tensor) -> Tensor:
    r"""One draw of what :math:`g(x_t, t)` adds to the standard Normal's :math:`-\log p`.

    .. math:: t (1-t) |g|^2 + 2 t \, g \cdot (t x_0 - (1-t) x_1) / s^2

    It is the CFM loss :math:`|v - (x_1 - x_0)|^2` less its value at :math:`g = 0`, times
    :math:`t / (1-t)`.
    """
    return (t * g * ((1 - t) * g + 2 * (t * noise - (1 - t) * data) / _variance(t))).sum(-1)


def stratified_times(count: int, like: Tensor) -> Tensor:
    """One time in each of ``count`` equal parts of (0, 1), shuffled: ``(count, 1)``."""
    strata = torch.randperm(count, device=like.device)[:, None]
    t = (strata + torch.rand(count, 1, dtype=like.dtype, device=like.device)) / count
    return t.clamp(1e-6, 1 - 1e-6)


def _variance(t: Tensor) -> Tensor:
    return t.square() + (1 - t).square()
