"""A user's model as a simulator of flat latent vectors and observations."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta, Unit
from pyro.distributions.util import sum_rightmost
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from pyroflow.modes import evaluating_all
from pyroflow.rows import blocks
from pyroflow.training.layout import sample_sites

PARALLEL_DRAWS = 2048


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
        sites = self.seeded_run(arguments)
        were_data = [name for name, site in sites.items() if site["infer"].get("was_observed")]
        were_data = [name for name in were_data if not sites[name]["infer"].get("_deterministic")]
        self.observed = were_data if observed is None else list(observed)
        free = [
            n
            for n, s in sites.items()
            if "was_observed" not in s["infer"] and n not in self.observed
        ]
        self.latents = free if latents is None else list(latents)
        _check_sites(sites, self.latents, self.observed, free)
        self.depth = max(
            [0] + [-f.dim for s in sites.values() for f in s["cond_indep_stack"] if f.dim]
        )
        self.shapes = {name: sites[name]["value"].shape for name in self.latents + self.observed}
        self.sizes = [_unconstrain(sites[name]).numel() for name in self.latents]
        self.dtype = sites[self.latents[0]]["value"].dtype
        self.items = _exchangeable_items(sites, self.latents, self.observed)
        example = self._simulated(sites)
        repeatable = torch.equal(example, self._simulated(self.seeded_run(arguments)))
        self.example = example if repeatable else None

    def seeded_run(self, arguments: Any) -> dict[str, Any]:
        """The sites of one simulation, always from the same noise."""
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return self.run(poutine.uncondition(self.model), arguments)

    def run(self, model: Callable[..., Any], arguments: Any, draws: int = 0) -> dict[str, Any]:
        """The sites of one run out of the caller's sight, or of so many ``draws`` side by side."""
        if draws:
            model = pyro.plate("draws", draws, dim=-self.depth - 1)(model)
        with torch.no_grad(), poutine.block(), evaluating_all():
            return sample_sites(poutine.trace(model).get_trace(*arguments[0], **arguments[1]))

    def groups(self, count: int) -> Iterable[tuple[slice, int]]:
        """The draws that each run makes, and the ``draws`` to pass to :meth:`run`."""
        for part in blocks(count, PARALLEL_DRAWS if self.parallel else 1):
            yield part, len(range(count)[part]) if self.parallel else 0

    def simulate(self, count: int) -> tuple[Tensor, Tensor]:
        """Latents ``(count, D)`` and observations as a context, in float64."""
        latents, contexts = [], []
        for _, draws in self.groups(count):
            sites = self.run(poutine.uncondition(self.model), self.arguments, draws)
            parts = [_unconstrain(sites[name]).reshape(draws or 1, -1) for name in self.latents]
            latents.append(torch.cat(parts, 1))
            contexts.append(self._context([sites[n]["value"] for n in self.observed], draws or 1))
        if latents[0].shape[1] != sum(self.sizes):
            raise ValueError("The model does not broadcast over draws. Pass parallel=False.")
        return torch.cat(latents).double(), torch.cat(contexts)

    def observation(self, arguments: Any, given: Mapping[str, Any] | None = None) -> Tensor:
        """What the model observes when called so, or else ``given``, as one row of context."""
        sites = self.seeded_run(arguments)
        simulated = self._simulated(sites)
        if self.example is not None and not (
            simulated.shape == self.example.shape
            and simulated.allclose(self.example, equal_nan=True)
        ):
            raise ValueError(
                "These arguments change the model itself: its covariates, sizes or parameters. "
                "The guide is amortised over the observed values only, so call pf.amortize again."
            )
        values = []
        for name in self.observed:
            infer = sites[name]["infer"]
            value = None if infer.get("_deterministic") else infer.get("obs")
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

    def _simulated(self, sites: dict[str, Any]) -> Tensor:
        return torch.cat(
            [sites[n]["value"].flatten().double() for n in self.latents + self.observed]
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


def _check_sites(
    sites: dict[str, Any], latents: list[str], observed: list[str], free: list[str]
) -> None:
    if not observed or not set(observed) <= set(sites):
        raise ValueError(
            f"observed is {observed}, and the model has sites {list(sites)}. Pass example data "
            "for it to observe, or name the sites in observed=."
        )
    if not latents or not set(latents) <= set(free):
        raise ValueError(f"latents is {latents}. Name some of the unobserved sites: {free}.")
    for name, site in sites.items():
        masked = site["mask"] is not None or hasattr(site["fn"], "_mask")
        reweighted = (masked or (torch.as_tensor(site["scale"]) != 1).any()) and not site[
            "infer"
        ].get("_deterministic")
        if reweighted or isinstance(site["fn"], Unit):
            raise ValueError(
                f"Site {name!r} is a factor, or is masked, scaled or subsampled, so simulating the "
                "model would not follow its density. Write it as a plain sample site."
            )
        if name in latents and getattr(site["fn"].support, "is_discrete", False):
            raise ValueError(
                f"Site {name!r} is discrete, which a flow cannot be. Leave it out of latents=, "
                "and it is integrated out."
            )


def _exchangeable_items(sites: dict[str, Any], latents: list[str], observed: list[str]) -> int:
    """How many items the one observed site has, if they are independent and alike; else 0."""
    site = sites[observed[0]]
    plates = {frame.name for frame in site["cond_indep_stack"] if frame.vectorized}
    shared = {frame.name for name in latents for frame in sites[name]["cond_indep_stack"]}
    if len(observed) > 1 or not plates or plates & shared or site["infer"].get("_deterministic"):
        return 0
    distribution = site["fn"]
    items = site["value"].reshape(-1, *distribution.event_shape)
    for item in items[:3]:
        try:
            log_prob = distribution.log_prob(item.expand(distribution.shape())).flatten()
        except (NotImplementedError, ValueError):  # no density, or supports that differ
            return 0
        if not log_prob.allclose(log_prob[0], rtol=1e-5, atol=1e-6):
            return 0
    return len(items) if len(items) > 1 else 0
