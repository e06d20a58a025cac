"""The loss of held-out rows, by which ``fit`` stops."""

import dataclasses
import math
from collections.abc import Callable

from pyroflow.core.modes import forked
from pyroflow.flows.matching import ExactDensities
from pyroflow.programs.feeding import Batches
from pyroflow.programs.heldout import HeldOut
from pyroflow.programs.layout import PlateNames
from pyroflow.programs.program import Program

VALIDATION_SAMPLES = 8


def held_out_loss(
    program: Program, validation: Batches, plate: PlateNames
) -> Callable[[int], float]:
    # The CFM loss is no likelihood, so a flow without a bound is scored exactly if it can be.
    exact = ExactDensities(lambda flow: not flow.has_bound and flow.why_no_density() is None)
    scored = dataclasses.replace(program, model=exact(program.model))
    held_out = HeldOut(scored, validation, plate)
    held_out.check_can_score()

    def loss(epoch: int) -> float:
        with forked(0):
            scores = held_out.log_likelihood(VALIDATION_SAMPLES).scores
        if not math.isfinite(value := -scores.mean().item()):
            raise FloatingPointError(
                f"The validation loss is {value}, first at row "
                f"{int((~scores.isfinite()).nonzero()[0])}. Check validation for values that the "
                "model makes impossible."
            )
        return value

    return loss
