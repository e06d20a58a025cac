"""The panels of a report's figure, and what all pictures share."""

from collections.abc import Iterable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from scipy import stats

from pyroflow.diagnostics import checks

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


def coverage(name: str, ranks: np.ndarray, ax: Axes) -> None:
    levels, rows = np.linspace(0, 1, 41), len(ranks)
    ax.fill_between(
        levels, *(stats.binom.ppf(q, rows, levels) / rows for q in (0.005, 0.995)), **BAND
    )
    ax.plot(levels, [checks.coverage(ranks.reshape(-1, 1), level)[0] for level in levels])
    ax.set(xlabel="level of the interval", ylabel="share of values inside")
    ax.set_title(f"Coverage of {name}", parse_math=False)


def histogram(name: str, ranks: np.ndarray, ax: Axes) -> None:
    share = 1 / checks.BINS
    ax.axhspan(*stats.binom.ppf([0.005, 0.995], len(ranks), share) / len(ranks) / share, **BAND)
    ax.hist(
        ranks[~np.isnan(ranks)],
        checks.BINS,
        range=(0, 1),
        density=True,
        histtype="step",
        linewidth=2,
    )
    ax.set(xlabel="rank among the draws (PIT)", ylabel="density", xlim=(0, 1))
    ax.set_title(f"Ranks of {name}", parse_math=False)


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
