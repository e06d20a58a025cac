"""Fitted programs as ArviZ data."""

from typing import Any

from pyroflow.inference.predictive import replicate
from pyroflow.rows import Rows


def to_arviz(
    fitted: Any,
    X: Rows,
    y: Rows | None = None,
    *,
    num_samples: int = 200,
    parallel: bool | None = None,
) -> Any:
    """The posterior predictive and observed data of a program, for ArviZ's predictive checks.

    The result is an ``InferenceData`` with ArviZ 0.23 and an xarray ``DataTree`` with 1.x. Its
    dimensions are ``chain`` (one), ``draw`` and ``row``. It has no ``log_likelihood`` group:
    PSIS-LOO is invalid for weights that were fitted to the same rows, and does not show it.

    Args:
        fitted: An object with ``model`` and ``guide``, or a pair of functions.
        X: The model's first argument, or without ``y``, data in any form that ``fit`` takes.
            Held-out rows make the stricter check.
        y: The model's second argument.
        num_samples: The number of predictive draws.
        parallel: As for :func:`~pyroflow.log_likelihood`.
    """
    import arviz

    sites = replicate(fitted, X if y is None else (X, y), num_samples, parallel)
    groups = {
        "posterior_predictive": {
            n: site.draws[None].numpy(force=True) for n, site in sites.items()
        },
        "observed_data": {n: site.observed.numpy(force=True) for n, site in sites.items()},
    }
    dims = {
        name: ["row", *(f"{name}_dim_{k}" for k in range(site.observed.dim() - 1))]
        for name, site in sites.items()
    }
    # 0.23 accepts the call of 1.x and builds nonsense, so only the version can decide.
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**groups, dims=dims)
    return arviz.from_dict(groups, dims=dims)
