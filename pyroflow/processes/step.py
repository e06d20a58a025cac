"""One call of a model or guide: its plates, its sites, and what the two sides share."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import pyro
import torch
from pyro import poutine
from pyro.distributions import TorchDistribution
from pyro.poutine.messenger import block_messengers
from pyro.poutine.replay_messenger import ReplayMessenger
from torch import Tensor

from pyroflow.core.modes import is_predicting

T = TypeVar("T")

_TAG = "pyroflow_step"
_LEAF_LATENTS = "u", "A", "z"


class Step:
    """Emits a process's sites under its prefix.

    A guide attaches its step to its sites. When the model is replayed against that guide it finds
    the step again, and reuses its work. Any other way of running the model does the work itself.
    """

    def __init__(self, owner: object, prefix: str, *, is_guide: bool) -> None:
        self.owner, self.prefix, self.is_guide = id(owner), prefix, is_guide
        self.predicting = is_predicting()
        self.results: dict[str, Any] = {}
        self.guide_sites: dict[str, Any] = {}
        if not (is_guide or self.predicting):
            self._find_guide()

    def once(self, key: str, compute: Callable[[], T]) -> T:
        """``compute()``, unless the guide has done so in this step."""
        if key not in self.results:
            self.results[key] = compute()
        return self.results[key]

    def plate(self, name: str, size: int, rows: int) -> pyro.plate:
        """A plate over the caller's ``rows`` of ``size``; predictions are never scaled."""
        name = self.prefix + name
        if not rows:
            return _EmptyPlate(name, dim=-1)
        size, index = rows if self.predicting else size, torch.arange(rows)
        if not self.is_guide:
            # AutoGuideList opens a plate of this name, and Pyro expects it in the model's trace.
            pyro.plate(name, size, subsample=index)
        with poutine.block():  # or replay would swap in that guide's own random batch
            return pyro.plate(name, size, subsample=index, dim=-1)

    def scale(self, weight: Tensor) -> AbstractContextManager[Any]:
        """Weight the sites inside, in training only."""
        return nullcontext() if self.predicting else poutine.scale(scale=weight)

    def sample(
        self, name: str, distribution: TorchDistribution, obs: Tensor | None = None
    ) -> Tensor:
        infer: Any = None
        if self.is_guide and not self.predicting:
            infer = {_TAG: self}
        elif self.predicting and not self.is_guide and name in _LEAF_LATENTS:
            infer = {"is_predicted": True}  # it belongs to a new row, so no guide is missing it
        return pyro.sample(self.prefix + name, distribution, obs=obs, infer=infer)

    def shared(self, name: str, distribution: TorchDistribution) -> Tensor:
        """A site with the same distribution in model and guide, so that its densities cancel."""
        site = self.guide_sites.get(self.prefix + name)
        # Skip both densities or neither; hard edges need theirs for the score-function gradient.
        if site is not None and site["fn"].has_rsample and "log_prob_sum" not in site:
            distribution = site["fn"] = site["fn"].mask(False)
        return self.sample(name, distribution)

    def _find_guide(self) -> None:
        with block_messengers(lambda handler: isinstance(handler, ReplayMessenger)) as replays:
            traces = [replay.trace for replay in replays if replay.trace is not None]  # type: ignore[attr-defined]
        for trace in traces:
            steps = (site.get("infer", {}).get(_TAG) for site in trace.nodes.values())
            ours = (s for s in steps if s and (s.owner, s.prefix) == (self.owner, self.prefix))
            if (guide := next(ours, None)) is not None:
                self.results = guide.results
                self.guide_sites = {
                    name: site
                    for name, site in trace.nodes.items()
                    if site.get("infer", {}).get(_TAG) is guide
                }
                return


class _EmptyPlate(pyro.plate):
    """Pyro refuses a plate of size 0, and torch cannot sum the densities of no rows."""

    def _process_message(self, msg: Any) -> None:
        super()._process_message(msg)
        if msg["type"] == "sample":
            msg["fn"] = msg["fn"].mask(False)
