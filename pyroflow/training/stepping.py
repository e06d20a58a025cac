"""From a batch to its loss and gradients."""

import itertools
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyroflow.core.checks import trusting
from pyroflow.core.modes import watching
from pyroflow.core.rows import Rows
from pyroflow.programs.feeding import size_of
from pyroflow.programs.program import Program, arguments, trace
from pyroflow.programs.sites import sample_sites
from pyroflow.training.replay import Replay
from pyroflow.training.weights import Weights

MAX_PROBES = 1000


class Result(NamedTuple):
    """Of the step with this ``number``, on a batch of so many ``rows``."""

    loss: Tensor
    gradients: list[Any]
    rows: float
    batch: Rows
    number: int


class Stepper:
    """Runs a program on batches. The arguments are those of ``fit``.

    Args:
        repeats_rows: Whether every epoch has the same rows, which need checking only once.
    """

    def __init__(
        self, program: Program, elbo: Any, weights: Weights, replay: bool | None, repeats_rows: bool
    ) -> None:
        self.program, self.elbo, self.weights = program, elbo, weights
        self.checked, self.repeats_rows = True, repeats_rows
        self.may_have_thawed = True  # any weight, since the last step
        self.replay = Replay(self._run, replay)

    def __call__(self, batch: Rows) -> Result:
        weights, number = self.weights, self.weights.steps + 1
        if not weights.average:
            with _finding_modules(weights):
                loss, gradients = self._run(batch)
            self.refresh()
        else:
            try:
                loss, gradients = self.replay(batch)
            except ValueError:  # Pyro's checks notice first that training has diverged
                if not all(weight.isfinite().all() for weight in weights.average):
                    self._check(math.nan, batch, number)
                raise
        result = Result(loss, gradients, size_of(batch), batch, number)
        if loss.is_cpu:  # so that the process whose batch is at fault says so
            self.read(result)
        return result

    def begin_epoch(self, epoch: int) -> None:
        self.checked = epoch == 1  # the checks cost a third of a small step
        if epoch <= 2:
            self.refresh()

    def refresh(self) -> None:
        """Follow any change that the user's code has made to the program."""
        weights = self.weights
        parts = [*self.program.parts, *weights.modules]
        if weights.average and self.replay.is_outdated(parts, len(weights.average), self.checked):
            self.may_have_thawed = True
            weights.find_buffers()
            self.replay.restart([*weights.average], weights.buffers, self.checked)

    def find_weights(self, batches: Iterator[Rows], wanted: set[str]) -> None:
        """Take trial steps, which alone show a program's weights, until it has the ``wanted``."""
        for batch in itertools.islice(batches, MAX_PROBES):
            self(batch)
            self.weights.adopt(wanted)
            if wanted <= self.weights.state().keys():
                break
        if not self.weights.average:
            raise ValueError("A process has no rows. Pass more, or a larger batch_size.")

    def read(self, result: Result) -> float:
        """Its loss, unless that is not finite."""
        self._check(loss := result.loss.item(), result.batch, result.number)
        return loss

    def _check(self, loss: float, batch: Rows, step: int) -> None:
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
            poutine.trace(param_only=True) as params,
        ):
            model, guide = self.program.model, self.program.guide
            loss = torch.as_tensor(self.elbo.differentiable_loss(model, guide, *args, **kwargs))
        gradients = self.weights.gradients(loss, params.trace, afresh=self.may_have_thawed)
        self.may_have_thawed = False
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
