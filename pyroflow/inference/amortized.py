"""A posterior for any observation, learned from a model's own simulations."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Self

import pyro
import torch
from pyro import poutine
from torch import Tensor, nn

from pyroflow.core.checks import check_count, check_size
from pyroflow.core.modes import fitting
from pyroflow.core.module import Module
from pyroflow.core.rows import take_rows
from pyroflow.flows.guards import weighting
from pyroflow.inference.handlers import Until
from pyroflow.inference.importance import WeightedDraws, defensive_noise, pareto_k_limit
from pyroflow.inference.simulation import Observation, Simulator
from pyroflow.nn.networks import SetEncoder
from pyroflow.recipes.density import FittedDensity
from pyroflow.recipes.holdout import split_rows
from pyroflow.training.progress import History
from pyroflow.training.ranks import alone

MIN_SIMULATIONS = 50


@fitting()
def amortize(
    model: Callable[..., Any],
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    num_simulations: int = 10_000,
    latents: Iterable[str] | None = None,
    observed: Iterable[str] | None = None,
    parallel: bool = False,
    encoder: nn.Module | None = None,
    steps: int | None = None,
    progress: bool = True,
) -> "AmortizedGuide":
    """Train a flow on a model's simulations, and return it as a guide for any observation.

    Args:
        model: A Pyro model with continuous latents, which may be constrained.
        args: Example arguments. The observed values in them only give the shapes; all else, such
            as covariates, stays fixed.
        kwargs: Example keyword arguments.
        num_simulations: How many times to run the model. Runs that are not finite are dropped.
        latents: The sites to infer; all unobserved ones by default. The rest are integrated out.
        observed: The sites to condition on; those with ``obs=`` by default. A simulator with no
            likelihood can name a ``pyro.deterministic`` site.
        parallel: Simulate many runs at once, in a batch dimension on the left. It is far faster,
            and needs a model that broadcasts.
        encoder: Summarises the standardised observations: ``(n, C)``, or ``(n, items, C)`` if the
            model observes one plate of identically distributed items. The default for such a
            plate is a :class:`~pyroflow.nn.SetEncoder`.
        steps: The most training steps, rounded up to whole epochs. The default grows with the
            root of ``num_simulations``.
        progress: Whether to show a progress bar.
    """
    check_count("num_simulations", num_simulations, MIN_SIMULATIONS)
    if steps is not None:
        check_count("steps", steps)
    if not isinstance(args, tuple):
        raise TypeError(f"args is a {type(args).__name__}. Pass the model's arguments as a tuple.")
    simulator = Simulator(model, (args, dict(kwargs or {})), parallel).survey(latents, observed)
    check_size("num_simulations", num_simulations, sum(map(math.prod, simulator.shapes.values())))
    vectors, context = pairs = simulator.simulate(num_simulations)
    if (count := len(vectors)) < MIN_SIMULATIONS:
        raise ValueError(
            f"Only {count} of {num_simulations} simulations are finite. Narrow the priors."
        )
    if encoder is None and simulator.items:
        encoder = SetEncoder(context.shape[-1])
    density = FittedDensity.of(*pairs, encoder=encoder)
    density.flow.to(simulator.device)
    training, validation = (
        take_rows(pairs, rows) for rows in split_rows(torch.arange(count), None)
    )
    with alone():
        history = density.train_on(training, validation, steps, progress=progress)
    return AmortizedGuide(simulator, density.requires_grad_(False), history)


class AmortizedGuide(Module):
    """What :func:`amortize` returns: a Pyro guide that takes the model's arguments.

    Its weights are frozen. :meth:`sample` and :meth:`importance_sample` solve for all their draws
    at once, and so are much faster than calling it in a loop.

    Attributes:
        history: The flow's training curves.
    """

    def __init__(self, simulator: Simulator, density: FittedDensity, history: History) -> None:
        super().__init__()
        self.simulator, self.density, self.history = simulator, density, history

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        simulator = self.simulator
        with fitting():  # under autocast the model would seem to have changed
            (args, kwargs), _, context = simulator.observe((args, kwargs))
        with poutine.block():  # it keeps particles to the left of all the model's plates
            plates = [pyro.plate(f"amortized_{k}", 1, dim=-1 - k) for k in range(simulator.depth)]
        with ExitStack() as stack:
            for plate in plates:
                stack.enter_context(plate)
            flow = self.density.given(context[0])
            residuals = pyro.sample("amortized", flow, infer={"is_auxiliary": True})
            vectors, log_volume = self.density.to_values(residuals.cpu(), context)
            log_volume = log_volume.view(residuals.shape[:-1]).to(residuals)
            pyro.factor("amortized_volume", -log_volume, has_rsample=True)
        draws = residuals.shape[: residuals.dim() - 1 - simulator.depth]
        assign = simulator.assign(vectors.reshape(*draws, -1), as_guide=True)
        with assign, Until(simulator.latents):  # the model supplies the plates and supports
            simulator.model(*args, **kwargs)
        return assign.values

    @fitting()
    @torch.no_grad()
    def sample(
        self,
        *args: Any,
        num_samples: int = 1000,
        observation: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> dict[str, Tensor]:
        """Posterior draws by site, given the model's arguments or an ``observation`` by site.

        It simulates only to read and check the arguments, and not for each draw.
        """
        count = check_size("num_samples", num_samples, sum(self.simulator.sizes))
        arguments, _, context = self._observe(args, kwargs, observation)
        residuals = self.density.given(context[0]).sample((count,))
        vectors, _ = self.density.to_values(residuals.cpu(), context)
        return self.simulator.constrain(vectors, arguments)

    @fitting()
    @torch.no_grad()
    @weighting("importance sampling")
    def importance_sample(
        self,
        *args: Any,
        num_samples: int = 4000,
        observation: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> WeightedDraws:
        """Draws weighted by the model's true joint density. It warns if Pareto k is too high."""
        check_size(
            "num_samples", check_count("num_samples", num_samples, 25), sum(self.simulator.sizes)
        )
        arguments, data, context = self._observe(args, kwargs, observation)
        flow = self.density.given(context[0])
        noise, widening = defensive_noise(num_samples, flow.event_shape[0])
        residuals, log_q = flow.decode_and_log_prob(noise.to(self.density.flow.units.loc))
        log_q = log_q.cpu() + widening
        vectors, log_volume = self.density.to_values(residuals.cpu(), context)
        samples, log_p = self.simulator.log_joint(vectors, arguments, data)
        draws = WeightedDraws(
            samples, (log_p + log_volume - log_q).nan_to_num(-torch.inf, neginf=-torch.inf)
        )
        if draws.pareto_k > pareto_k_limit(num_samples):
            warnings.warn(
                f"Pareto k is {draws.pareto_k:.2f}, so the weights cannot correct the guide for "
                "this observation. Train on more simulations, and check that the prior can "
                "produce data like these.",
                RuntimeWarning,
                stacklevel=5,
            )
        return draws

    @fitting()
    @torch.no_grad()
    @weighting("importance sampling")
    def log_joint(self, vectors: Tensor, context: Tensor) -> Tensor:
        """The model's log density of unconstrained latents ``(n, D)`` and one simulation's data."""
        simulator = self.simulator
        return simulator.log_joint(vectors, simulator.arguments, simulator.by_site(context))[1]

    def _observe(self, args: Any, kwargs: Any, given: Mapping[str, Any] | None) -> Observation:
        return self.simulator.observe((args, kwargs) if args or kwargs else None, given)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        """``to`` moves the flow and the example. The rest is float64, which Apple's GPUs lack."""
        flow = self.density.flow
        before = flow.units.loc.device
        if (after := flow._apply(*args, **kwargs).units.loc.device) != before:
            self.simulator.move(after)
        return self
