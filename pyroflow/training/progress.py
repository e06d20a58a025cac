"""Where a run of ``fit`` stands, and what it has seen."""

import math
from dataclasses import dataclass, field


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


@dataclass
class Progress:
    """The epoch under way, with its batches, summed loss and rows so far."""

    seed: int  # of what several processes share
    epoch: int = 1
    batches: int = 0
    total: float = 0.0
    rows: float = 0.0
    checks_since_best: int = 0
    history: History = field(default_factory=History)

    def is_best(self, validation_loss: float | None) -> bool:
        """Record a validation. With no loss, the latest epoch is the best."""
        losses = self.history.validation_loss
        if validation_loss is not None:
            best, losses[self.epoch] = min(losses.values(), default=math.inf), validation_loss
            if validation_loss >= best:
                self.checks_since_best += 1
                return False
        self.history.best_epoch, self.checks_since_best = self.epoch, 0
        return True

    def next_epoch(self) -> None:
        self.epoch, self.batches, self.total, self.rows = self.epoch + 1, 0, 0.0, 0.0
