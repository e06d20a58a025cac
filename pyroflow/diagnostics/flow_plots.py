"""Pictures of a flow: its field, its paths and its density."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from pyroflow.core.modes import forked
from pyroflow.diagnostics.panels import one_axes, row_of_axes
from pyroflow.flows.distribution import FlowDistribution
from pyroflow.flows.flow import Flow
from pyroflow.geometry.compact import Sphere, Torus
from pyroflow.geometry.manifold import Euclidean

_STEP = 0.02


@torch.no_grad()
def plot_field(flow: Any, t: float = 0.5, ax: Axes | None = None) -> Axes:
    """Draw the velocity at time ``t`` of a flow in the plane, or of ``flow(one_context)``."""
    d, ax = _flat(flow, 2), one_axes(ax, (4, 4))
    start = min(t, 1 - _STEP)
    points = _grid(*_extent(d.at(t)), count=18).to(d.flow.units.loc)
    velocity = (d.transport(points, start, start + _STEP) - points) / _STEP
    ax.quiver(*points.flatten(0, 1).T.cpu(), *velocity.flatten(0, 1).T.cpu(), angles="xy")
    ax.set_title(f"velocity at t = {t:g}")
    return ax


@torch.no_grad()
def plot_paths(flow: Any, count: int = 150, ax: Axes | None = None) -> Axes:
    """Draw ``count`` paths from noise to data: in the plane, or for one dimension against time."""
    d, ax, times = _flat(flow, 1, 2), one_axes(ax, (4, 4)), torch.linspace(0, 1, 21)
    with forked(0):
        paths = d.trajectory(times.tolist(), (count,)).reshape(len(times), count, -1).cpu()
    if paths.shape[-1] == 1:
        paths = torch.cat([times[:, None, None].expand_as(paths), paths], -1)
        ax.set_xlabel("t")
    ax.plot(paths[..., 0], paths[..., 1], color="0.7", linewidth=0.5, zorder=1)
    ax.scatter(paths[0, :, 0], paths[0, :, 1], s=6, color="0.3", label="t = 0")
    ax.scatter(paths[-1, :, 0], paths[-1, :, 1], s=6, color="tab:red", label="t = 1")
    ax.legend(frameon=False, fontsize="small")
    return ax


@torch.no_grad()
def plot_density(flow: Any, ax: Axes | None = None, *, resolution: int = 70) -> Axes:
    """Draw a density on a line, the plane, ``Sphere(2)`` or ``Torus(2)``.

    Args:
        flow: A ``Flow``, ``flow(context)`` for one row, or a fitted ``FlowDensity``.
        ax: Where to draw. A sphere defaults to a Mollweide map, in longitude and latitude.
        resolution: Grid points along each axis.
    """
    if is_estimator := hasattr(flow, "score_samples"):
        space, d = flow.density_.flow.space, flow
    else:
        space = (d := _distribution(flow)).flow.space
    sphere = isinstance(space, Sphere) and space.size == 3
    if not (sphere or (isinstance(space, Euclidean | Torus) and space.size <= 2)):
        raise ValueError(f"A density on {space!r} cannot be drawn. Plot samples of it.")
    extents = [(-math.pi, math.pi)] * space.size if isinstance(space, Torus) else None
    if sphere:
        extents = [(-math.pi, math.pi), (-math.pi / 2, math.pi / 2)]
    grid = points = _grid(*(extents or _extent(d)), count=resolution)
    if sphere:
        longitude, latitude = grid.unbind(-1)
        ring = torch.stack([longitude.cos(), longitude.sin()], -1) * latitude.cos()[..., None]
        points = torch.cat([ring, latitude.sin()[..., None]], -1)
    points = points.reshape(-1, space.size)
    if is_estimator:
        log_density = flow.log_density(points.double())
    else:
        log_density = d.log_prob(points.view(-1, *space.shape).to(d.flow.units.loc))
    density = log_density.exp().view(grid.shape[:-1]).cpu()
    ax = one_axes(ax, (6, 3.4), projection="mollweide") if sphere else one_axes(ax, (4, 4))
    if space.size == 1:
        ax.plot(grid[:, 0], density)
    else:
        ax.pcolormesh(*grid.unbind(-1), density, cmap="Blues", shading="gouraud", vmin=0)
    return ax


def plot_densities(flow: Any, times: Sequence[float] = (0, 0.5, 0.8, 1), axes: Any = None) -> Any:
    """Draw :func:`plot_density` at each of ``times``, on a row of axes."""
    d, axes = _distribution(flow), row_of_axes(len(times), axes)
    for t, ax in zip(times, axes, strict=True):
        plot_density(d.at(t), ax).set_title(f"t = {t:g}")
    return axes


def _distribution(flow: Any) -> FlowDistribution:
    d = flow() if isinstance(flow, Flow) else flow
    if not isinstance(d, FlowDistribution):
        raise TypeError(
            f"flow is a {type(d).__name__}. Pass a Flow or flow(context); with support=, the "
            "base_dist of that."
        )
    if d.batch_shape:
        raise ValueError(f"flow has batch shape {tuple(d.batch_shape)}. Give it one context.")
    return d


def _flat(flow: Any, *sizes: int) -> FlowDistribution:
    space = (d := _distribution(flow)).flow.space
    if not isinstance(space, Euclidean) or space.size not in sizes:
        raise ValueError(f"The flow is on {space!r}. This picture needs {sizes} flat dimensions.")
    return d


def _extent(source: Any) -> list[tuple[float, float]]:
    """For each dimension, a range that holds nearly all draws."""
    with forked(0):
        draws = source.sample(500, 0) if hasattr(source, "score_samples") else source.sample((500,))
    low, high = np.quantile(torch.as_tensor(draws).reshape(500, -1).cpu(), [0.004, 0.996], axis=0)
    return list(zip(low - (high - low) / 10, high + (high - low) / 10, strict=True))


def _grid(*extents: tuple[float, float], count: int) -> Tensor:
    axes = (torch.linspace(*ends, count, dtype=torch.float64) for ends in extents)
    return torch.stack(torch.meshgrid(*axes, indexing="xy"), -1)
