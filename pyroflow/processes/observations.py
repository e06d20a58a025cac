"""An FP-VAE's rows: x, and the covariates and exposures that come with it."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from pyroflow.core.checks import check_count, check_finite, checks_values
from pyroflow.core.rows import Rows, as_tensors, count_rows


class Observations(NamedTuple):
    """``x`` ``(N, ...)``, covariates ``(N, C)`` and exposures ``(N,)``. Any may be ``None``.

    Pyro's handlers take the keyword ``context`` for themselves, so it cannot be called that.
    """

    x: Any = None
    covariates: Tensor | None = None
    exposure: Tensor | None = None

    @classmethod
    def of(cls, packed: Rows) -> "Observations":
        return cls(**packed) if isinstance(packed, dict) else cls(packed)

    @property
    def packed(self) -> Rows:
        """x alone if that is all there is, and otherwise a dict of the parts."""
        parts = {name: part for name, part in self._asdict().items() if part is not None}
        return parts if parts.keys() - {"x"} else self.x

    @property
    def rates(self) -> Tensor:
        """x for each unit of exposure."""
        if self.exposure is None:
            return self.x
        return self.x / self.exposure.view(-1, *[1] * (self.x.dim() - 1))

    def rows(self, size: int) -> int:
        """The number of rows; without x, ``size`` for no covariates or those of one row."""
        given = 1 if self.packed is None else count_rows("x", self.packed)
        if self.x is None and check_count("size", size) > 1 and given not in (1, size):
            raise ValueError(f"size is {size}. Pass covariates for one row, or for that many.")
        return size if self.x is None and given == 1 else given

    def check_takes_exposure(self, decoder: nn.Module) -> None:
        if "exposure" not in inspect.signature(decoder.forward).parameters:
            raise ValueError(
                f"reference_exposure is given, but a {type(decoder).__name__} takes none. Use a "
                "CountHead, or a decoder with forward(context, exposure)."
            )


def gather(prefix: str, x: Rows, covariates: Rows, exposure: Rows) -> Rows:
    """The packed form of a user's arguments, whose names start with ``prefix``."""
    if covariates is None and exposure is None and isinstance(x, Tensor):
        return x
    if prefix and not hasattr(x, "__array__"):
        kind = type(x).__name__
        raise TypeError(f"{prefix}x is a {kind}, but a decoder gives one tensor. Pass one.")
    parts = {}
    for name, part, dims in ("covariates", covariates, 2), ("exposure", exposure, 1):
        if part is not None:
            parts[name] = part = as_tensors(prefix + name, part)
            if not isinstance(part, Tensor) or part.dim() != dims:
                shape = "(rows, covariates)" if dims == 2 else "(rows,)"
                raise ValueError(f"{prefix}{name} must be a tensor or array of shape {shape}.")
            check_finite(prefix + name, part)
    if exposure is not None and checks_values() and not (parts["exposure"] > 0).all():
        raise ValueError(f"{prefix}exposure has {parts['exposure'].min():g}. Pass values above 0.")
    return Observations(x, **parts).packed


def check_matching(given: Sequence[Any], known: Sequence[Any], suffix: str = "") -> None:
    """Refuse covariates or an exposure, in that order, that the model lacks; and the reverse."""
    for name, part, ours in zip(Observations._fields[1:], given, known, strict=True):
        if (part is None) != (ours is None):
            state, remedy = ("with", "Pass") if part is None else ("without", "Leave out")
            raise ValueError(
                f"This model was built {state} {name}. {remedy} {name}{suffix}, for all rows and "
                "examples."
            )
