"""A flow fitted to rows with no tuning: the engine of the estimators and of ``amortize``."""

import copy
import math
from typing import Any

import torch
from pyro.distributions import Kumaraswamy
from torch import Tensor, nn

from pyroflow.core.rows import take_rows
from pyroflow.flows.flow import Flow
from pyroflow.geometry.manifold import Euclidean, Manifold
from pyroflow.nn.dense_field import DenseField
from pyroflow.nn.standardizer import RobustStandardizer, Standardizer
from pyroflow.recipes.gaussian import LinearGaussian
from pyroflow.training.fit import fit
from pyroflow.training.progress import History

BATCH_SIZE = 256
DEPTH = 6
MAX_DEEP_DIMENSION = 64
MAX_STEPS = 30_000
FURTHEST = 1e12  # standard deviations; a row beyond gets the score of one there
# Nats. A flow that memorises fails badly on rare rows, which few validation rows may not include.
UNSEEN_LOSS = 10.0
FIRST_LOOK = 250
VALIDATION_COST = 25  # rows to train on for each row validated, which keeps validation to a tenth


class FittedDensity(nn.Module):
    """p(values | context): the best linear Gaussian, and a flow over its residuals.

    The flow is kept only if it clearly beats that Gaussian on the validation rows. On a curved
    space the source takes the Gaussian's place.
    """

    def __init__(
        self,
        base: "LinearGaussian | FlatUnits",
        flow: Flow,
        context_units: RobustStandardizer | None,
    ) -> None:
        super().__init__()
        self.base, self.flow, self.context_units = base, flow, context_units

    @classmethod
    def of(
        cls,
        values: Tensor,
        context: Tensor | None,
        space: Manifold | None = None,
        encoder: nn.Module | None = None,
    ) -> "FittedDensity":
        """With the Gaussian fitted, and the flow untrained.

        Args:
            values: ``(n, *space.shape)``, in float64, in random order.
            context: ``(n, C)``, exchangeable items ``(n, items, C)``, or ``None``.
            space: Where the values lie; flat by default.
            encoder: Maps the standardised context to features.
        """
        base: LinearGaussian | FlatUnits
        if space is None or isinstance(space, Euclidean):
            base, space = LinearGaussian.best(values, _pooled(context)), Euclidean(values.shape[1])
        else:
            flat = space.flat_coordinates().view(space.shape)
            base = FlatUnits(Standardizer(*space.shape, only=flat).double().observe(values))
        if context is None:
            return cls(base, _default_flow(space, None, encoder), None)
        units = RobustStandardizer.of(context.flatten(0, -2), compress=True)
        return cls(base, _default_flow(space, context.shape[1:], encoder), units)

    def train_on(
        self, training: Any, validation: Any, steps: int | None, **options: Any
    ) -> History:
        """Fit the flow. ``training`` and ``validation`` are pairs of values and context."""
        rows, untrained = len(training[0]), copy.deepcopy(self.flow.state_dict())
        # Flows on curved spaces learn more slowly, having no Gaussian to start from.
        steps = steps or min(MAX_STEPS, round((150 if self.flow.has_bound else 400) * rows**0.5))
        epochs = math.ceil(steps / math.ceil(rows / BATCH_SIZE))
        held_out = self._for_flow(*validation)
        sparing = math.ceil(VALIDATION_COST * len(validation[0]) / rows) if rows > 2000 else 1
        history = fit(
            self.flow,
            self._for_flow(*training),
            validation=held_out,
            epochs=epochs,
            batch_size=BATCH_SIZE,
            learning_rate=3e-3 if self.flow.has_bound else 1.5e-3,
            validate_every=max(sparing, epochs // (50 if self.flow.has_bound else 15)),
            patience=10 if self.flow.has_bound else 4,
            **options,
        )
        self.flow.to(held_out[0].device)
        held_out = take_rows(held_out, slice(max(500, 16_000 // self.flow.space.dimension)))
        # Exact densities are dear, and with many rows a few of them often leave no doubt.
        few = take_rows(held_out, slice(FIRST_LOOK))
        clear = len(validation[0]) >= 4 * FIRST_LOOK and self._beats_source(few, errors=5)
        if not (clear or self._beats_source(held_out, errors=2)):
            self.flow.load_state_dict(untrained)
            history.best_epoch = 0
        return history

    @torch.no_grad()
    def _beats_source(self, rows: Any, errors: float) -> bool:
        """Whether the flow gains so many standard errors over an untrained one."""
        x, context = rows
        source = self.flow.source.log_prob(self.flow.space.project(x.flatten(1)))
        gain = self.flow(context).log_prob(x) - source
        error = float(gain.std()) * math.sqrt(len(gain)) if len(gain) > 1 else math.inf
        # In one dimension there is little room to memorise, and the Gaussian misses much.
        if self.flow.space.dimension == 1:
            return bool(gain.sum() > max(errors / 2 * error, UNSEEN_LOSS))
        return bool(gain.sum() > errors * error + UNSEEN_LOSS)

    def given(self, context: Tensor | None) -> Any:
        """The flow's distribution over the residuals."""
        return self.flow(self._standardized(context))

    def log_prob(self, values: Tensor, context: Tensor | None) -> Tensor:
        residuals, log_volume = self.base.to_residuals(values, _pooled(context))
        residuals = residuals.clamp(-FURTHEST, FURTHEST)
        return self.given(context).log_prob(residuals).double() - log_volume

    def to_values(self, residuals: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor]:
        """Draws of :meth:`given` in the data's units, and the log volume that this adds."""
        return self.base.to_values(residuals, _pooled(context))

    def _for_flow(self, values: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor | None]:
        values, _ = self.base.to_residuals(values, _pooled(context), jitter=True)
        return values.to(self.flow.units.loc), self._standardized(context)

    def _standardized(self, context: Tensor | None) -> Tensor | None:
        if self.context_units is None:
            return None
        return self.context_units(context).to(self.flow.units.loc)


class FlatUnits(nn.Module):
    """The Gaussian's stand-in on a curved space: it standardises any flat coordinates."""

    def __init__(self, units: Standardizer) -> None:
        super().__init__()
        self.units = units

    def to_residuals(self, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.units(values), self.units.scale.log().sum()

    def to_values(self, residuals: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return self.units.inverse(residuals), self.units.scale.log().sum()


def _pooled(context: Tensor | None) -> Tensor | None:
    return context.mean(1) if context is not None and context.dim() == 3 else context


def _default_flow(space: Manifold, context: Any, encoder: nn.Module | None) -> Flow:
    flat = isinstance(space, Euclidean)
    # Late times set the fine detail, so they are drawn more often: 1 - t is a power of a uniform.
    options: dict[str, Any] = {"time_distribution": Kumaraswamy(1.0, 1 / 2 if flat else 1 / 3)}
    if not flat and space.dimension <= 2:
        sizes = {"outputs": space.num_fields, "depth": DEPTH, "max_frequency": 100.0}
        options["field"] = DenseField(space.num_inputs, **sizes)  # type: ignore[arg-type]
    deep = space.dimension <= MAX_DEEP_DIMENSION
    shape = 0 if context is None else tuple(context)
    flow = Flow(
        space,
        shape,
        depth=DEPTH if deep else 2,
        hidden=128 if deep else 256,
        encoder=encoder,
        **options,
    )
    flow.units.settle()
    if flow.context_units is not None:
        flow.context_units.settle()
    return flow
