"""A posterior for any observation, learned from a model's own simulations."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor, nn

from pyroflow.checks import check_count, check_size
from pyroflow.inference.density import FittedDensity, validation_size
from pyroflow.inference.importance import WeightedDraws, defensive_noise, pareto_k_limit
from pyroflow.inference.simulation import Assign, Simulator
from pyroflow.module import Module
from pyroflow.nn.networks import SetEncoder
from pyroflow.rows import take_rows
from pyroflow.training.ranks import alone
from pyroflow.training.run import History
from pyroflow.training.sites import is_data

MIN_SIMULATIONS = 50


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
    simulator = Simulator(model, (args, dict(kwargs or {})), latents, observed, parallel)
    check_size("num_simulations", num_simulations, sum(map(math.prod, simulator.shapes.values())))
    vectors, context = pairs = simulator.simulate(num_simulations)
    if (count := len(vectors)) < MIN_SIMULATIONS:
        raise ValueError(
            f"Only {count} of {num_simulations} simulations are finite. Narrow the priors."
        )
    if encoder is None and simulator.items:
        encoder = SetEncoder(context.shape[-1])
    density = FittedDensity(*pairs, encoder=encoder).to(vectors.device)
    held = validation_size(count)
    training, validation = take_rows(pairs, slice(held, None)), take_rows(pairs, slice(held))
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
        context = simulator.observation((args, kwargs))
        with poutine.block():  # it keeps particles to the left of all the model's plates
            plates = [pyro.plate(f"amortized_{k}", 1, dim=-1 - k) for k in range(simulator.depth)]
        with ExitStack() as stack:
            for plate in plates:
                stack.enter_context(plate)
            flow = self.density.given(context[0])
            residuals = pyro.sample("amortized", flow, infer={"is_auxiliary": True})
            vectors, log_volume = self.density.to_values(residuals, context)
            log_volume = log_volume.view(residuals.shape[:-1]).to(residuals)
            pyro.factor("amortized_volume", -log_volume, has_rsample=True)
        draws = residuals.shape[: residuals.dim() - 1 - simulator.depth]
        with Assign(simulator, vectors.reshape(*draws, -1), as_guide=True) as assigned:
            simulator.model(*args, **kwargs)
        return assigned.values

    @torch.no_grad()
    def sample(
        self,
        *args: Any,
        num_samples: int = 1000,
        observation: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> dict[str, Tensor]:
        """Posterior draws by site, given the model's arguments or an ``observation`` by site."""
        arguments = self._arguments(args, kwargs)
        context = self.simulator.observation(arguments, observation)
        residuals = self.density.given(context[0]).sample(
            (check_count("num_samples", num_samples),)
        )
        vectors, _ = self.density.to_values(residuals, context)
        return self._run(self.simulator.model, vectors, arguments, score=False)[0]

    @torch.no_grad()
    def importance_sample(
        self,
        *args: Any,
        num_samples: int = 4000,
        observation: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> WeightedDraws:
        """Draws weighted by the model's true joint density. It warns if Pareto k is over 0.7."""
        check_size(
            "num_samples", check_count("num_samples", num_samples, 25), sum(self.simulator.sizes)
        )
        arguments = self._arguments(args, kwargs)
        context = self.simulator.observation(arguments, observation)
        flow = self.density.given(context[0])
        noise, widening = defensive_noise(num_samples, flow.event_shape[0])
        residuals, log_q = flow.decode_and_log_prob(noise.to(context))
        log_q = log_q + widening.to(log_q)
        vectors, log_volume = self.density.to_values(residuals, context)
        given = {name: torch.as_tensor(value) for name, value in (observation or {}).items()}
        model = poutine.condition(self.simulator.model, given)
        samples, log_p = self._run(model, vectors, arguments, score=True)
        draws = WeightedDraws(
            samples, (log_p + log_volume - log_q).nan_to_num(-torch.inf, neginf=-torch.inf)
        )
        if draws.pareto_k > pareto_k_limit(num_samples):
            warnings.warn(
                f"Pareto k is {draws.pareto_k:.2f}, so the weights cannot correct the guide for "
                "this observation. Train on more simulations, and check that the prior can "
                "produce data like these.",
                RuntimeWarning,
                stacklevel=3,
            )
        return draws

    @torch.no_grad()
    def log_joint(self, vectors: Tensor, context: Tensor) -> Tensor:
        """The model's log density of unconstrained latents ``(n, D)`` and one simulation's data."""
        model = poutine.condition(self.simulator.model, self.simulator.by_site(context))
        return self._run(model, vectors, self.simulator.arguments, score=True)[1]

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (args, kwargs) if args or kwargs else self.simulator.arguments

    @pyro.validation_enabled(False)  # a draw that the model cannot take gets no weight
    def _run(
        self, model: Callable[..., Any], vectors: Tensor, arguments: Any, *, score: bool
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Each vector's values by site, and if asked, its unconstrained log joint density."""
        simulator, log_p = self.simulator, vectors.new_zeros(len(vectors))
        values: dict[str, list[Tensor]] = {name: [] for name in simulator.latents}
        for part, draws in simulator.groups(len(vectors)):
            assign = Assign(simulator, vectors[part] if draws else vectors[part][0], as_guide=False)
            sites = simulator.run(assign(model), arguments, draws)
            for name, found in values.items():
                found.append(assign.values[name].reshape(-1, *simulator.shapes[name]))
            for name, site in sites.items() if score else ():
                if name in simulator.observed and site["infer"].get("_deterministic"):
                    raise ValueError(
                        f"Site {name!r} is deterministic, so the model has no likelihood to weight "
                        "by. Use sample()."
                    )
                if name in values or is_data(site):
                    term = site["fn"].log_prob(site["value"]) + assign.log_volume.get(name, 0)
                    log_p[part] += term.reshape(draws or 1, -1).sum(1)
        return {name: torch.cat(found) for name, found in values.items()}, log_p
