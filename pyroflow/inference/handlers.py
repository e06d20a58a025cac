"""The effect handlers under which a model runs as a simulator, or as its guide."""

from collections.abc import Iterable
from typing import Any

import torch
from pyro.distributions import Delta
from pyro.distributions.util import sum_rightmost
from pyro.poutine.messenger import Messenger
from pyro.poutine.uncondition_messenger import UnconditionMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from pyroflow.programs.sites import is_data


class Redraw(UnconditionMessenger):
    """``poutine.uncondition``, which leaves deterministic sites as they are."""

    def _pyro_sample(self, msg: Any) -> None:
        if is_data(msg):
            super()._pyro_sample(msg)


class Assign(Messenger):
    """Give the latent sites their values from their unconstrained ``parts``, ``(*draws, D)``.

    Args:
        parts: By site.
        shapes: Of one draw of each site.
        depth: The model's plate dimensions, which the draws stay to the left of.
        as_guide: Make them Delta sites, and hide all others.

    Attributes:
        log_volume: By site, the log Jacobian of the map onto its support.
    """

    def __init__(
        self, parts: dict[str, Tensor], shapes: dict[str, Any], depth: int, *, as_guide: bool
    ) -> None:
        super().__init__()
        self.parts, self.shapes, self.depth, self.as_guide = parts, shapes, depth, as_guide
        self.draws = next(iter(parts.values())).shape[:-1]
        self.log_volume: dict[str, Tensor] = {}
        self.values: dict[str, Tensor] = {}

    def _process_message(self, msg: Any) -> None:
        if msg["type"] == "sample" and (name := msg["name"]) in self.parts:
            part, shape, event_dim = self.parts[name], self.shapes[name], msg["fn"].event_dim
            if draws := self.draws:
                shape = (*draws, *[1] * (self.depth + event_dim - len(shape)), *shape)
            transform = biject_to(msg["fn"].support)
            free = part.reshape(transform.inverse_shape(torch.Size(shape)))
            self.values[name] = value = transform(free)
            log_volume = transform.log_abs_det_jacobian(free, value)
            log_volume = sum_rightmost(log_volume, log_volume.dim() - value.dim() + event_dim)
            self.log_volume[name] = log_volume
            if self.as_guide:
                msg["fn"] = Delta(value, -log_volume, event_dim)
            else:
                msg["value"] = value
        elif self.as_guide and not site_is_subsample(msg):
            msg["stop"] = True


class _Reached(BaseException):
    """No ``Exception``, which a simulator might catch to mark a failed run."""


class Until(Messenger):
    """End the model's run once the sites ``names`` have their values."""

    def __init__(self, names: Iterable[str]) -> None:
        super().__init__()
        self.names = set(names)

    def __enter__(self) -> "Until":
        self.waiting = set(self.names)
        return super().__enter__()

    def __exit__(self, kind: Any, *details: Any) -> bool:  # type: ignore[override]
        super().__exit__(kind, *details)
        return kind is _Reached

    def _pyro_post_sample(self, msg: Any) -> None:
        self.waiting.discard(msg["name"])
        if not self.waiting:
            raise _Reached
