"""Where a flow starts. Draws and densities here are of flat, standardised points."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Independent

from pyroflow.core.checks import check_finite, checks_values
from pyroflow.core.modes import forked
from pyroflow.core.module import HoldsData
from pyroflow.core.rows import as_tensors
from pyroflow.geometry.manifold import Manifold
from pyroflow.nn.standardizer import Standardizer


class Source(nn.Module):
    """The space's own source: standard Normal where it is flat, and uniform where it is curved."""

    def __init__(self, space: Manifold) -> None:
        super().__init__()
        self.space = space
        self.units = Standardizer(*space.shape, only=space.flat_coordinates().view(space.shape))

    @staticmethod
    def of(source: Any, space: Manifold) -> "Source":
        if source is None:
            return Source(space)
        if isinstance(source, Distribution):
            return _DistributionSource(source, space)
        return _DataSource(source, space)

    @property
    def given(self) -> Any:
        """What :meth:`of` was given."""
        return None

    def sample(self, count: int) -> Tensor:
        return self.space.noise((count,), dtype=self.units.loc.dtype, device=self.units.loc.device)

    def log_prob(self, x: Tensor) -> Tensor:
        return self.space.noise_log_prob(x)

    def why_no_density(self) -> str | None:
        return None

    def _standardized(self, draws: Tensor) -> Tensor:
        flat = self.units(draws.to(self.units.loc)).reshape(len(draws), self.space.size)
        return self.space.project(flat)


class _DistributionSource(Source):
    def __init__(self, distribution: Distribution, space: Manifold) -> None:
        super().__init__(space)
        own = distribution.batch_shape + distribution.event_shape
        if own != space.shape[max(0, len(space.shape) - len(own)) :] or getattr(
            distribution.support, "is_discrete", False
        ):
            raise ValueError(
                f"source is {distribution!r}. Pass a continuous distribution over scalars, or over "
                f"points of shape {space.shape}."
            )
        batch_shape = space.shape[: len(space.shape) - len(distribution.event_shape)]
        self.distribution = Independent(distribution.expand(batch_shape), len(batch_shape))
        with forked(0):
            draws = self.distribution.sample((1024,))
        check_points("source", draws, space)
        if (space.project(draws.reshape(1024, -1)) - draws.reshape(1024, -1)).abs().max() > 0.1:
            raise ValueError(
                f"source is {distribution!r}, whose draws wrap around {space!r}, so its density "
                "is not theirs. Pass one over angles from -pi to pi, such as VonMises."
            )
        self.example = draws[0]
        # Quantiles stand in for the mean and deviation, which a heavy tail may not have.
        self.units.observe(draws.sort(0).values[[162, 861]]).settle()

    @property
    def given(self) -> Any:
        return self.distribution.base_dist

    def sample(self, count: int) -> Tensor:
        return self._standardized(self.distribution.sample((count,)))

    def log_prob(self, x: Tensor) -> Tensor:
        points = self.units.inverse(x.reshape(len(x), *self.space.shape)).to(self.example)
        if not len(points):
            return x.new_zeros(0)
        inside = self.distribution.support.check(points)
        points = torch.where(inside.view(-1, *[1] * len(self.space.shape)), points, self.example)
        log_prob = self.distribution.log_prob(points).masked_fill(~inside, -torch.inf)
        return log_prob.to(x) + self.units.scale.log().sum()


class _DataSource(Source, HoldsData):
    rows: Tensor

    def __init__(self, rows: Any, space: Manifold) -> None:
        super().__init__(space)
        rows = as_tensors("source", rows)
        if not isinstance(rows, Tensor) or rows.shape[1:] != space.shape or not rows.numel():
            found = tuple(rows.shape) if isinstance(rows, Tensor) else type(rows).__name__
            raise ValueError(
                f"source is {found}. Pass a torch distribution, or rows of shape {space.shape}."
            )
        self.register_buffer("rows", rows.detach().to(self.units.loc, copy=True))
        check_points("source", self.rows, space)
        self.units.observe(self.rows).settle()

    @property
    def given(self) -> Any:
        return self.rows

    def sample(self, count: int) -> Tensor:
        return self._standardized(self.rows[torch.randint(len(self.rows), (count,))])

    def why_no_density(self) -> str:
        return (
            "its source is a data set, which has no density to carry along. Use it to transport "
            "points, or give it a distribution as its source"
        )


def check_points(name: str, x: Tensor, space: Manifold) -> None:
    """Refuse points, of shape ``(..., *space.shape)``, that are off the manifold."""
    check_finite(name, x)
    if not checks_values() or space.flat_coordinates().all():
        return
    flat = x.detach().reshape(-1, space.size)
    if len(off := (~space.contains(flat)).nonzero()):
        raise ValueError(
            f"{name} has {len(off)} points off {space!r}, the first at position {off[0].item()}: "
            f"{flat[off[0, 0], :12].tolist()}. Points must be {space.rule}."
        )
