"""A user's model as a simulator of flat latent vectors and observations."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Transform, biject_to

from pyroflow.core.checks import check_finite
from pyroflow.core.modes import evaluating_all, forked
from pyroflow.core.private import pytree
from pyroflow.core.rows import blocks
from pyroflow.inference.handlers import Assign, Redraw, Until
from pyroflow.inference.site_checks import (
    are_exchangeable,
    as_observation,
    cast_like,
    check_sites,
    log_density,
)
from pyroflow.inference.supports import FixedSupports
from pyroflow.programs.sites import sample_sites

PARALLEL_DRAWS = 2048
TRIAL_RUNS = 200
FINGERPRINT_RUNS = 4


class Observation(NamedTuple):
    """The model's arguments, the data by site, and the guide's share as one row of context."""

    arguments: Any
    values: dict[str, Tensor]
    context: Tensor


class _Prototype(NamedTuple):
    """One simulation's values, the sites with no density, and the supports that never move."""

    values: dict[str, Tensor]
    deterministic: list[str]
    transforms: dict[str, Transform]


@dataclass(eq=False)
class Simulator:
    """Which sites of a model are inferred and which observed, and how they lie in flat vectors.

    Latents are laid out unconstrained, each through its own support in that very draw, so that a
    bound may depend on another latent. Vectors and contexts are float64, and so stay on the CPU.

    Attributes:
        depth: The model's plate dimensions.
        sizes: Of each latent, unconstrained.
        items: How many exchangeable items are observed; 0 if the observations are no such plate.
        example: A fingerprint of the model, unless that has noise which no seed repeats.
    """

    model: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    parallel: bool
    observed: list[str] = field(default_factory=list)
    latents: list[str] = field(default_factory=list)
    depth: int = 0
    shapes: dict[str, torch.Size] = field(default_factory=dict)
    sizes: list[int] = field(default_factory=list)
    dtype: torch.dtype = torch.float32
    items: int = 0
    example: Tensor | None = None

    def survey(self, latents: Iterable[str] | None, observed: Iterable[str] | None) -> "Simulator":
        """Set the other attributes from trial runs, and refuse a model that cannot be amortised."""
        arguments = self.arguments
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
        runs = (self.seeded_run(arguments, seed) for seed in range(TRIAL_RUNS))
        alike = all(are_exchangeable(run, self.latents, self.observed) for run in runs)
        self.items = sites[self.observed[0]]["fn"].batch_shape.numel() if alike else 0
        example, again = (self._fingerprint(arguments, range(FINGERPRINT_RUNS)) for _ in range(2))
        self.example = example if _same(example, again) else None
        self._check_supports(sites)
        if self.parallel:
            self._check_broadcasts()
        return self

    @cached_property
    def prototype(self) -> _Prototype:
        """It is not saved: a loaded guide reads it from the model that it was given."""
        sites = self.seeded_run(self.arguments, 0)
        self._check_unchanged(self.arguments, sites)
        supports = FixedSupports(self.latents)
        with forked(0):
            self.run(supports.follow(self._until(self.latents)), self.arguments)
        values = {name: sites[name]["value"] for name in self.shapes}
        deterministic = [name for name in self.observed if sites[name]["is_observed"]]
        return _Prototype(values, deterministic, supports.transforms)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "prototype"}

    @property
    def device(self) -> torch.device:
        return self.prototype.values[self.latents[0]].device

    def move(self, device: torch.device) -> None:
        """Put the example's tensors on ``device``."""
        self.arguments = pytree.tree_map_only(
            Tensor, lambda tensor: tensor.to(device), self.arguments
        )
        vars(self).pop("prototype", None)

    def assign(self, vectors: Tensor, *, as_guide: bool = False) -> Assign:
        """The handler that gives the latents their values from unconstrained ``(..., D)``."""
        parts = vectors.to(self.dtype).to(self.device).split(self.sizes, -1)
        named = dict(zip(self.latents, parts, strict=True))
        return Assign(named, self.shapes, self.depth, as_guide=as_guide)

    def by_site(self, context: Tensor) -> dict[str, Tensor]:
        """One row of context as the observed sites' values."""
        likes = {name: self.prototype.values[name] for name in self.observed}
        parts = context.flatten().split([like.numel() for like in likes.values()])
        pairs = zip(likes.items(), parts, strict=True)
        return {name: cast_like(name, part, like).view(like.shape) for (name, like), part in pairs}

    def seeded_run(self, arguments: Any, seed: int, draws: int = 0) -> dict[str, Any]:
        """The sites of a simulation, always from the same noise."""
        with forked(seed):
            return self.run(Redraw()(self.model), arguments, draws)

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
            sites = self.run(Redraw()(self.model), self.arguments, draws)
            parts = [_unconstrain(sites[name]).reshape(draws or 1, -1) for name in self.latents]
            latents.append(torch.cat(parts, 1).cpu())
            contexts.append(self._context([sites[n]["value"] for n in self.observed], draws or 1))
        vectors, context = torch.cat(latents).double(), torch.cat(contexts)
        finite = vectors.isfinite().all(1) & context.flatten(1).isfinite().all(1)
        return vectors[finite], context[finite]

    def constrain(self, vectors: Tensor, arguments: Any) -> dict[str, Tensor]:
        """Vectors ``(n, D)`` as values by site. The model runs only up to a support that moves."""
        values, parts = {}, self.assign(vectors).parts
        for name, transform in self.prototype.transforms.items():
            shape = transform.inverse_shape(self.shapes[name])
            values[name] = transform(parts[name].reshape(len(vectors), *shape))
        if moving := [name for name in self.latents if name not in values]:
            runs = [assign for assign, _ in self._replay(self._until(moving), vectors, arguments)]
            values |= self._gather(runs, moving)
        return {name: values[name] for name in self.latents}

    def log_joint(
        self, vectors: Tensor, arguments: Any, data: dict[str, Tensor]
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Vectors ``(n, D)`` as values by site, and their unconstrained log density with ``data``.

        All other sites are drawn from the model, and so integrated out.
        """
        if deterministic := self.prototype.deterministic:
            raise ValueError(
                f"Site {deterministic[0]!r} is deterministic, so the model has no likelihood to "
                "weight by. Use sample()."
            )
        model = poutine.condition(Redraw()(self.model), data)
        runs, log_p = [], []
        for assign, sites in self._replay(model, vectors, arguments):
            with pyro.validation_enabled(False):  # a draw that the model cannot take has no weight
                terms = [
                    site["fn"].log_prob(site["value"]) + assign.log_volume.get(name, 0)
                    for name, site in sites.items()
                    if name in self.latents or name in data
                ]
            sums = [term.reshape(assign.draws.numel(), -1).sum(1) for term in terms]
            log_p.append(torch.stack(sums).cpu().double().sum(0))
            runs.append(assign)
        return self._gather(runs, self.latents), torch.cat(log_p)

    def observe(self, arguments: Any, given: Mapping[str, Any] | None = None) -> Observation:
        """The values ``given`` by site, and for the rest what the model observes when called so.

        ``arguments`` of ``None`` stand for the example's, whose data count only if none is given.
        """
        if not isinstance(given, Mapping | None):
            raise TypeError(
                f"observation is a {type(given).__name__}. Pass a dict with the keys "
                f"{self.observed}."
            )
        if unknown := [name for name in given or () if name not in self.observed]:
            raise ValueError(
                f"observation has {unknown}, but the guide conditions on {self.observed} only. "
                "Pass those, or call pf.amortize again with observed=."
            )
        runs = arguments is not None or not given
        arguments = self.arguments if arguments is None else _like(self.arguments, arguments)
        sites = self.seeded_run(arguments, 0) if runs else {}
        data = {name: site["infer"].get("obs") for name, site in sites.items()} | dict(given or {})
        likes = {name: site["value"] for name, site in sites.items()} | self.prototype.values
        values = {n: as_observation(n, v, likes[n]) for n, v in data.items() if v is not None}
        for name in self.observed:
            if name not in values:
                raise ValueError(
                    f"The model does not observe {name!r} here. Pass its value to the model, or "
                    f"as observation={{{name!r}: value}}."
                )
            check_finite(repr(name), values[name])
        if inferred := [name for name in self.latents if name in values]:
            raise ValueError(
                f"The model observes {inferred} here, which the guide infers. Leave that data "
                "out, or call pf.amortize again with it in the example."
            )
        if sites:
            self._check_unchanged(arguments, sites)
        return Observation(arguments, values, self._context([values[n] for n in self.observed], 1))

    def _check_unchanged(self, arguments: Any, sites: dict[str, Any]) -> None:
        """Raise unless ``arguments``, whose first seeded run is ``sites``, simulate as before."""
        if self.example is None:
            return
        found = _fingerprint(sites)
        if _differ_in_data_only(self.arguments, arguments, sites):
            expected = self.example[: len(found)]
        else:  # one run can hide a changed covariate, as when its effect is switched off
            found = torch.cat([found, self._fingerprint(arguments, range(1, FINGERPRINT_RUNS))])
            expected = self.example
        if not _same(found, expected):
            raise ValueError(
                "These arguments change the model itself: its covariates, sizes or parameters. "
                "The guide is amortised over the observed values only, so call pf.amortize again."
            )

    def _fingerprint(self, arguments: Any, seeds: range) -> Tensor:
        return torch.cat([_fingerprint(self.seeded_run(arguments, seed)) for seed in seeds])

    def _until(self, names: list[str]) -> Callable[..., Any]:
        return Until(names)(Redraw()(self.model))

    def _replay(
        self, model: Callable[..., Any], vectors: Tensor, arguments: Any
    ) -> Iterator[tuple[Assign, dict[str, Any]]]:
        """Runs of ``model`` whose latents take the values of ``vectors`` in turn."""
        for part, draws in self.groups(len(vectors)):
            assign = self.assign(vectors[part] if draws else vectors[part][0])
            yield assign, self.run(assign(model), arguments, draws)

    def _gather(self, runs: list[Assign], names: list[str]) -> dict[str, Tensor]:
        return {
            name: torch.cat([run.values[name].reshape(-1, *self.shapes[name]) for run in runs])
            for name in names
        }

    def _check_supports(self, sites: dict[str, Any]) -> None:
        vector = torch.cat([_unconstrain(sites[name]).flatten() for name in self.latents])
        # A site that moves a support can draw the same value twice, if it is discrete.
        all_fixed = len(self.prototype.transforms) == len(self.latents)
        for seed in range(1, 2 if all_fixed else TRIAL_RUNS):
            assign = self.assign(vector)
            with forked(seed):
                self.run(assign(self._until(self.latents)), self.arguments)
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
        flat = torch.cat([value.cpu().double().reshape(draws, -1) for value in values], 1)
        return flat.unflatten(1, (self.items, -1)) if self.items else flat


def _like(example: Any, value: Any) -> Any:
    """The arguments ``value``, with tensors like the example's wherever that has one."""
    if isinstance(example, Tensor) and value is not None:
        return cast_like("The model's argument", value, example)
    if type(example) is type(value) is dict:
        return {key: _like(example.get(key), part) for key, part in value.items()}
    if type(example) is type(value) and type(value) in (tuple, list):
        return type(value)([*map(_like, example, value), *value[len(example) :]])
    return value


def _differ_in_data_only(example: Any, arguments: Any, sites: dict[str, Any]) -> bool:
    """Whether each argument equals the example's, or is itself what one of ``sites`` observes."""
    data = {id(site["infer"]["obs"]) for site in sites.values() if "obs" in site["infer"]}
    (ours, our_layout), (theirs, their_layout) = (
        pytree.tree_flatten(example),
        pytree.tree_flatten(arguments),
    )
    return our_layout == their_layout and all(
        a is b or id(b) in data or (torch.is_tensor(a) and torch.is_tensor(b) and a.equal(b))
        for a, b in zip(ours, theirs, strict=True)
    )


def _fingerprint(sites: dict[str, Any]) -> Tensor:
    """A simulation's values and densities, which change when the model does."""
    parts = (part for site in sites.values() for part in (site["value"], log_density(site)))
    return torch.cat([part.flatten().cpu().double() for part in parts])


def _unconstrain(site: Any) -> Tensor:
    return biject_to(site["fn"].support).inv(site["value"])


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.allclose(b, rtol=1e-3, atol=1e-5, equal_nan=True)
