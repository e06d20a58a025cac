"""What the kind of an autoguide says about the rows' own latents."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pyro.infer.autoguide import AutoContinuous, AutoGuide, AutoMessenger

from pyroflow.core import private
from pyroflow.programs.program import modules_of


def autoguides_in(guide: Any) -> list[Any]:
    """Those that ``guide`` is, holds or names."""
    parts = (part for holder in modules_of([guide]) for part in holder.modules())
    return [part for part in parts if isinstance(part, AutoGuide | AutoMessenger)]


def creates_plates(guide: Any) -> bool:
    return any(getattr(part, "create_plates", None) for part in autoguides_in(guide))


@contextmanager
def with_training_plates(guide: Any) -> Iterator[None]:
    """Autoguides keep the plates of their first call, and so can be called with any rows."""
    makers = {p: p.create_plates for p in autoguides_in(guide) if isinstance(p, AutoGuide)}
    try:
        for part in makers:
            part.create_plates = None
        yield
    finally:
        for part, maker in makers.items():
            part.create_plates = maker


def check_can_subsample(guide: Any) -> None:
    """Of a guide that has run. Pyro would give one batch's latents to every batch."""
    for part in autoguides_in(guide):
        for name, frame in (
            private.prototype_frames(part).items() if isinstance(part, AutoContinuous) else ()
        ):
            if frame.size != (frame.full_size or frame.size):
                raise ValueError(
                    f"An {type(part).__name__} cannot subsample its latents in plate {name!r}. "
                    "Use an AutoNormal for those, or pass all the rows in each step."
                )
