"""Draws of a program's sites for given rows: replicates of the data, and the latents."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.distributions import Bernoulli, Categorical, Delta, Unit, VonMises
from pyro.poutine import Trace
from pyro.poutine.uncondition_messenger import UnconditionMessenger
from torch import Tensor

from pyroflow.checks import check_count
from pyroflow.flows.matching import innermost
from pyroflow.geometry.compact import Torus
from pyroflow.processes.distributions import Edges, FixedEdges
from pyroflow.rows import Rows
from pyroflow.training.heldout import BLOCK_ROWS, HeldOut
from pyroflow.training.layout import sample_sites

MAX_ENTRIES = 2**28
ROW = "row"


class Site(NamedTuple):
    """One site's ``draws`` ``(S, ...)``, with a name for each other dimension; rows come first.

    Attributes:
        observed: The data, if the site has any; NaN where they are masked.
        probabilities: ``(N, classes)``, if each row has one label.
        angles: Whether the values go round a circle.
    """

    draws: Any
    dims: list[str]
    observed: Any = None
    probabilities: Any = None
    angles: bool = False


def replicate(
    held_out: HeldOut, num_samples: int, *, prior: bool = False, latents: bool = False
) -> dict[str, Site]:
    """Redraw every site that observes the rows, with global sites from the guide or the ``prior``.

    A row's own latents come from the prior, not the guide: that has seen the row, and a check of
    its reconstructions could hardly fail. With ``latents``, they are returned too.
    """
    layout, program = held_out.layout, held_out.program
    observed = [n for n, site in layout.sites.items() if has_data(site) and layout.row_dim(site)]
    names = observed + (_latent_names(held_out) if latents else [])
    model = Redraw(lambda site: site["name"] in observed)(program.model)

    def traces(batches: list[Rows], draws: int) -> Any:
        shared = held_out.trace(model if prior else program.guide, batches[0], draws)
        held_out.forget_rows(shared, sites=True)  # one set of global sites for all rows
        for name in [name for name, site in sample_sites(shared).items() if site["is_observed"]]:
            shared.remove_node(name)
        return (held_out.trace(poutine.replay(model, shared), batch, draws) for batch in batches)

    return _collect(held_out, names, traces, num_samples)


def posterior(held_out: HeldOut, num_samples: int) -> dict[str, Site]:
    """The latent sites that the guide has."""

    def traces(batches: list[Rows], draws: int) -> Any:
        return (held_out.trace(held_out.program.guide, batch, draws) for batch in batches)

    return _collect(held_out, _latent_names(held_out), traces, num_samples)


def has_data(site: Any) -> bool:
    """Whether ``site`` observes values, unlike a factor or a derived site."""
    return site["is_observed"] and not isinstance(site["fn"], Unit) and not is_derived(site)


def is_derived(site: Any) -> bool:
    """Whether ``site`` follows from others: it is deterministic, or has been reparametrised."""
    return site["is_observed"] and isinstance(innermost(site["fn"]), Delta)


def is_angle(distribution: Any) -> bool:
    space = getattr(getattr(distribution, "flow", None), "space", None)
    return isinstance(distribution, VonMises) or isinstance(space, Torus)


def is_graph(site: Any) -> bool:
    """Whether ``site`` holds edges, whose draws would dwarf all else."""
    edges = Edges | FixedEdges
    return isinstance(site["fn"], edges) or isinstance(getattr(site["fn"], "base_dist", 0), edges)


def dim_names(site: Any, dims: int) -> list[str]:
    """For the last ``dims`` dimensions of a value: their plates, or else numbered names."""
    plates = {f.dim - site["fn"].event_dim: f.name for f in site["cond_indep_stack"] if f.dim}
    numbered = (f"{site['name']}_dim_{k}" for k in range(dims))
    return [plates.get(dim) or next(numbered) for dim in range(-dims, 0)]


def unmasked(site: Any, values: Tensor) -> Tensor:
    """``values`` with NaN where the site is masked, as those entries are only placeholders."""
    masks, inner = [(site["mask"], site["fn"].event_dim)], site["fn"]
    while hasattr(inner, "base_dist"):
        masks.append((getattr(inner, "_mask", None), inner.event_dim))
        inner = inner.base_dist
    for mask, event_dim in masks:
        if isinstance(mask, Tensor):
            masked = values.where(mask[(..., *[None] * event_dim)], torch.nan)
            values = masked.reshape(-1, *values.shape)[0]  # a mask may repeat for each draw
    return values


def check_entries(entries: int, num_samples: int) -> None:
    """Refuse draws that would not fit in memory, before making any."""
    if check_count("num_samples", num_samples) * entries > MAX_ENTRIES:
        raise ValueError(
            f"{num_samples:,} draws of {entries:,} numbers each are too many. The limit is "
            f"{MAX_ENTRIES:,}. Pass fewer rows, or lower num_samples."
        )


class Redraw(UnconditionMessenger):
    """``poutine.uncondition``, for only the observed sites that ``which`` picks."""

    def __init__(self, which: Callable[[Any], bool]) -> None:
        super().__init__()
        self.which = which

    def _pyro_sample(self, msg: Any) -> None:
        if self.which(msg):
            super()._pyro_sample(msg)


def _latent_names(held_out: HeldOut) -> list[str]:
    sites = held_out.layout.sites.items()
    return [name for name, site in sites if not (site["is_observed"] or is_graph(site))]


def _collect(
    held_out: HeldOut, names: list[str], traces: Callable[[list[Rows], int], Any], total: int
) -> dict[str, Site]:
    """The sites ``names`` from ``traces(batches, draws)``, joined over batches and draws."""
    batches = list(held_out.batches.in_order(BLOCK_ROWS))
    rows = held_out.batches.rows or BLOCK_ROWS * len(batches)
    check_entries(held_out.layout.entries(rows, names), total)

    def read(found: Trace, draws: int) -> dict[str, Site]:
        return {n: _read(held_out, found.nodes[n], draws) for n in names if n in found.nodes}

    def draw(first: Rows, draws: int) -> dict[str, Site]:
        parts = [read(found, draws) for found in traces(batches, draws)]
        return {name: _join_rows([part[name] for part in parts]) for name in parts[0]}

    groups = held_out.over_draws(draw, batches[0], total)
    sites = {}
    for name, site in groups[0].items():
        if site.probabilities is not None:
            site = site._replace(probabilities=sum(g[name].probabilities for g in groups) / total)
        sites[name] = site._replace(draws=torch.cat([group[name].draws for group in groups]))
    return sites


def _read(held_out: HeldOut, site: Any, draws: int) -> Site:
    example = held_out.layout.sites[site["name"]]
    count = len(example["fn"].shape())
    shape = torch.broadcast_shapes(site["fn"].shape(), site["value"].shape)
    shape = shape[len(shape) - count :]
    values, dims = site["value"].reshape(draws, *shape), dim_names(example, count)
    if (observed := site["infer"].get("obs")) is not None:
        observed = unmasked(site, observed.expand(shape))
    # An autoguide's values, which are Deltas, belong to the rows that it was trained on.
    by_row = observed is not None or not isinstance(site["fn"], Delta)
    if by_row and (dim := held_out.layout.row_dim(example)):
        dims.pop(rows_at := dim - example["fn"].event_dim)
        values, dims = values.movedim(rows_at, 1), [ROW, *dims]
        observed = None if observed is None else observed.movedim(rows_at, 0)
    return Site(values, dims, observed, _class_sums(site, values), is_angle(innermost(site["fn"])))


def _class_sums(site: Any, values: Tensor) -> Tensor | None:
    """For one label a row, its probabilities ``(N, classes)``, summed over the draws."""
    inner = innermost(site["fn"])
    if values.dim() != 2 or not isinstance(inner, Categorical | Bernoulli):
        return None
    probs = inner.probs
    probs = probs if isinstance(inner, Categorical) else torch.stack([1 - probs, probs], -1)
    return probs.expand(*site["value"].shape, -1).reshape(*values.shape, -1).sum(0)


def _join_rows(parts: list[Site]) -> Site:
    if parts[0].dims[:1] != [ROW]:
        return parts[0]
    observed, probabilities = (
        None if column[0] is None else torch.cat(column)
        for column in [*zip(*parts, strict=True)][2:4]
    )
    draws = torch.cat([part.draws for part in parts], 1)
    return parts[0]._replace(draws=draws, observed=observed, probabilities=probabilities)
