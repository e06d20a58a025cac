"""The training loop."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from tqdm.auto import tqdm

from pyroflow.checks import check_count, check_positive
from pyroflow.flows.matching import ExactDensities, matching
from pyroflow.modes import watching
from pyroflow.rows import Rows, count_rows
from pyroflow.training.batching import plan_epoch
from pyroflow.training.heldout import HeldOut
from pyroflow.training.layout import sample_sites
from pyroflow.training.programs import Batches, Program, arguments, trace
from pyroflow.training.weights import Weights

DEFAULT_STEPS = 3000
MIN_DEFAULT_EPOCHS = 20
STEPS_BETWEEN_CHECKS = 50
VALIDATION_SAMPLES = 8


@dataclass
class History:
    """What :func:`fit` saw. Epochs count from 1.

    Attributes:
        loss: Each epoch's training loss per row, with any relaxation and annealing. With a flow
            that has no bound, it includes the CFM loss and is no ELBO.
        validation_loss: By epoch, the held-out negative log-likelihood per row. A flow enters
            by its bound; without one, by its exact density; without that, by the CFM loss.
        best_epoch: The epoch whose weights the program now has.
    """

    loss: list[float] = field(default_factory=list, repr=False)
    validation_loss: dict[int, float] = field(default_factory=dict, repr=False)
    best_epoch: int = 0


def fit(
    program: Any,
    data: Rows,
    *,
    validation: Rows | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float = 3e-3,
    warmup: int = 0,
    validate_every: int | None = None,
    patience: int = 10,
    elbo: Any = None,
    before_step: Callable[[int], object] | None = None,
    progress: bool = True,
) -> History:
    """Train a program by SVI, with :func:`~pyroflow.matching` applied to its flows.

    It uses Adam with a cosine schedule, and leaves the program with a running average of its
    weights: the one that did best on ``validation``, or else the last. That also holds after an
    error or Ctrl-C. ``torch.manual_seed`` repeats a run.

    Args:
        program: An object with ``model`` and ``guide``, or a pair of functions.
        data: Tensors, arrays or a DataLoader. A tuple is passed to the program as positional
            arguments and a dict as keywords; all that has rows is cut into batches.
        validation: Held-out rows in the same form, which are scored on fixed draws. Or a function
            from the epoch to your own loss, which is called while the program has averaged weights.
        epochs: The most passes over the data. The default makes 3,000 steps, and 20 passes at
            least.
        batch_size: The most rows in a batch. The default is 128, or all rows for a model whose
            plate does not allow minibatches.
        learning_rate: The starting rate of networks. Other parameters, such as an autoguide's,
            move ten times as fast, and at first in proportion to their size.
        warmup: The steps over which the rate rises from 0.
        validate_every: Epochs between validations. The default is 1, or enough for 50 steps.
        patience: Stop after this many validations without a better one.
        elbo: A Pyro ELBO with ``differentiable_loss``, in place of ``Trace_ELBO()``.
        before_step: Called with the number of steps done, for instance to anneal a ``kl_weight``.
        progress: Whether to show a progress bar.

    >>> history = fit(pf.Flow(2), torch.randn(200, 2), epochs=3, progress=False)
    >>> len(history.loss)
    3
    """
    check_positive("learning_rate", learning_rate)
    check_count("patience", patience)
    check_count("warmup", warmup, 0)
    elbo = Trace_ELBO() if elbo is None else elbo
    if isinstance(elbo, type) or not hasattr(elbo, "differentiable_loss"):
        raise TypeError(f"elbo is {elbo!r}. Pass one with differentiable_loss, like Trace_ELBO().")
    program = Program.of(program)
    program = dataclasses.replace(program, model=matching(program.model))
    batches = Batches("data", data, program)
    steps, scaled = plan_epoch(program, batches, batch_size)
    if epochs is None:
        epochs = max(MIN_DEFAULT_EPOCHS, math.ceil(DEFAULT_STEPS / (steps or math.inf)))
    check_count("epochs", epochs)
    if validation is not None and not callable(validation):
        validation = _held_out_loss(program, validation)
    if validate_every is None:
        validate_every = math.ceil(STEPS_BETWEEN_CHECKS / steps) if steps else 1
    check_count("validate_every", validate_every)

    weights, history, checks_since_best = Weights(program, learning_rate, warmup), History(), 0
    bar = tqdm(total=epochs * steps or None, unit="step", disable=not progress)
    try:
        for epoch in range(1, epochs + 1):
            total, seen = 0.0, 0
            # Pyro's checks cost a third of a small step, and the first epoch shows them every row.
            with pyro.validation_enabled(epoch == 1 and pyro.infer.is_validation_enabled()):
                for index, batch in enumerate(batches.epoch(steps)):
                    done = (epoch - 1 + (index / steps if steps else 0)) / epochs
                    rows = count_rows("data", batch)
                    if before_step is not None:
                        before_step(weights.steps)
                    loss = _step(program, batch, elbo, weights, done)
                    total += loss * (rows / batches.rows if scaled and batches.rows else 1)
                    seen += rows
                    bar.update()
            history.loss.append(total / seen)
            if epoch % validate_every and epoch < epochs:
                continue
            with weights.averaged():
                if validation is None or _improves(history, epoch, validation(epoch)):
                    weights.keep()
                    history.best_epoch, checks_since_best = epoch, 0
                else:
                    checks_since_best += 1
            shown = {"loss": history.loss[-1], "validation": history.validation_loss.get(epoch)}
            bar.set_postfix({k: f"{v:.4g}" for k, v in shown.items() if v is not None}, False)
            if checks_since_best >= patience:
                break
    finally:
        bar.close()
        weights.restore()
    return history


def _step(program: Program, batch: Rows, elbo: Any, weights: Weights, done: float) -> float:
    args, kwargs = arguments(batch)
    with (
        poutine.trace(param_only=True) as params,
        nullcontext() if weights.steps else _first(weights),
    ):
        loss = torch.as_tensor(
            elbo.differentiable_loss(program.model, program.guide, *args, **kwargs)
        )
    if not math.isfinite(value := loss.item()):
        raise FloatingPointError(
            f"The loss is {value} at step {weights.steps + 1}{_blame(program, batch)}. Check the "
            "data for impossible values, standardise the inputs, or lower learning_rate."
        )
    weights.step(loss, params.trace, done)
    return value


@contextmanager
def _first(weights: Weights) -> Iterator[None]:
    """The first step finds the modules in use, and checks the guide."""
    # Pyro only warns of latent sites that the guide lacks, and then optimises something else.
    warning = "Found vars in model but not guide: "
    with warnings.catch_warnings(), watching(weights.modules.add):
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


@torch.no_grad()
def _blame(program: Program, batch: Rows) -> str:
    guide = trace(program.guide, batch)
    model = trace(poutine.replay(program.model, guide), batch)
    names = {
        name
        for found in (guide, model)
        for name, site in sample_sites(found).items()
        if not site["fn"].log_prob(site["value"]).isfinite().all()
    }
    return f", from sites {sorted(names)}" if names else ""


def _held_out_loss(program: Program, validation: Rows) -> Callable[[int], float]:
    # The CFM loss is no likelihood, so a flow without a bound is scored exactly if it can be.
    exact = ExactDensities(lambda flow: not flow.has_bound and flow.why_no_density() is None)
    scored = dataclasses.replace(program, model=exact(program.model))
    held_out = HeldOut(scored, Batches("validation", validation, program))

    def loss(epoch: int) -> float:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            scores = held_out.log_likelihood(VALIDATION_SAMPLES).scores
        if not math.isfinite(value := -scores.mean().item()):
            raise FloatingPointError(
                f"The validation loss is {value}, first at row "
                f"{int((~scores.isfinite()).nonzero()[0])}. Check validation for values that the "
                "model makes impossible."
            )
        return value

    return loss


def _improves(history: History, epoch: int, loss: float) -> bool:
    """Record this epoch's validation loss, and say whether it is the best so far."""
    if not math.isfinite(loss):
        raise FloatingPointError(f"The validation loss is {loss} in epoch {epoch}.")
    best = min(history.validation_loss.values(), default=math.inf)
    history.validation_loss[epoch] = loss
    return loss < best
