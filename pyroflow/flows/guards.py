"""Refusing to give a noisy log density to an algorithm that it would silently bias."""

import inspect
from collections.abc import Iterator
from types import FrameType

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
    "pyroflow.inference.amortized",
)


def refuse_importance_weighting(cause: str, remedy: str) -> None:
    """Raise if the caller is importance sampling or MCMC."""
    for frame in _callers():
        if frame.f_globals.get("__name__") == "pyroflow.training.run":
            return
        if (module := frame.f_globals.get("__name__", "")).startswith(_WEIGHTING):
            raise RuntimeError(
                f"{cause} makes the log density noisy, which is sound in an ELBO but not in "
                f"{module}. {remedy}"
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
