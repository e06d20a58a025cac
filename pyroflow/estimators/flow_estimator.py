"""What the flow estimators share: training and decoding."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from pyroflow.core.checks import check_size
from pyroflow.core.rows import take_rows
from pyroflow.estimators.base import Estimator
from pyroflow.geometry.manifold import Manifold
from pyroflow.nn.support import Support
from pyroflow.recipes import cells
from pyroflow.recipes.density import FittedDensity
from pyroflow.recipes.holdout import split_rows


class FlowEstimator(Estimator):
    _allowed: ClassVar = {}

    @property
    def support_(self) -> Support:
        raise NotImplementedError

    def _latents(self, values: Tensor) -> Tensor:
        """What the flow trains on: spread over each value's cell, so that no spike can pay."""
        return self.support_.dequantise(values, torch.rand_like(values))[0]

    def _log_score(self, values: Tensor, context: Tensor | None) -> Tensor:
        has_flow = self.history_.best_epoch != 0
        return cells.log_score(self.density_, self.support_, values, context, has_flow)

    def _train(self, rows: Any, held_out: Any, groups: Any, space: Manifold | None = None) -> None:
        """Fit to a pair of values and context, validating on ``held_out`` or else on a part."""
        order = torch.randperm(len(rows[0]))
        kept, held = split_rows(order, groups, given=held_out is not None)
        values, context = take_rows(rows, order)
        density = FittedDensity.of(values, context, space)
        validation = held_out or take_rows(rows, held)
        self.history_ = density.train_on(
            take_rows(rows, kept), validation, self.max_steps, **self._fit_options
        )
        self.density_ = density.eval()

    def _noise(self, n_samples: int, rows: tuple[int, ...], seed: int) -> Tensor:
        flow = self.density_.flow
        shape = check_size("n_samples", n_samples, math.prod(rows) * flow.space.size), *rows
        generator = torch.Generator().manual_seed(seed)
        noise = flow.space.noise(shape, dtype=flow.units.loc.dtype, generator=generator)
        return noise.view(shape + flow.space.shape)

    @torch.no_grad()
    def _decode(self, noise: Tensor, context: Tensor | None) -> Tensor:
        """The latents that ``noise`` leads to."""
        return self.density_.to_values(self.density_.given(context).decode(noise), context)[0]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "density_")
