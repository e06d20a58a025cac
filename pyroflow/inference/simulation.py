"""A user's model as a simulator of flat latent vectors and observations."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.distributions.util import sum_rightmost
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from pyroflow.inference.predictive import Redraw
from pyroflow.inference.site_checks import are_exchangeable, check_sites, log_density
from pyroflow.modes import evaluating_all, forked
from pyroflow.rows import blocks
from pyroflow.training.sites import is_data, sample_sites

PARALLEL_DRAWS = 2048
EXCHANGEABILITY_RUNS = 200
FINGERPRINT_RUNS = 4


class Simulator:
    """Which sites of a model are inferred and which observed, and how they lie in flat vectors.

    Latents are laid out unconstrained, each through its own support in that very draw, so that a
    bound may depend on another latent.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        latents: Iterable[str] | None,
        observed: Iterable[str] | None,
        parallel: bool,
    ) -> None:
        self.model, self.arguments, self.parallel = model, arguments, parallel
        sites = self.seeded_run(arguments, 0)
        were_data = [name for name, site in sites.items() if "was_observed" in site["infer"]]
        self.observed = were_data if observed is None else list(observed)
        free = [
            n for n, s in sites.items() if not (s["is_observed"] or n in were_data + self.observed)
        ]
        self.latents = free if latents is None else list(latents)
        check_sites(sites, self.latents, self.observed, free)
        dims = [frame.dim for site in sites.values() for frame in site["cond_indep_stack"]]
        self.depth = -min(filter(None, dims), default=0)
        self.shapes = {name: sites[name]["value"].shape for name in self.latents + self.observed}
        self.sizes = [_unconstrain(sites[name]).numel() for name in self.latents]
        self.dtype = sites[self.latents[0]]["value"].dtype
        # A draw can look exchangeable by chance, as when an effect is switched off.
        runs = (self.seeded_run(arguments, seed) for seed in range(EXCHANGEABILITY_RUNS))
        alike = all(are_exchangeable(run, self.latents, self.observed) for run in runs)
        self.items = sites[self.observed[0]]["fn"].batch_shape.numel() if alike else 0
        self._check_supports(sites)
        if parallel:
            self._check_broadcasts()
        example = self._fingerprint(arguments)
        self.example = example if _same(example, self._fingerprint(arguments)) else None

    @property
    def has_likelihood(self) -> bool:
        sites = self.seeded_run(self.arguments, 0)
        return not any(sites[name]["infer"].get("_deterministic") for name in self.observed)

    def by_site(self, context: Tensor) -> dict[str, Tensor]:
        """One row of context as the observed sites' values."""
        shapes = {name: self.shapes[name] for name in self.observed}
        parts = context.to(self.dtype).flatten().split([math.prod(s) for s in shapes.values()])
        return {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}

    def seeded_run(self, arguments: Any, seed: int, draws: int = 0) -> dict[str, Any]:
        """The sites of a simulation, always from the same noise."""
        with forked(seed):
            return self.run(Redraw(is_data)(self.model), arguments, draws)

    def run(self, model: Callable[..., Any], arguments: Any, draws: int = 0) -> dict[str, Any]:
        """The sites of one run out of the caller's sight, or of so many ``draws`` side by side."""
        if draws:
            model = pyro.plate("draws", draws, dim=-self.depth - 1)(model)
        # Without validation, a run that goes wrong gives NaN and can be dropped.
        with torch.no_grad(), poutine.block(), evaluating_all(), pyro.validation_enabled(False):
            return sample_sites(poutine.trace(model).get_trace(*arguments[0], **arguments[1]))

    def groups(self, count: int) -> Iterable[tuple[slice, int]]:
        """The draws that each run makes, and the ``draws`` to pass to :meth:`run`."""
        for part in blocks(count, PARALLEL_DRAWS if self.parallel else 1):
            yield part, len(range(count)[part]) if self.parallel else 0

    def simulate(self, count: int) -> tuple[Tensor, Tensor]:
        """Latents ``(n, D)`` and observations as a context, in float64, of the finite runs."""
        latents, contexts = [], []
        for _, draws in self.groups(count):
            sites = self.run(Redraw(is_data)(self.model), self.arguments, draws)
            parts = [_unconstrain(sites[name]).reshape(draws or 1, -1) for name in self.latents]
            latents.append(torch.cat(parts, 1))
            contexts.append(self._context([sites[n]["value"] for n in self.observed], draws or 1))
        vectors, context = torch.cat(latents).double(), torch.cat(contexts)
        finite = vectors.isfinite().all(1) & context.flatten(1).isfinite().all(1)
        return vectors[finite], context[finite]

    def observation(self, arguments: Any, given: Mapping[str, Any] | None = None) -> Tensor:
        """What the model observes when called so, or else ``given``, as one row of context."""
        if self.example is not None and not _same(self.example, self._fingerprint(arguments)):
            raise ValueError(
                "These arguments change the model itself: its covariates, sizes or parameters. "
                "The guide is amortised over the observed values only, so call pf.amortize again."
            )
        sites, values = self.seeded_run(arguments, 0), []
        for name in self.observed:
            value = sites[name]["infer"].get("obs")
            if (value := (given or {}).get(name, value)) is None:
                raise ValueError(
                    f"The model does not observe {name!r} here. Pass its value to the model, or "
                    f"as observation={{{name!r}: value}}."
                )
            value = torch.as_tensor(value)
            if value.numel() != math.prod(self.shapes[name]) or not value.isfinite().all():
                raise ValueError(
                    f"{name!r} is observed with shape {tuple(value.shape)}. It must be finite, and "
                    f"shaped like its simulations: {tuple(self.shapes[name])}."
                )
            values.append(value)
        return self._context(values, 1)

    def _fingerprint(self, arguments: Any) -> Tensor:
        """Values and densities of a few simulations, which change when the model does."""
        runs = (self.seeded_run(arguments, seed) for seed in range(FINGERPRINT_RUNS))
        parts = [p for run in runs for s in run.values() for p in (s["value"], log_density(s))]
        return torch.cat([part.flatten().double().cpu() for part in parts])

    def _check_supports(self, sites: dict[str, Any]) -> None:
        vector = torch.cat([_unconstrain(sites[name]).flatten() for name in self.latents])
        assign = Assign(self, vector, as_guide=False)
        with forked(1):
            self.run(assign(self.model), self.arguments)
        for name in self.latents:
            if not _same(assign.values[name], sites[name]["value"]):
                raise ValueError(
                    f"The support of {name!r} depends on a site that is not in latents. Add it."
                )

    def _check_broadcasts(self) -> None:
        """Raise unless the last of three draws side by side is as it would be alone."""
        alone, together = (self.seeded_run(self.arguments, 0, draws) for draws in (0, 3))
        inferred = self.latents + self.observed
        sound = all(together[n]["value"].numel() == 3 * alone[n]["value"].numel() for n in inferred)
        random = [name for name, site in alone.items() if not site["is_observed"]]
        if sound:
            last = {n: together[n]["value"][-1].reshape(alone[n]["value"].shape) for n in random}
            alone = self.run(poutine.condition(self.model, last), self.arguments)
            pairs = ((log_density(together[n])[-1], log_density(alone[n])) for n in random)
            sound = all(_same(ours.flatten(), theirs.flatten()) for ours, theirs in pairs)
        if not sound:
            raise ValueError(
                "The model does not broadcast over draws. Index and sum from the right, as in "
                "theta[..., 0], or pass parallel=False."
            )

    def _context(self, values: list[Tensor], draws: int) -> Tensor:
        flat = torch.cat([value.double().reshape(draws, -1) for value in values], 1)
        return flat.unflatten(1, (self.items, -1)) if self.items else flat


class Assign(Messenger):
    """Give the latent sites their values from unconstrained vectors ``(*draws, D)``.

    As a guide, it makes them Delta sites and hides all others.

    Attributes:
        log_volume: By site, the log Jacobian of the map onto its support.
    """

    def __init__(self, simulator: Simulator, vectors: Tensor, *, as_guide: bool) -> None:
        super().__init__()
        parts = vectors.to(simulator.dtype).split(simulator.sizes, -1)
        self.parts = dict(zip(simulator.latents, parts, strict=True))
        self.simulator, self.as_guide = simulator, as_guide
        self.log_volume: dict[str, Tensor] = {}
        self.values: dict[str, Tensor] = {}

    def _process_message(self, msg: Any) -> None:
        if msg["type"] == "sample" and (name := msg["name"]) in self.parts:
            part, shape, event_dim = (
                self.parts[name],
                self.simulator.shapes[name],
                msg["fn"].event_dim,
            )
            if draws := part.shape[:-1]:
                shape = (*draws, *[1] * (self.simulator.depth + event_dim - len(shape)), *shape)
            transform = biject_to(msg["fn"].support)
            free = part.reshape(transform.inverse_shape(torch.Size(shape)))
            self.values[name] = value = transform(free)
            log_volume = transform.log_abs_det_jacobian(free, value)
            log_volume = sum_rightmost(log_volume, log_volume.dim() - value.dim() + event_dim)
            self.log_volume[name] = log_volume
            if self.as_guide:
                msg["fn"] = Delta(value, -log_volume, event_dim)
            else:
                msg["value"] = value
        elif self.as_guide and not site_is_subsample(msg):
            msg["stop"] = True


def _unconstrain(site: Any) -> Tensor:
    return biject_to(site["fn"].support).inv(site["value"])


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.allclose(b, rtol=1e-3, atol=1e-5, equal_nan=True)
