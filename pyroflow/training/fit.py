"""Training any program with one call."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

import torch

from pyroflow.core.checks import check_count, check_positive
from pyroflow.core.modes import fitting
from pyroflow.core.module import Module
from pyroflow.core.rows import Rows
from pyroflow.flows.guards import weighting
from pyroflow.flows.matching import matching
from pyroflow.programs.feeding import Batches
from pyroflow.programs.layout import PlateNames
from pyroflow.programs.program import Program
from pyroflow.training.checkpoints import Checkpoint, Checkpointing, identity_of
from pyroflow.training.elbo import default_elbo
from pyroflow.training.loop import STEPS_BETWEEN_CHECKS, Loop
from pyroflow.training.progress import History
from pyroflow.training.ranks import Ranks
from pyroflow.training.schedule import Schedule, plan_epoch
from pyroflow.training.stepping import Stepper
from pyroflow.training.validation import held_out_loss
from pyroflow.training.weights import Weights

DEFAULT_STEPS = 3000
MIN_DEFAULT_EPOCHS = 20
MIN_REPLAYED_STEPS = 50  # a shorter run would not win back the time of a recording


@fitting()
@weighting("")
def fit(
    program: Any,
    data: Rows = (),
    *,
    validation: Rows | None = None,
    epochs: int | None = None,
    stop_after: int | None = None,
    batch_size: int | None = None,
    learning_rate: float = 3e-3,
    warmup: int = 0,
    validate_every: int | None = None,
    patience: int = 10,
    elbo: Any = None,
    plate: PlateNames = None,
    before_step: Callable[[int], object] | None = None,
    checkpoint: str | os.PathLike[str] | Checkpoint | None = None,
    device: str | torch.device | None = None,
    replay: bool | None = None,
    progress: bool = True,
) -> History:
    """Train a program by SVI, with :func:`~pyroflow.matching` applied to its flows.

    It uses Adam with a cosine schedule, and leaves the program with a running average of its
    weights: the one that did best on ``validation``, or else the last. That also holds after an
    error or Ctrl-C. ``torch.manual_seed`` repeats a run. Under ``torchrun`` the processes share
    each batch.

    Args:
        program: An object with ``model`` and ``guide``, or a pair of functions.
        data: Tensors, arrays, memory maps, sparse matrices or a DataLoader. A tuple is passed as
            positional arguments and a dict as keywords.
        validation: Held-out rows in the same form, which are scored on fixed draws. Or a function
            from the epoch to your own loss, which is called while the program has averaged weights.
        epochs: The most passes over the data. The default makes 3,000 steps, and 20 passes at
            least.
        stop_after: End after this epoch, with the learning rate still planned for ``epochs``. It
            repeats a run up to its ``best_epoch``, as when validation rows join the rest.
        batch_size: The most rows in a batch. The default is 128, or all rows for a model that
            minibatches would change, or that subsamples by itself.
        learning_rate: The starting rate of networks. Other parameters, such as an autoguide's,
            move ten times as fast, and at first in proportion to their size.
        warmup: The steps over which the rate rises from 0.
        validate_every: Epochs between validations. The default is 1, or enough for 50 steps.
        patience: Stop after this many validations without a better one.
        elbo: A Pyro ELBO with ``differentiable_loss``, in place of ``Trace_ELBO()``, or of
            ``TraceEnum_ELBO()`` for a program that enumerates.
        plate: The name of the plate over the rows, if several may be.
        before_step: Called with the number of steps done, for instance to anneal a ``kl_weight``.
        checkpoint: A file in which the run keeps its state once a minute, and from which it goes on
            if it exists. A :class:`Checkpoint` sets another interval.
        device: Where to move the program and each batch. By default it stays where it is.
        replay: Whether steps on the CPU replay a recording of their tensor operations, which is
            faster. By default they do in all but short runs, if the program holds no code of yours.
            Say ``True`` if that code's course depends on tensors alone: no counters, and no random
            numbers but torch's.
        progress: Whether to show a progress bar.

    >>> history = fit(pf.Flow(2), torch.randn(200, 2), epochs=3, progress=False)
    >>> len(history.loss)
    3
    """
    learning_rate = check_positive("learning_rate", learning_rate)
    patience, warmup = check_count("patience", patience), check_count("warmup", warmup, 0)
    if elbo is not None and (isinstance(elbo, type) or not hasattr(elbo, "differentiable_loss")):
        raise TypeError(f"elbo is {elbo!r}. Pass one with differentiable_loss, like Trace_ELBO().")
    ranks = Ranks()
    with ranks.together():
        program = Program.of(program) if device is None else Program.of(program).to(device)
        program.make_trainable()
        program = dataclasses.replace(program, model=matching(program.model))
        batches = Batches("data", data, program)
        layouts, steps, scaled, whole = plan_epoch(program, batches, batch_size, plate)
        elbo = default_elbo(layouts) if elbo is None else elbo
        program = dataclasses.replace(program, parts=(*program.parts, elbo))
        if epochs is None:
            epochs = max(MIN_DEFAULT_EPOCHS, math.ceil(DEFAULT_STEPS / (steps or math.inf)))
        if validate_every is None:
            validate_every = math.ceil(STEPS_BETWEEN_CHECKS / steps) if steps else 1
        last = check_count("epochs", epochs)
        last = last if stop_after is None else min(last, check_count("stop_after", stop_after))
        every = check_count("validate_every", validate_every)
        schedule = Schedule(steps, scaled, whole, epochs, last, every, patience)
        for layer in program.layers if batches.loader is None and not batches.deferred else ():
            if isinstance(layer, Module):
                layer.check_training_data(batches.data)
        held_out = None
        if validation is not None and not callable(validation):
            held_out = Batches("validation", validation, program)
            validation = held_out_loss(program, held_out, plate)
        if not isinstance(checkpoint, Checkpoint | None):
            checkpoint = Checkpoint(checkpoint)
    identity = {}
    if checkpoint is not None or ranks.size > 1:
        identity = identity_of(program, batches, schedule, ranks.size) | {
            "learning_rate": learning_rate,
            "warmup": warmup,
            "elbo": [type(elbo).__name__, getattr(elbo, "num_particles", 1)],
            "validation": validation is not None if held_out is None else held_out.fingerprint(),
        }
        ranks.check_same(identity)
    if replay is None and 0 < last * steps < MIN_REPLAYED_STEPS:
        replay = False
    weights = Weights(program, learning_rate, warmup)
    stepper = Stepper(program, elbo, weights, replay, batches.fixed_rows is not None)
    checkpoints = Checkpointing(checkpoint, identity, weights, batches.generators, ranks)
    loop = Loop(stepper, batches, schedule, ranks, checkpoints, validation, before_step)
    return loop.train(progress)
