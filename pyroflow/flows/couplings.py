"""Ways to pair each data point with a draw of noise."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyroflow.core.checks import check_count


@dataclass(frozen=True)
class OptimalTransport:
    """Pair noise with data so that the squared distances in each minibatch are least.

    Paths then cross less, and can be solved in fewer steps. Only the noise is reordered, so every
    data point is used once.

    Args:
        batch_size: Larger batches are paired in parts of this size, as the cost is cubic.

    >>> OptimalTransport()(torch.tensor([[1.0], [-1.0]]), torch.tensor([[-5.0], [5.0]]))
    tensor([1, 0])
    """

    batch_size: int = 256

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size, 2)

    def __call__(self, noise: Tensor, data: Tensor) -> Tensor:
        """For each row of ``data``, the row of ``noise`` to start from. Both are ``(n, D)``."""
        from scipy.optimize import linear_sum_assignment

        order = torch.arange(len(data), device=data.device)
        # Random parts, since the order of the rows may mean something.
        for rows in torch.randperm(len(data)).tensor_split(math.ceil(len(data) / self.batch_size)):
            cost = torch.cdist(data[rows], noise[rows]).square().numpy(force=True)
            order[rows] = rows[linear_sum_assignment(cost)[1]].to(order.device)
        return order
