"""Fitted models as ArviZ data."""

import datetime as dt
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import arviz
import numpy as np
import pandas as pd
import xarray

from pyroflow.core.modes import TURN
from pyroflow.diagnostics.arviz_versions import container
from pyroflow.diagnostics.subject import Subject
from pyroflow.diagnostics.subjects import subject_of
from pyroflow.programs.predictive import Sites
from pyroflow.programs.readings import ROW, Site

GROUPS = {
    "posterior",
    "posterior_predictive",
    "predictions",
    "prior",
    "prior_predictive",
    "log_likelihood",
}


def to_arviz(
    fitted: Any,
    X: Any = None,
    y: Any = None,
    *,
    num_samples: int = 200,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    **options: Any,
) -> Any:
    """A fitted model's latents and predictive draws, with the data, in ArviZ's schema.

    The result is an ``InferenceData`` with ArviZ 0.23 and an xarray ``DataTree`` with 1.x. Draw k
    of ``posterior_predictive`` comes from draw k of ``posterior``. So does that of ``predictions``,
    but with each row's own latents redrawn, as for a new row. Only an MCMC run gets a
    ``log_likelihood`` group: PSIS-LOO is invalid for weights that were fitted to the same rows,
    and does not show it.

    Args:
        fitted: An estimator, an object with ``model`` and ``guide``, a pair of functions, or a
            finished ``MCMC``.
        X: The first argument of the model, or without ``y``, data in any form that ``fit`` takes.
            Without it, a program gives its guide's sites, and an MCMC run uses its own arguments.
        y: The targets.
        num_samples: The number of draws; for an MCMC run, of prior draws.
        coords: Labels, by dimension. Dimensions are named after plates, and the one over the rows
            is ``row``, unless it has labels here under its plate's name. A DataFrame's index and
            column names are the default.
        dims: By site, names for its dimensions after ``chain`` and ``draw``.
        **options: A program's ``parallel`` and ``plate``, as for :func:`~pyroflow.log_likelihood`,
            or an autoencoder's ``covariates`` and ``exposure``.
    """
    subject = subject_of(fitted, X, y, options)
    with TURN:  # its draws would change a seeded fit in another thread
        groups = subject.groups(GROUPS, num_samples)
    if not groups.get("posterior"):  # ArviZ's summaries need one, which for this model is a point
        groups["posterior"] = {
            f"{name}_mean": _mean(site) for name, site in _targets(groups).items()
        }
    return as_arviz(subject, groups, coords or {}, dims or {})


def as_arviz(
    subject: Subject,
    groups: dict[str, Sites],
    coords: Mapping[str, Any],
    dims: Mapping[str, Sequence[str]],
) -> Any:
    """``groups`` as ArviZ data, with their observations in a group of their own."""
    observed = {name: site for name, site in _targets(groups).items() if site.observed is not None}
    groups = groups | {"observed_data": observed}
    row = next((name for name in subject.row_plates if name in coords), ROW)
    usual, attrs = subject.labels(), _attributes()
    datasets = {}
    for group, sites in groups.items():
        arrays = {}
        for name, site in sites.items():
            if group == "observed_data":
                values, leading = site.observed, []
            else:
                chains = 1 if group.startswith("prior") else subject.chains
                values, leading = (
                    site.draws.reshape(chains, -1, *site.draws.shape[1:]),
                    ["chain", "draw"],
                )
            given = _given_dims(name, site, dims, group != "log_likelihood")
            names = given or [row if dim == ROW else dim for dim in site.dims]
            labels = {
                new: _labels(
                    new,
                    size,
                    {} if old == row != ROW and size != subject.rows else coords,
                    usual.get(old),
                )
                for new, old, size in zip(
                    leading + names, leading + site.dims, values.shape, strict=True
                )
            }
            if site.observed is not None and np.isnan(site.observed).any():
                values = values.astype(site.observed.dtype)  # or ArviZ would count the gaps
            # netCDF and DataTree read a slash as a path.
            labels = {dim.replace("/", "."): each for dim, each in labels.items()}
            arrays[name.replace("/", ".")] = xarray.DataArray(values, labels, [*labels])
        if group == "log_likelihood":
            arrays = _without_masked(arrays)
        if arrays:
            datasets[group] = xarray.Dataset(_aligned(arrays), attrs=attrs)
    return container(datasets)


def _targets(groups: dict[str, Sites]) -> Sites:
    return groups.get("posterior_predictive") or groups.get("predictions", {})


def _mean(site: Site) -> Site:
    return Site(np.broadcast_to(site.draws.mean(0), site.draws.shape).copy(), site.dims)


def _given_dims(name: str, site: Site, dims: Mapping[str, Sequence[str]], whole: bool) -> list[str]:
    """A log density has only the first of its site's dimensions."""
    given = dims.get(name, ())
    given = [given] if isinstance(given, str) else [*given]
    if given and whole and len(given) != len(site.dims):
        raise ValueError(f"dims has {given} for {name!r}. Pass one name for each of {site.dims}.")
    return given[: len(site.dims)]


def _labels(dim: str, size: int, coords: Mapping[str, Any], usual: Any) -> np.ndarray:
    """In a form that netCDF can hold and ArviZ can select by."""
    if dim in coords:
        index = pd.Index(coords[dim])
        if len(index) != size or not index.is_unique:
            raise ValueError(
                f"coords has {index.nunique()} different labels for {dim!r}. Pass {size}."
            )
    elif usual is not None and len(usual) == size and pd.Index(usual).is_unique:
        index = pd.Index(usual)
    else:
        return np.arange(size)
    if isinstance(index, pd.DatetimeIndex):
        return (index.tz_convert(None) if index.tz else index).to_numpy()
    if isinstance(index.dtype, np.dtype) and index.dtype.kind in "iuf":
        return index.to_numpy()
    return np.array([str(label) for label in index])


def _aligned(arrays: dict[str, Any]) -> dict[str, Any]:
    """xarray would pad the shorter with NaN."""
    sizes: dict[str, int] = {}
    for name, array in arrays.items():
        for dim, size in array.sizes.items():
            if sizes.setdefault(dim, size) != size:
                raise ValueError(
                    f"{name!r} has {size} entries along {dim!r}, and another site {sizes[dim]}. "
                    "Give them different dims."
                )
    return arrays


def _without_masked(arrays: dict[str, Any]) -> dict[str, Any]:
    """PSIS-LOO would count a masked entry as one that is predicted perfectly."""
    kept = {}
    for name, array in arrays.items():
        present = array.notnull().any(("chain", "draw")).to_numpy()
        if present.all():
            kept[name] = array
        elif present.any() and present.ndim == 1:
            array = array[..., present]
            kept[name] = (
                array if len(arrays) == 1 else array.rename({array.dims[-1]: f"{name}_unmasked"})
            )
        elif present.any():
            labels = {dim: array[dim] for dim in ("chain", "draw")} | {
                f"{name}_unmasked": np.flatnonzero(present)
            }
            kept[name] = xarray.DataArray(array.to_numpy()[:, :, present], labels, [*labels])
    return kept


def _attributes() -> dict[str, str]:
    return {
        "created_at": dt.datetime.now(dt.UTC).isoformat(),
        "arviz_version": arviz.__version__,
        "inference_library": "pyro",
        "inference_library_version": version("pyro-ppl"),
    }
