"""The Flow module."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast

import pyro
import torch
from pyro.distributions import TransformedDistribution
from torch import Tensor, nn
from torch.distributions import ComposeTransform, Distribution, biject_to, constraints
from torch.distributions.constraints import Constraint

from pyroflow.core.checks import check_count, check_finite, check_trailing
from pyroflow.core.modes import evaluating
from pyroflow.core.module import Module, program_method
from pyroflow.flows.distribution import FlowDistribution
from pyroflow.flows.dynamics import Dynamics
from pyroflow.flows.paths import LinearPath, Path
from pyroflow.flows.solver import Solver
from pyroflow.flows.sources import Source
from pyroflow.geometry.manifold import Euclidean, Manifold
from pyroflow.nn.dense_field import DenseField
from pyroflow.nn.fields import Field
from pyroflow.nn.heads import event_shape
from pyroflow.nn.standardizer import KeepsOnHost, Standardizer

MAX_EXACT_DIMENSION = 256


class Flow(Module, KeepsOnHost):
    """A continuous normalising flow, trained by conditional flow matching.

    Calling it gives a Pyro distribution with ``sample``, ``rsample`` and an exact ``log_prob``.
    Wrap the model in :func:`~pyroflow.matching` to train with no ODE solve. A new flow is its
    source. It learns the units of observed data, and of a context that is data, from the first
    10,000 rows that it is trained on.

    Only a flat space with the default path, coupling and source has a bound on its log density.
    Other flows can be matched at observed sites whose context is data, and refuse elsewhere.

    Args:
        features: The size or shape of one value, or the manifold that it lies on.
        context: The size or shape of one context; 0 for none.
        support: A constraint such as ``constraints.positive``; the flow runs in its
            unconstrained space.
        source: A torch distribution, or the rows of a second data set.
        path: How noise turns into data.
        coupling: ``OptimalTransport()``, or any function from noise and data to a permutation
            of the noise. A flow with a context pairs them independently, as by default: the
            noise must not depend on the context.
        times: How many times t to draw for each row. The default is 1, or more for few rows.
        time_distribution: A distribution on (0, 1) for t, in place of the stratified uniform.
        hidden: The width of the default network, a :class:`~pyroflow.nn.DenseField`.
        depth: Its hidden layers. More fit better, but past 2 the cost of a density grows with
            the dimension.
        field: Your own :class:`~pyroflow.nn.Field`, in place of the default.
        encoder: Maps contexts ``(n, *context)``, as they are given, to features ``(n, H)``.
        solver: How to integrate the ODE.
        trace: ``"stochastic"`` makes ``log_prob`` Hutchinson's unbiased estimate, for dimensions
            where the exact one is refused.
        name: Its name in Pyro's parameter store.

    >>> d = Flow(features=2, context=3)(torch.zeros(5, 3))
    >>> d.sample((7,)).shape, d.log_prob(torch.zeros(2)).shape
    (torch.Size([7, 5, 2]), torch.Size([5]))
    """

    on_host = "distilled_steps"
    distilled_steps: Tensor

    def __init__(
        self,
        features: int | Sequence[int] | Manifold,
        context: int | Sequence[int] = 0,
        *,
        support: Constraint | None = None,
        source: Any = None,
        path: Path = LinearPath(),
        coupling: Callable[[Tensor, Tensor], Tensor] | None = None,
        times: int | None = None,
        time_distribution: Distribution | None = None,
        hidden: int = 128,
        depth: int = 2,
        field: Field | None = None,
        encoder: nn.Module | None = None,
        solver: Solver = Solver(),
        trace: Literal["exact", "stochastic"] = "exact",
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        _check_types(path=(path, Path), solver=(solver, Solver), field=(field, Field | None))
        _check_types(encoder=(encoder, nn.Module | None), support=(support, Constraint | None))
        if coupling is not None and not callable(coupling):
            raise TypeError(f"coupling is {coupling!r}. Pass pf.OptimalTransport(), or None.")
        if trace not in ("exact", "stochastic"):
            raise ValueError(f"trace is {trace!r}. Pass 'exact' or 'stochastic'.")
        self.shape, self.space = _shape_and_space(features, support)
        self.context, self.context_shape = context, _context_shape(context, encoder)
        path.check(self.space)
        self.support, self.path, self.solver, self.trace = support, path, solver, trace
        self.source = Source.of(source, self.space)
        self.coupling = coupling if self.context_shape is None else None
        self.times = None if times is None else check_count("times", times)
        self.time_distribution = _checked_times(time_distribution)
        flat = isinstance(self.space, Euclidean)
        self.has_bound = flat and source is None and self.coupling is None and path == LinearPath()

        self.encoder = encoder
        self.context_units = None
        if self.context_shape is not None and encoder is None:
            self.context_units = Standardizer(*self.context_shape)
        if field is None:
            outputs = None if flat else self.space.num_fields
            sizes = self.space.num_inputs, self._context_features()
            field = DenseField(*sizes, hidden=hidden, depth=depth, outputs=outputs)
        self.field = field
        shape = self.space.shape
        only = None if flat else self.space.flat_coordinates().view(shape)
        self.units = Standardizer(*(field.units_shape(shape) if flat else shape), only=only)
        self.register_buffer("distilled_steps", torch.zeros(()))

    def derived_arguments(self) -> dict[str, Any]:
        features = self.space if self.support is None else self.shape
        return {"features": features, "source": self.source.given, "hidden": ..., "depth": ...}

    def forward(self, context: Tensor | None = None) -> Any:
        """The distribution given ``context`` ``(..., *C)``; its batch shape is ``(...)``."""
        if self.context_shape is None and context is not None:
            raise ValueError(
                "This flow has context=0 but was given one. Call flow(), or build it with "
                "context set to the size of the last dimension."
            )
        if self.context_shape is not None:
            if context is None:
                raise ValueError(
                    f"context is None. Pass a tensor that ends in {self.context_shape}."
                )
            check_finite("context", check_trailing("context", context, self.context_shape))
        distribution = FlowDistribution(self, context)
        if self.support is None:
            return distribution
        return TransformedDistribution(distribution, [_Onto(self.support)])

    @program_method
    def model(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        """The rows of ``x`` as independent draws, so that ``pf.fit(flow, x)`` works."""
        if check_trailing("x", x, self.shape).dim() != 1 + len(self.shape):
            raise ValueError(f"x has shape {tuple(x.shape)}. Pass rows of shape {self.shape}.")
        with pyro.plate("data", len(x)):
            return pyro.sample("x", self(context), obs=x)

    def guide(self, x: Tensor, context: Tensor | None = None) -> None:
        """Empty: :meth:`model` has no latent site."""

    @property
    def dynamics(self) -> Dynamics:
        steps = int(self.distilled_steps)
        solver = Solver("euler", steps) if steps else self.solver
        stochastic = self.trace == "stochastic"
        return Dynamics(self.field, self.space, self.source, solver, self.has_bound, stochastic)

    def embed(self, context: Tensor | None) -> Tensor | None:
        """All the work on rows of context that a solve needs only once."""
        if context is None:
            return self.field.embed(None)
        if self.context_units is not None:
            return self.field.embed(self.context_units(context).reshape(len(context), -1))
        if context.is_floating_point():
            context = context.to(self.units.loc.dtype)
        return self.field.embed(self.encoder(context))  # type: ignore[misc]

    def why_no_density(self) -> str | None:
        """The reason and remedy if ``log_prob`` would refuse, and otherwise ``None``."""
        if steps := int(self.distilled_steps):
            return (
                f"it is distilled to {steps} steps, and its samples no longer follow an ODE. Score "
                "points with the flow that it was distilled from"
            )
        size = self.space.num_fields
        cheap = self.trace == "stochastic" or self.field.closed_form or size <= MAX_EXACT_DIMENSION
        if not cheap:
            return (
                f"an exact density takes a pass through this network for each of {size} "
                f'dimensions, and the limit is {MAX_EXACT_DIMENSION}. Pass trace="stochastic" for '
                "an unbiased estimate"
            )
        return self.source.why_no_density()

    def _context_features(self) -> int:
        if self.context_shape is None:
            return 0
        if self.encoder is None:
            return math.prod(self.context_shape)
        lookup = any(isinstance(layer, nn.Embedding) for layer in self.encoder.modules())
        like = next(self.encoder.parameters(), torch.empty(0))
        example = like.new_zeros((2, *self.context_shape), dtype=torch.long if lookup else None)
        with torch.no_grad(), evaluating(self.encoder):
            shape = tuple(self.encoder(example).shape)
        if shape[:-1] != (2,):
            raise ValueError(f"encoder returned {shape} for 2 rows. It must give (rows, features).")
        return shape[1]


class _Onto(ComposeTransform):
    """``biject_to``, whose own codomain is all reals for a half-line or an interval."""

    def __init__(self, support: Constraint) -> None:
        super().__init__([biject_to(support)])
        self.support = support

    @constraints.dependent_property(is_discrete=False)
    def codomain(self) -> Constraint:
        return self.support


def _check_types(**arguments: tuple[object, Any]) -> None:
    for name, (value, kind) in arguments.items():
        if not isinstance(value, kind):
            wanted = getattr(kind, "__args__", [kind])[0].__name__
            raise TypeError(f"{name} is a {type(value).__name__}. Pass an instance of {wanted}.")


def _shape_and_space(features: Any, support: Constraint | None) -> tuple[tuple[int, ...], Manifold]:
    space = features if isinstance(features, Manifold) else Euclidean(*event_shape(features))
    if support is None:
        return space.shape, space
    if not isinstance(space, Euclidean):
        raise ValueError(f"support is {support}, but {space!r} is curved. Pass only one of them.")
    try:
        return space.shape, Euclidean(*biject_to(support).inverse_shape(space.shape))
    except NotImplementedError:
        raise ValueError(
            f"support is {support}, which Pyro cannot map to real numbers. Pass a continuous one."
        ) from None


def _context_shape(context: Any, encoder: nn.Module | None) -> tuple[int, ...] | None:
    if isinstance(context, Sequence):
        return tuple(check_count("context", size) for size in context)
    if check_count("context", context, 0):
        return (int(context),)
    if encoder is not None:
        raise ValueError("encoder is given, but context is 0. Pass the shape of its input.")
    return None


def _checked_times(distribution: Distribution | None) -> Distribution | None:
    if distribution is None:
        return None
    _check_types(time_distribution=(distribution, Distribution))
    inside, outside = torch.tensor([1e-6, 0.5, 1 - 1e-6]), torch.tensor([-1e-6, 1 + 1e-6])
    scalar = not (distribution.batch_shape or distribution.event_shape)
    check = cast(Constraint, distribution.support).check
    if not (scalar and check(inside).all() and not check(outside).any()):
        raise ValueError(
            f"time_distribution is {distribution!r}. Pass one over a single number that covers "
            "exactly (0, 1), such as Beta(1, 0.5)."
        )
    return distribution
