"""What differs between ArviZ 0.23 and 1.x. Each takes the other's calls, and makes nonsense."""

from typing import Any

import arviz
import numpy as np
import xarray
from matplotlib.axes import Axes

IS_LEGACY = arviz.__version__.startswith("0.")
CONFIDENCE = 0.99


def container(datasets: dict[str, Any]) -> Any:
    """An ``InferenceData`` or a ``DataTree`` with these groups."""
    return arviz.InferenceData(**datasets) if IS_LEGACY else xarray.DataTree.from_dict(datasets)


def dataset(data: Any, group: str) -> Any:
    """One group, as an xarray ``Dataset``."""
    return data[group] if IS_LEGACY else data[group].to_dataset()


def plot_uniformity(values: np.ndarray, ax: Axes) -> None:
    """The ECDF of ``values`` less the uniform one, with ArviZ's test of the difference."""
    if IS_LEGACY:
        arviz.plot_ecdf(
            values.copy(),
            eval_points=np.linspace(0, 1, 51),
            cdf=lambda points: points,
            difference=True,
            confidence_bands="optimized",
            ci_prob=CONFIDENCE,
            ax=ax,
            show=False,
            backend="matplotlib",
        )
        return
    pit = xarray.Dataset({"pit": ("row", values)})
    places = xarray.DataTree(xarray.Dataset({"plot": np.array(ax, object)}))
    arviz.plot_ecdf_pit(
        xarray.DataTree.from_dict({"ranks": pit}),
        group="ranks",
        sample_dims="row",
        envelope_prob=CONFIDENCE,
        plot_collection=arviz.PlotCollection(pit, places, backend="matplotlib"),
        visuals={"title": False},
    )
