"""What the flow estimators share: seeding, the validation split and decoding."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.model_selection import GroupShuffleSplit
from sklearn.utils import check_consistent_length, check_random_state
from torch import Tensor

from pyroflow.checks import check_count
from pyroflow.geometry.manifold import Manifold
from pyroflow.inference.density import FittedDensity, validation_size
from pyroflow.rows import take_rows

MIN_ROWS = 5


class FlowEstimator(BaseEstimator):
    max_steps: int | None
    random_state: Any
    verbose: bool

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        """A private generator for the fit, and no fitted state left behind if it fails."""
        try:
            if self.max_steps is not None:
                check_count("max_steps", self.max_steps)
            with torch.random.fork_rng(), torch.enable_grad():
                torch.manual_seed(_seed(self.random_state))
                yield
        except BaseException:
            for name in [name for name in vars(self) if name.endswith("_")]:
                delattr(self, name)
            raise

    def _train(self, rows: Any, held_out: Any, groups: Any, space: Manifold | None = None) -> None:
        """Fit to a pair of values and context, validating on ``held_out`` or else on a part."""
        count = len(rows[0])
        order, size = torch.randperm(count), validation_size(count)
        if held_out is not None and groups is not None:
            raise ValueError("Both groups and X_val are given. Pass one of them.")
        if groups is not None:
            check_consistent_length(rows[0], groups)
            codes = np.unique(np.asarray(groups).astype(str), return_inverse=True)[1]
            if not codes.any():
                raise ValueError(
                    "groups has one value, so none can be held out. Pass at least two."
                )
            splitter = GroupShuffleSplit(1, test_size=size / count, random_state=int(order[0]))
            kept, held = map(torch.as_tensor, next(splitter.split(codes, groups=codes)))
        else:
            kept, held = order[size if held_out is None else 0 :], order[:size]
        values, context = take_rows(rows, order)
        density = FittedDensity(values, context, space)
        validation = held_out or take_rows(rows, held)
        self.history_ = density.train_on(
            take_rows(rows, kept), validation, self.max_steps, self.verbose
        )
        self.density_ = density.eval()

    def _noise(self, shape: tuple[int, ...], random_state: Any) -> Tensor:
        seed = _seed(self.random_state if random_state is None else random_state)
        flow = self.density_.flow
        generator = torch.Generator().manual_seed(seed)
        noise = flow.space.noise(shape, dtype=flow.units.loc.dtype, generator=generator)
        return noise.view(shape + flow.space.shape)

    @torch.no_grad()
    def _decode(self, noise: Tensor, context: Tensor | None) -> Tensor:
        return self.density_.to_values(self.density_.given(context).decode(noise), context)[0]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "density_")


def _seed(random_state: Any) -> int:
    source = np.random.RandomState() if random_state is None else check_random_state(random_state)
    return int(source.randint(2**31 - 1))
