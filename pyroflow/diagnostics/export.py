"""Fitted models as ArviZ data."""

from typing import Any

import arviz
import numpy as np
import pandas as pd
import xarray
from pyro.infer import MCMC

from pyroflow.diagnostics.chains import ChainProgram, chain_groups
from pyroflow.diagnostics.subjects import Subject
from pyroflow.inference.predictive import ROW, Site


def to_arviz(
    fitted: Any, X: Any = None, y: Any = None, *, num_samples: int = 200, **options: Any
) -> Any:
    """A fitted model's latents and predictive draws, with the data, for ArviZ.

    The result is an ``InferenceData`` with ArviZ 0.23 and an xarray ``DataTree`` with 1.x.
    Dimensions are named after plates, and the one over the rows is ``row``. A DataFrame's index
    and column names become coordinates. Only an MCMC run gets a ``log_likelihood`` group:
    PSIS-LOO is invalid for weights that were fitted to the same rows, and does not show it.

    Args:
        fitted: An estimator, an object with ``model`` and ``guide``, a pair of functions, or a
            finished ``MCMC``.
        X: The first argument of the model, or without ``y``, data in any form that ``fit`` takes.
            Held-out rows make the stricter check. An MCMC run defaults to its own arguments.
        y: The targets.
        num_samples: The number of draws; for an MCMC run, of prior draws.
        **options: A program's ``parallel``, as for :func:`~pyroflow.log_likelihood`, or an
            autoencoder's ``covariates`` and ``exposure``.
    """
    if isinstance(fitted, MCMC):
        groups, chains = chain_groups(fitted, num_samples), fitted.num_chains
        if X is not None:
            program = ChainProgram(fitted, X if y is None else (X, y), in_order=True)
            groups |= {"prior_predictive": {}, "log_likelihood": {}}
            groups["posterior_predictive"] = Subject.of(program, X, y).replicates(program.count)
    else:
        subject, chains = Subject.of(fitted, X, y, **options), 1
        groups = {"posterior_predictive": subject.replicates(num_samples)}
        groups |= subject.latent_groups(num_samples)
    arrays = {
        group: {
            name: site.draws.reshape(1 if "prior" in group else chains, -1, *site.draws.shape[1:])
            for name, site in sites.items()
        }
        for group, sites in groups.items()
        if sites
    }
    observed = groups.get("posterior_predictive", {})
    if observed:
        arrays["observed_data"] = {name: site.observed for name, site in observed.items()}
    coords = _coordinates(fitted, X, y, observed)
    datasets = {
        group: _dataset(values, groups.get(group, observed), coords)
        for group, values in arrays.items()
    }
    # Each version builds its own container, and 0.23 turns the call of 1.x into nonsense.
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)
    return xarray.DataTree.from_dict(datasets)


def _dataset(values: dict[str, np.ndarray], sites: dict[str, Site], coords: dict[str, Any]) -> Any:
    variables = {}
    for name, array in values.items():
        dims = sites[name].dims
        variables[name] = ["chain", "draw"][: array.ndim - len(dims)] + dims, array
    dataset = xarray.Dataset(variables)
    labels = {dim: coords.get(str(dim), ()) for dim in dataset.sizes}
    sizes = dataset.sizes.items()
    return dataset.assign_coords(
        {d: labels[d] if len(labels[d]) == n else range(n) for d, n in sizes}
    )


def _coordinates(fitted: Any, X: Any, y: Any, observed: dict[str, Site]) -> dict[str, np.ndarray]:
    coords, target = {}, X if y is None else y
    for table in target, X:
        if isinstance(table, pd.DataFrame | pd.Series):
            coords[ROW] = _storable(table.index)
    names = getattr(fitted, "columns_" if y is None else "target_names_", None)
    if isinstance(target, pd.DataFrame):
        for site in observed.values():
            if len(site.dims) == 2:
                coords[site.dims[1]] = _storable(pd.Index(names or target.columns))
    return coords


def _storable(index: pd.Index) -> np.ndarray:
    """Labels in a form that netCDF can hold."""
    if isinstance(index, pd.DatetimeIndex):
        return (index.tz_convert(None) if index.tz else index).to_numpy()
    if isinstance(index.dtype, np.dtype) and index.dtype.kind in "iuf":
        return index.to_numpy()
    return np.array([str(label) for label in index])
