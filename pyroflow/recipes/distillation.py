"""A copy of a flow that samples in a few evaluations of its network."""

import copy
import math

import pyro
import torch
from torch import Tensor

from pyroflow.core.checks import check_count, check_finite, check_size, check_trailing
from pyroflow.core.modes import evaluating
from pyroflow.core.rows import Rows, as_tensors, blocks
from pyroflow.flows.flow import Flow
from pyroflow.training.fit import fit
from pyroflow.training.ranks import alone

MAX_EVALUATIONS = 4
BATCH_SIZE = 256


def distill(
    flow: Flow,
    evaluations: int = 4,
    *,
    context: Rows | None = None,
    num_pairs: int = 100_000,
    steps: int = 4000,
    progress: bool = True,
) -> Flow:
    """Train a copy of ``flow`` to reach the same samples in 1 to 4 Euler steps.

    The copy learns to map each source point to where ``flow`` carries it. Its samples follow no
    ODE, so its ``log_prob`` refuses, as do its other times and ``encode``.

    Args:
        flow: A trained flow. It is left as it is.
        evaluations: The copy's network evaluations per sample.
        context: If the flow has one, rows like those that it will be given.
        num_pairs: How many of the flow's samples to learn from.
        steps: Training steps.
        progress: Whether to show a progress bar.
    """
    if not isinstance(flow, Flow):
        raise TypeError(f"flow is a {type(flow).__name__}. Pass a pf.Flow.")
    if check_count("evaluations", evaluations) > MAX_EVALUATIONS:
        raise ValueError(f"evaluations is {evaluations}. Pass 1 to {MAX_EVALUATIONS}.")
    check_size("num_pairs", num_pairs, flow.space.size)
    epochs = math.ceil(check_count("steps", steps) / math.ceil(num_pairs / BATCH_SIZE))
    contexts = _contexts(flow, context)
    which = torch.randint(1 if contexts is None else len(contexts), (num_pairs,))

    def carry(module: Flow, noise: Tensor, which: Tensor) -> Tensor:
        embedding = module.embed(None if contexts is None else contexts[which])
        return module.dynamics.transport(noise, embedding, 0.0, 1.0)

    flow.register()
    noise = flow.source.sample(num_pairs)
    with torch.no_grad(), evaluating(flow):
        parts = blocks(num_pairs, max(32, 2**17 // max(64, flow.space.size)))
        targets = torch.cat([carry(flow, noise[part], which[part]) for part in parts])
    student = copy.deepcopy(flow).requires_grad_()
    student.distilled_steps.fill_(evaluations)

    def model(noise: Tensor, which: Tensor, target: Tensor) -> None:
        student.register()
        with evaluating(student):
            miss = student.space.inputs(carry(student, noise, which)) - student.space.inputs(target)
        # The distance, not its square: a point near a border should pick a mode, not fall between.
        with pyro.plate("pairs", len(noise)):
            pyro.factor("distance", -(miss.square().sum(-1) + 1e-6).sqrt())

    data = noise, which, targets
    with alone():
        fit(
            model, data, epochs=epochs, batch_size=BATCH_SIZE, learning_rate=2e-3, progress=progress
        )
    return student


def _contexts(flow: Flow, context: Rows | None) -> Tensor | None:
    if (context is None) != (flow.context_shape is None):
        remedy = "Leave it out" if flow.context_shape is None else "Pass example rows of it"
        raise ValueError(f"context does not fit a flow with context={flow.context}. {remedy}.")
    if flow.context_shape is None:
        return None
    context = check_trailing("context", as_tensors("context", context), flow.context_shape)
    check_finite("context", context)
    return context.detach().reshape(-1, *flow.context_shape).to(flow.units.loc.device)
