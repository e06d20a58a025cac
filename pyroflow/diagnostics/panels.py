"""The panels of a report's figure, and what all pictures share."""

from collections.abc import Iterable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from scipy import stats

from pyroflow.diagnostics import checks
from pyroflow.diagnostics.arviz_versions import plot_uniformity

BAND: dict[str, Any] = {"color": "0.85", "linewidth": 0}


def row_of_axes(count: int, axes: Any, **options: Any) -> np.ndarray:
    """The caller's axes, or a new figure with so many."""
    if axes is None:
        size = 3.4 * max(count, 1), 3.2
        axes = plt.subplots(1, max(count, 1), figsize=size, layout="constrained", **options)[1]
    elif np.size(axes) != count:
        raise ValueError(f"axes has {np.size(axes)} entries. Pass {count}.")
    return np.ravel(axes)[:count]


def one_axes(ax: Axes | None, size: tuple[float, float] = (5, 4), **options: Any) -> Axes:
    if ax is None:
        _, ax = plt.subplots(figsize=size, layout="constrained", subplot_kw=options)
    return ax


def legend(ax: Axes, handles: list[Any], labels: Iterable[Any]) -> None:
    """matplotlib would read ``$`` as mathematics, and drop a label that starts with ``_``."""
    texts = ax.legend(handles, ["-"] * len(handles), frameon=False, fontsize="small").get_texts()
    for text, label in zip(texts, labels, strict=True):
        text.set(text=str(label), parse_math=False)


def ranks(name: str, values: np.ndarray, ax: Axes) -> None:
    plot_uniformity(_one_a_row(values), ax)
    ax.set(xlabel="rank among the draws (PIT)", ylabel="share below, less the rank")
    ax.set_title(f"Ranks of {name}", parse_math=False)


def coverage(name: str, values: np.ndarray, ax: Axes) -> None:
    plot_uniformity(2 * np.abs(_one_a_row(values) - 0.5), ax)
    ax.set(xlabel="level of the interval", ylabel="share inside, less the level")
    ax.set_title(f"Coverage of {name}", parse_math=False)


def _one_a_row(values: np.ndarray) -> np.ndarray:
    """A random column of each row, since a row's columns are not independent."""
    lots = np.random.default_rng(0).random(values.shape) + np.isnan(values)
    return np.take_along_axis(values, lots.argmin(1)[:, None], 1)[:, 0]


def reliability(name: str, labels: np.ndarray, probabilities: np.ndarray, ax: Axes) -> None:
    confidence, correct = probabilities.max(1), probabilities.argmax(1) == labels
    groups = np.array_split(confidence.argsort(), max(2, min(checks.BINS, len(labels) // 20)))
    stated, found = (np.array([part[g].mean() for g in groups]) for part in (confidence, correct))
    rows = np.array([len(group) for group in groups])
    ends = (stats.binom.ppf(q, rows, stated.clip(0, 1)) / rows for q in (0.005, 0.995))
    ax.fill_between(stated, *ends, **BAND)
    ax.plot(stated, found, "o-")
    ax.set(xlabel="confidence", ylabel="accuracy")
    ax.set_title(f"Reliability of {name}", parse_math=False)


def log_density(values: np.ndarray, ax: Axes) -> None:
    ax.plot(np.linspace(0, 1, len(values)), np.sort(values))
    ax.set(xlabel="share of rows below", ylabel="log density", title="The rows' log densities")
