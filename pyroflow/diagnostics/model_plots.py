"""Pictures of fitted models: predictions, the embedding, the DAG and training curves."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.offsetbox import AnnotationBbox, OffsetImage
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from sklearn.manifold import TSNE
from sklearn.pipeline import Pipeline
from torch import Tensor

from pyroflow.diagnostics.panels import legend, one_axes, row_of_axes
from pyroflow.processes.fpvae import FPVAE
from pyroflow.processes.process import ReferenceProcess

MAX_POINTS = 2000
MAX_LEGEND = 12


def plot_regression(models: Mapping[str, Any], x: Any, y: Any, axes: Any = None) -> Any:
    """Draw each model's mean and two standard deviations over one input, with the data.

    Args:
        models: By name: an FNP program, or a scikit-learn regressor. One whose ``predict`` has no
            ``return_std`` gets only a line.
        x: The training inputs, ``(n,)`` or ``(n, 1)``. The picture reaches past them.
        y: Their targets.
        axes: One for each model; a new figure by default.
    """
    values, targets = np.asarray(x, dtype=float), np.asarray(y, dtype=float).ravel()
    if values.size != len(values) or len(values) != len(targets):
        raise ValueError(f"x has shape {values.shape}. Pass one number for each of y's rows.")
    low, high, reach = values.min(), values.max(), np.ptp(targets)
    grid: Any = np.linspace(low - (high - low) / 2, high + (high - low) / 2, 300)
    inputs = pd.DataFrame(grid, columns=x.columns) if hasattr(x, "columns") else grid[:, None]
    axes = row_of_axes(len(models), axes, sharey=True)
    for (name, model), ax in zip(models.items(), axes, strict=True):
        mean, std = (np.ravel(part) for part in _mean_and_std(model, inputs))
        ax.fill_between(grid, mean - 2 * std, mean + 2 * std, alpha=0.25, linewidth=0)
        ax.plot(grid, mean)
        ax.scatter(values, targets, s=8, color="black", zorder=3)
        ax.set(xlim=grid[[0, -1]], ylim=(targets.min() - reach, targets.max() + reach))
        ax.set_title(str(name), parse_math=False)
    return axes


@torch.no_grad()
def plot_embedding(
    fitted: Any, X: Any, labels: Any = None, ax: Axes | None = None, **options: Any
) -> Axes:
    """Draw where an FNP, an FP-VAE or one of their estimators puts up to 2,000 rows.

    More than two dimensions are laid out by t-SNE, which keeps neighbours but not distances.
    ``labels`` colour the points, and ``options`` are the rows' ``covariates`` and ``exposure``.
    """
    if hasattr(fitted, "transform"):
        points = np.asarray(fitted.transform(X, **options))
    elif isinstance(fitted, FPVAE):
        points = fitted.codes(fitted.conform(X, **options)).loc.numpy(force=True)
    elif hasattr(fitted, "embed") or hasattr(fitted := getattr(fitted, "process", fitted), "embed"):
        points = torch.as_tensor(fitted.embed(X)).numpy(force=True)
    else:
        raise TypeError(f"A {type(fitted).__name__} has no embedding. Pass an FNP or an FP-VAE.")
    shown = np.linspace(0, len(points) - 1, min(len(points), MAX_POINTS)).astype(int)
    ax = one_axes(ax)
    _scatter(ax, _flattened(points[shown]), _checked(labels, len(points))[shown], 10)
    return ax


@torch.no_grad()
def plot_dag(
    program: Any, labels: Any = None, images: Tensor | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the DAG over the references of an ``FNP`` or ``FPVAE``, from the means of u.

    Arrows run from parent to child, and those with a probability under 0.5 are dropped.

    Args:
        program: The fitted program.
        labels: One for each reference, to colour it.
        images: ``(references, height, width)``, to draw in the place of points.
        ax: Where to draw; a new figure by default.
    """
    process = getattr(program, "process", program)
    if not isinstance(process, ReferenceProcess):
        raise TypeError(
            f"A {type(program).__name__} has no fixed DAG: only the programs pf.FNP and pf.FPVAE "
            "do. For others, use plot_embedding."
        )
    if (count := process.reference.count) > MAX_POINTS:
        raise ValueError(f"There are {count} references. At most {MAX_POINTS} can be drawn.")
    u, probabilities = process.mean_dag()
    points, ax = _spaced(_flattened(u.numpy(force=True))), one_axes(ax, (7, 6))
    child, parent = (probabilities >= 0.5).nonzero().T.numpy(force=True)
    arrows: dict[str, Any] = {
        "angles": "xy",
        "scale_units": "xy",
        "scale": 1,
        "width": 0.0015,
        "headwidth": 7,
    }
    if len(child):
        ax.quiver(*points[parent].T, *(points[child] - points[parent]).T, color="0.6", **arrows)
    _scatter(ax, points, _checked(labels, count), 25 if images is None else 0)
    size = 130 / math.sqrt(count)  # in points
    for point, image in zip(points, images, strict=True) if images is not None else ():
        picture = OffsetImage(image.numpy(force=True), zoom=size / len(image), cmap="gray_r")
        ax.add_artist(AnnotationBbox(picture, point, frameon=False))
    return ax


def plot_history(history: Any, ax: Axes | None = None) -> Axes:
    """Draw the training curves of :func:`~pyroflow.fit`'s result, or of an estimator."""
    history, ax = getattr(history, "history_", history), one_axes(ax, (5, 3.2))
    epochs, checked = np.arange(1, len(history.loss) + 1), history.validation_loss
    ax.plot(epochs, history.loss, label="training loss")
    if checked:
        ax.plot(list(checked), list(checked.values()), ".-", label="validation loss")
    ax.axvline(history.best_epoch, color="0.5", linestyle=":", label="weights kept")
    later = [*history.loss[len(epochs) // 20 :], *list(checked.values())[len(checked) // 20 :]]
    if margin := np.ptp(later) / 10:  # the first losses would flatten all the rest
        ax.set_ylim(min(later) - margin, max(later) + margin)
    ax.set(xlabel="epoch", ylabel="loss for each row")
    ax.legend(frameon=False, fontsize="small")
    return ax


def _mean_and_std(model: Any, inputs: Any) -> tuple[Any, Any]:
    if isinstance(model, torch.nn.Module):
        predictive = model.predict(inputs)  # type: ignore[operator]
        return predictive.mean.numpy(force=True), predictive.stddev.numpy(force=True)
    last = model[-1] if isinstance(model, Pipeline) else model
    if "return_std" in inspect.signature(last.predict).parameters:
        return model.predict(inputs, return_std=True)
    return model.predict(inputs), 0.0


def _flattened(points: np.ndarray) -> np.ndarray:
    if points.shape[1] <= 2 or len(points) < 3:
        return np.pad(points, ((0, 0), (0, 1)))[:, :2]
    return TSNE(perplexity=min(30, (len(points) - 1) / 3), random_state=0).fit_transform(points)


def _spaced(points: np.ndarray) -> np.ndarray:
    """Each point in a cell of its own, as near as can be, so that none hides another."""
    side = math.ceil(2.2 * math.sqrt(len(points)))
    cells = np.indices((side, side)).reshape(2, -1).T
    scaled = (points - points.min(0)) / np.ptp(points, axis=0).clip(1e-12) * (side - 1)
    return cells[linear_sum_assignment(cdist(scaled, cells, "sqeuclidean"))[1]]


def _checked(labels: Any, count: int) -> np.ndarray:
    labels = np.full(count, "") if labels is None else np.asarray(labels)
    if labels.shape != (count,):
        raise ValueError(f"labels has shape {labels.shape}. Pass one for each of {count} points.")
    return labels


def _scatter(ax: Axes, points: np.ndarray, labels: np.ndarray, size: float) -> None:
    x, y = points.T
    codes, names = pd.factorize(labels, sort=labels.dtype != object, use_na_sentinel=False)
    if len(names) > MAX_LEGEND:
        numeric = labels.dtype.kind in "iuf"
        dots = ax.scatter(x, y, s=size, c=labels if numeric else codes)
        if numeric:
            ax.figure.colorbar(dots, ax=ax)
    else:
        handles = [ax.scatter(x[codes == k], y[codes == k], s=size) for k in range(len(names))]
        if len(names) > 1:
            legend(ax, handles, names)
    ax.set(xticks=[], yticks=[])
