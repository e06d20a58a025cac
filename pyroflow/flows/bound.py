r"""The bound on the log density that holds for a standard Normal source on the linear path.

With :math:`x_t = t x_1 + (1-t) x_0` and :math:`s^2 = t^2 + (1-t)^2`, the velocity is written as
:math:`v = (2t-1) x / s^2 + (1-t) g(x, t)`, so that :math:`g = 0` is exactly the standard Normal.
"""

from typing import TypeVar

from torch import Tensor

Time = TypeVar("Time", Tensor, float)

SOFTENING = 0.1


def spread(t: Time) -> Time:
    """:math:`s`, the standard deviation of :math:`x_t` when the data are standard Normal."""
    return (t * t + (1 - t) * (1 - t)) ** 0.5


def gain(t: Time) -> Time:
    """g over the network's output. g grows large near t = 1, and the output need not."""
    return 1 / (1 + SOFTENING - t)


def velocity(g: Tensor, x: Tensor, t: Tensor) -> Tensor:
    """:math:`v` from :math:`g`."""
    return (2 * t - 1) / spread(t).square() * x + (1 - t) * g


def excess(g: Tensor, noise: Tensor, data: Tensor, t: Tensor) -> Tensor:
    r"""One draw of what :math:`g(x_t, t)` adds to the standard Normal's :math:`-\log p`.

    .. math:: t (1-t) |g|^2 + 2 t \, g \cdot (t x_0 - (1-t) x_1) / s^2

    It is the CFM loss :math:`|v - (x_1 - x_0)|^2` less its value at :math:`g = 0`, times
    :math:`t / (1-t)`.
    """
    return (t * g * ((1 - t) * g + 2 * (t * noise - (1 - t) * data) / spread(t).square())).sum(-1)
