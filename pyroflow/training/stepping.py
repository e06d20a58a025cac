"""From a batch to its loss and gradients."""

import math
import warnings
from collections.abc import Container, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from torch import Tensor, nn

from pyroflow.core import private
from pyroflow.core.checks import trusting
from pyroflow.core.modes import watching
from pyroflow.core.module import registered
from pyroflow.core.rows import Rows
from pyroflow.programs.program import Program, arguments, trace
from pyroflow.programs.sites import sample_sites
from pyroflow.training.replay import Replayer, settings
from pyroflow.training.weights import Weights

# A recording costs about twenty steps, and one made in the first epoch only serves for that.
WAIT, WAIT_WITH_CHECKS = 5, 40


class Result(NamedTuple):
    loss: Tensor
    gradients: list[Tensor | None]


class Stepper:
    """Runs a program on batches, by replay where that is known to be safe or was asked for."""

    def __init__(
        self, program: Program, elbo: Any, weights: Weights, replay: bool | None, repeats_rows: bool
    ) -> None:
        self.program, self.elbo, self.weights, self.replay = program, elbo, weights, replay
        self.checked, self.repeats_rows = True, repeats_rows
        self.known: Container[nn.Module] = ()  # the modules whose weights have been found
        self.replayer: Replayer | None = None
        self.steered_by: list[Any] = []

    def __call__(self, batch: Rows) -> Result:
        if not self.weights.average:
            with _finding_modules(self.weights):
                result = Result(*self._run(batch))
            self.refresh()
            return result
        try:
            return Result(*(self.replayer or self._run)(batch))
        except ValueError:  # Pyro's checks notice first that training has diverged
            if not all(weight.isfinite().all() for weight in self.weights.average):
                self.check(math.nan, batch, self.weights.steps + 1)
            raise

    def refresh(self) -> None:
        """Drop the recordings if anything has changed that they would not follow."""
        found: list[Any] = [self.checked, len(self.weights.average)]
        stock = settings([*self.program.parts, *self.weights.modules], found, set())
        stock &= not private.has_global_hooks()
        if found != self.steered_by and self.weights.average:
            self.steered_by, self.known = found, ()
            self.weights.find_buffers()
            on_cpu = all(weight.is_cpu for weight in self.weights.average)
            wanted = on_cpu and (stock if self.replay is None else self.replay)
            wait = WAIT_WITH_CHECKS if self.checked else WAIT
            self.replayer = Replayer(self._run, self.weights.buffers, wait) if wanted else None

    def check(self, loss: float, batch: Rows, step: int) -> None:
        """Raise if ``loss`` is not finite, and say why."""
        if not math.isfinite(loss):
            raise FloatingPointError(
                f"The loss is {loss} at step {step}{self._blame(batch)}. Check the data for "
                "impossible values, standardise the inputs, or lower learning_rate."
            )

    def _run(self, batch: Rows) -> Any:
        args, kwargs = arguments(batch)
        with (
            pyro.validation_enabled(self.checked and pyro.infer.is_validation_enabled()),
            trusting() if self.repeats_rows and not self.checked else nullcontext(),
            registered(self.known),
            poutine.trace(param_only=True) as params,
        ):
            model, guide = self.program.model, self.program.guide
            loss = torch.as_tensor(self.elbo.differentiable_loss(model, guide, *args, **kwargs))
        gradients = self.weights.gradients(loss, params.trace, afresh=not self.known)
        self.known = self.weights.modules
        return loss.detach(), gradients

    @torch.no_grad()
    def _blame(self, batch: Rows) -> str:
        try:
            with pyro.validation_enabled(False), trusting():
                guide = trace(self.program.guide, batch)
                model = trace(poutine.replay(self.program.model, guide), batch)
                names = {
                    name: None
                    for found in (guide, model)
                    for name, site in sample_sites(found).items()
                    if not site["fn"].log_prob(site["value"]).isfinite().all()
                }
        except (ValueError, RuntimeError) as error:
            return f" ({error})"
        return f", from sites {list(names)}" if names else ""


@contextmanager
def _finding_modules(weights: Weights) -> Iterator[None]:
    """The first step finds the modules in use, and checks the guide."""
    # Pyro only warns of latent sites that the guide lacks, and then optimises something else.
    warning = "Found vars in model but not guide: "
    with warnings.catch_warnings(), watching(weights.modules.setdefault):
        warnings.filterwarnings("error", warning)
        try:
            yield
        except UserWarning as error:
            if not str(error).startswith(warning):
                raise
            raise ValueError(
                f"The guide has no sites for {str(error).removeprefix(warning)}. Pass the targets "
                "in data if any of these are observed, and a guide that samples the rest."
            ) from None
