"""The log density of held-out rows."""

import dataclasses
import warnings
from typing import Any

from torch import Tensor

from pyroflow.core.checks import check_size
from pyroflow.core.rows import Rows
from pyroflow.flows.matching import ExactDensities
from pyroflow.programs.feeding import Batches
from pyroflow.programs.heldout import BLOCK_ROWS, HeldOut
from pyroflow.programs.layout import PlateNames
from pyroflow.programs.program import Program

MAX_RISE = 1.0


def log_likelihood(
    program: Any,
    data: Rows = (),
    *,
    num_samples: int = 200,
    parallel: bool | None = None,
    plate: PlateNames = None,
) -> Tensor:
    r"""Each held-out row's log predictive density, by importance sampling: ``(rows,)``.

    .. math:: \log \frac1S \sum_s \frac{p(y_i, z_i^s \mid \theta^s)}{q(z_i^s \mid y_i)}

    Global sites :math:`\theta` are drawn from the guide. A row's own latents :math:`z_i` come from
    an amortised guide if it has them, and otherwise from the prior; enumerated ones are summed out.
    Flows use their exact density, and plate scales and annealing are ignored. With latents, the
    estimate is too low on average, and rises toward the truth with ``num_samples``; it warns while
    that rise is steep. A model with no plate gets one score for each independent observation.

    Args:
        program: An object with ``model`` and ``guide``, or a pair of functions.
        data: Rows that it was not trained on, in any form that :func:`~pyroflow.fit` takes.
            The scores of a DataLoader are in the order of its data set, also if it shuffles.
        num_samples: The number of draws S.
        parallel: Draw many at once, in a batch dimension on the left. The default does so for
            pyroflow's programs; say ``True`` if yours broadcasts.
        plate: The name of the plate over the rows, if several may be.

    >>> log_likelihood(pf.Flow(1), torch.zeros(2, 1)).round(decimals=3)
    tensor([-0.9190, -0.9190])
    """
    check_size("num_samples", num_samples, BLOCK_ROWS)
    scores, rise = predictor(program, data, parallel, plate).log_likelihood(num_samples)
    warn_if_rising("The scores", rise, num_samples)
    return scores


def warn_if_rising(scores: str, rise: float, num_samples: int) -> None:
    """Warn the caller's caller that importance sampling is far from done."""
    if rise > MAX_RISE:
        warnings.warn(
            f"{scores} are far too low: doubling the draws to num_samples={num_samples} raised "
            f"them by {rise:.3g} nats a row. Raise it, or use a guide that proposes each row's "
            "latents from that row.",
            RuntimeWarning,
            stacklevel=3,
        )


def predictor(program: Any, data: Rows, parallel: bool | None, plate: PlateNames) -> HeldOut:
    """A user's program, with exact flow densities, set to predict the rows of ``data``."""
    program = Program.of(program)
    program = dataclasses.replace(
        program,
        model=ExactDensities()(program.model),
        parallel=program.parallel if parallel is None else parallel,
    )
    return HeldOut(program, Batches("data", data, program), plate)
