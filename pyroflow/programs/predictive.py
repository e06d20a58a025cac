"""Draws of a program's sites for given rows, in the groups of ArviZ's schema."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import torch
from pyro.infer import infer_discrete
from torch import Tensor

from pyroflow.core.checks import check_count
from pyroflow.core.private import pytree
from pyroflow.core.rows import as_plain
from pyroflow.processes.distributions import Edges, FixedEdges
from pyroflow.programs.autoguides import creates_plates, with_training_plates
from pyroflow.programs.densities import check_rank
from pyroflow.programs.heldout import HeldOut
from pyroflow.programs.readings import Reading, Site
from pyroflow.programs.sites import (
    batch_shape,
    has_data,
    is_derived,
    is_enumerated,
    plate_dims,
    sample_sites,
)
from pyroflow.programs.sweeps import Sweep

MAX_ENTRIES = 2**28

Sites: TypeAlias = dict[str, Site]
Values: TypeAlias = dict[str, Tensor]


class Sampler:
    """Draw k of every group but the prior's follows from draw k of the guide.

    ``posterior_predictive`` uses all of that draw. ``predictions`` takes the rows for new ones,
    and redraws their own latents from the model.

    Args:
        held_out: The program and the rows.
        groups: Those to draw.
        are_new: Whether the rows are known not to be those that the guide was fitted to.
    """

    def __init__(self, held_out: HeldOut, groups: Collection[str], are_new: bool = False) -> None:
        self.held_out, self.layout, self.groups = held_out, held_out.layout, groups
        self.batches = list(held_out.batches.in_order(held_out.block))
        self.rows = sum(map(held_out.rows_in, self.batches))
        sites, guide = self.layout.sites, held_out.guide_layout
        lengths = {guide.plates[n].length for n in self.layout.row_plates if n in guide.plates}
        for site in filter(self.layout.row_plate, filter(has_data, sites.values())):
            check_rank(site, self.layout.depth)
        # With create_plates, indices among the data say which latents are these rows'.
        self.is_indexed = (
            "posterior_predictive" in groups
            and creates_plates(held_out.program.guide)
            and held_out.minibatch_layout is not None
        )
        self.follows = self.is_indexed or held_out.is_amortized
        # Otherwise a guide keeps no data, so only their number tells its rows from others.
        self.uses_own = self.follows or (lengths == {self.rows} and not are_new)
        known = {n for n, s in guide.sites.items() if self.uses_own or not self._is_local(s)}
        unknown = [site for site in sites.values() if _is_unknown(site, known)]
        self.has_targets = any(map(self._is_target, sites.values()))
        self.infers = self.has_targets and bool(unknown) and all(map(is_enumerated, unknown))
        has_own = any(
            self._is_local(s) and not s["is_observed"] for n, s in sites.items() if n in known
        )
        self.redraws = has_own or self.infers

    def sample(self, num_samples: int, rows: Tensor | None = None) -> dict[str, Sites]:
        """The groups, as arrays. If ``rows`` are given, they alone are kept."""
        sites = self.layout.sites.items()
        names = [n for n, s in sites if self._is_target(s) or not (has_data(s) or _is_graph(s))]
        count = self.rows if rows is None else len(rows)
        check_entries(self.layout.entries(count, names), num_samples)
        parts: dict[str, dict[str, list[Site]]] = defaultdict(lambda: defaultdict(list))
        guide = None if self.is_indexed else self.held_out.program.guide
        with self.held_out.drawing(), with_training_plates(guide):
            for draws in self.held_out.groups(self.batches[0], num_samples):
                for group, found in self._draw(draws).items():
                    for name, site in found.items() if group in self.groups else ():
                        own = parts[group][name]
                        site = site._replace(observed=None) if own else site
                        own.append(site if rows is None else site.take(rows))
        return {group: _stacked(found, num_samples) for group, found in parts.items()}

    def _draw(self, draws: int) -> dict[str, Sites]:
        posterior, values = self._from_guide(draws)
        shared = {n: v for n, v in values.items() if not self._is_local(self.layout.sites.get(n))}
        groups, own = {"posterior": posterior}, values if self.uses_own else shared
        has_derived = any(map(is_derived, self.layout.sites.values()))
        if self.infers or has_derived or "log_likelihood" in self.groups:
            found, groups["log_likelihood"], own = self._given_data(own, draws)
            posterior |= found
        if "posterior_predictive" in self.groups or (
            "predictions" in self.groups and not self.redraws
        ):
            predicted, targets = self._replicate(own, draws, _is_predicted)
            posterior |= predicted
            groups["posterior_predictive"] = targets if self.has_targets else {}
        if "predictions" in self.groups and not self.layout.candidates:
            if not self.layout.row_plates and self.has_targets:
                targets = self._one_step_ahead(shared, draws)
            elif self.redraws:
                targets = self._replicate(shared, draws, lambda site: False)[1]
            groups["predictions"] = {
                name: site
                for name, site in targets.items()
                if self._is_of_rows(self.layout.sites.get(name))
            }
        if "prior" in self.groups:
            groups["prior"], targets = self._replicate({}, draws, _is_shown)
            groups["prior_predictive"] = targets
        return groups

    def _from_guide(self, draws: int) -> tuple[Sites, Values]:
        held_out = self.held_out
        sweep = held_out.guide_sweep(self.batches, by_row=self.follows)
        reading = Reading(held_out, sweep, draws)
        for found in sweep.traces(sweep(held_out.plated(held_out.program.guide, draws))):
            for site in sample_sites(found).values():
                if not (site["is_observed"] or site["infer"].get("is_auxiliary")):
                    sweep.join_value(site)
                    if _is_shown(site):
                        reading.add(site)
        return reading.sites(), sweep.values

    def _given_data(self, given: Values, draws: int) -> tuple[Sites, Sites, Values]:
        """Derived and enumerated sites, the data's log densities, and the values of all latents."""
        sweep = Sweep(self.layout, self.batches, given)
        latents, densities = (Reading(self.held_out, sweep, draws) for _ in range(2))
        model = sweep(self.held_out.plated(self.held_out.program.model, draws))
        if self.infers:
            model = infer_discrete(model, first_available_dim=self.held_out.first_free_dim)
        for found in sweep.traces(model):
            is_posterior = True  # what comes after a draw from the prior may depend on it
            for site in sample_sites(found).values():
                is_posterior &= self.infers or not _is_unknown(site, given)
                if not site["is_observed"]:
                    sweep.join_value(site)
                if has_data(site) and "log_likelihood" in self.groups:
                    densities.add_log_prob(site)
                elif is_posterior and (
                    is_derived(site) or (self.infers and _is_unknown(site, given))
                ):
                    latents.add(site)
        return latents.sites(), densities.sites(), sweep.values

    def _replicate(
        self, given: Values, draws: int, shown: Callable[[Any], bool]
    ) -> tuple[Sites, Sites]:
        """A run with no data: the other sites that are to be ``shown``, and the targets."""
        sweep = Sweep(self.layout, self.batches, given, self._is_target)
        others, targets = (Reading(self.held_out, sweep, draws) for _ in range(2))
        for found in sweep.traces(sweep(self.held_out.plated(self.held_out.program.model, draws))):
            for site in sample_sites(found).values():
                is_missing = not self.has_targets and _is_unknown(
                    site, self.held_out.guide_layout.sites
                )
                if "obs" in site["infer"] or (is_missing and self._is_of_rows(site)):
                    targets.add(site)
                elif shown(site):
                    others.add(site)
        return others.sites(), targets.sites()

    def _one_step_ahead(self, given: Values, draws: int) -> Sites:
        """With no plate, observations may form a series. Each is drawn given the data before."""
        sweep = Sweep(self.layout, self.batches, given)
        targets = Reading(self.held_out, sweep, draws)
        for found in sweep.traces(sweep(self.held_out.plated(self.held_out.program.model, draws))):
            for site in filter(has_data, sample_sites(found).values()):
                value, data = site["fn"].expand(batch_shape(site)).sample(), {"obs": site["value"]}
                targets.add(site | {"value": value, "infer": data})
        return targets.sites()

    def _is_local(self, site: Any) -> bool:
        """Without an example, it is a later turn of a loop that subsamples."""
        return site is None or self.layout.row_plate(site) is not None

    def _is_of_rows(self, site: Any) -> bool:
        return not self.layout.row_plates or self._is_local(site)

    def _is_target(self, site: Any) -> bool:
        """An observation of the data. A reference set's plate is told its own rows."""
        if not has_data(site):
            return False
        plates = (self.layout.plates.get(name) for name in plate_dims(site))
        is_own = self.layout.row_plates and any(plate and plate.is_given for plate in plates)
        return self._is_local(site) or not is_own


def check_entries(entries: int, num_samples: int) -> None:
    """Refuse draws that would not fit in memory, before making any."""
    if check_count("num_samples", num_samples) * entries > MAX_ENTRIES:
        raise ValueError(
            f"{num_samples:,} draws of {entries:,} numbers each are too many. The limit is "
            f"{MAX_ENTRIES:,}. Pass fewer rows, or lower num_samples."
        )


def _is_graph(site: Any) -> bool:
    """Whether ``site`` holds edges, whose draws would dwarf all else."""
    edges = Edges | FixedEdges
    return isinstance(site["fn"], edges) or isinstance(getattr(site["fn"], "base_dist", 0), edges)


def _is_shown(site: Any) -> bool:
    return is_derived(site) or not (site["is_observed"] or _is_graph(site))


def _is_predicted(site: Any) -> bool:
    """Whether the model's own draw is the posterior, as it is for a new row's z in an FNP."""
    return bool(site["infer"].get("is_predicted")) and not _is_graph(site)


def _is_unknown(site: Any, known: Collection[str]) -> bool:
    """Whether ``site`` is a latent that the model can only draw from its prior."""
    is_settled = site["is_observed"] or site["name"] in known
    return not (is_settled or _is_predicted(site) or _is_graph(site))


def _stacked(parts: dict[str, list[Site]], total: int) -> Sites:
    sites = {}
    for name, each in parts.items():
        first = each[0]
        if (
            len({part.draws.shape[1:] for part in each}) > 1
            or sum(len(p.draws) for p in each) < total
        ):
            warnings.warn(
                f"Site {name!r} is left out: not every draw has it in one shape.", stacklevel=1
            )
            continue
        if first.probabilities is not None:
            first = first._replace(probabilities=sum(part.probabilities for part in each) / total)
        joined = first._replace(draws=torch.cat([part.draws for part in each]))
        sites[name] = pytree.tree_map_only(Tensor, as_plain, joined)
    return sites
