"""Refusing to give a noisy log density to an algorithm that it would silently bias."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

from pyroflow.core.scopes import setting

# These exponentiate log densities, which turns an estimate's noise into a reward.
_WEIGHTING = (
    "pyro.infer.importance",
    "pyro.infer.mcmc",
    "pyro.infer.predictive",
    "pyro.infer.renyi_elbo",
    "pyro.infer.resampler",
    "pyro.infer.rws",
    "pyro.infer.smcfilter",
    "pyro.infer.trace_tail_adaptive_elbo",
    "pyro.infer.tracetmc_elbo",
)
_ALGORITHM: ContextVar[str | None] = ContextVar("algorithm", default=None)


@contextmanager
def weighting(algorithm: str) -> Iterator[None]:
    """Inside, ``algorithm`` exponentiates log densities. With an empty name, nothing does."""
    with setting(_ALGORITHM, algorithm):
        yield


def refuse_importance_weighting(cause: str, remedy: str) -> None:
    """Raise if the caller is importance sampling or MCMC."""
    if (algorithm := _ALGORITHM.get()) is None:
        modules = (frame.f_globals.get("__name__", "") for frame in _callers())
        algorithm = next((module for module in modules if module.startswith(_WEIGHTING)), "")
    if algorithm:
        raise RuntimeError(
            f"{cause} makes the log density noisy, which is sound in an ELBO but not in "
            f"{algorithm}. {remedy}"
        )


def is_scoring_guide() -> bool:
    """Whether an ELBO is asking, for a site of its guide."""
    return any(frame.f_code.co_name == "compute_score_parts" for frame in _callers())


def _callers() -> Iterator[FrameType]:
    # Pyro's objectives all trace a model in the same way; only the call stack tells them apart.
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
