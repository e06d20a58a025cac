"""The sites of a sweep as arrays with named dimensions."""

import warnings
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from pyro.distributions import Bernoulli, Categorical, VonMises
from torch import Tensor
from torch.distributions import Independent

from pyroflow.flows.matching import innermost
from pyroflow.geometry.compact import Torus
from pyroflow.programs.densities import log_prob_by_entry
from pyroflow.programs.heldout import HeldOut
from pyroflow.programs.layout import DRAWS
from pyroflow.programs.sites import batch_shape, is_derived, plate_dims
from pyroflow.programs.sweeps import Sweep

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

    @property
    def has_rows(self) -> bool:
        return self.dims[:1] == [ROW]

    def take(self, rows: Any) -> "Site":
        """Some of its rows, if it has any."""
        if not self.has_rows:
            return self
        observed, probabilities = (None if part is None else part[rows] for part in self[2:4])
        return Site(self.draws[:, rows], self.dims, observed, probabilities, self.angles)


class Reading:
    """Is shown sites in each call of a sweep that makes so many ``draws``, and joins them."""

    def __init__(self, held_out: HeldOut, sweep: Sweep, draws: int) -> None:
        self.held_out, self.sweep, self.draws = held_out, sweep, draws
        self.dims: dict[str, list[str]] = {}
        self.outside: dict[str, dict[range, Tensor]] = defaultdict(dict)

    def add(self, site: Any) -> None:
        """Read the value of ``site``, and if it has been redrawn, its data."""
        if is_derived(site):
            self._add_derived(site)
            return
        shape, event_dim = batch_shape(site) + site["fn"].event_shape, site["fn"].event_dim
        self._join(site, "draws", site["value"].expand(shape), event_dim)
        if (data := site["infer"].get("obs")) is not None:
            data = data.expand(shape)
            if (mask := _mask(site)) is not None:  # masked entries are only placeholders
                data = data.where(mask, torch.nan)
            self._join(site, "observed", data, event_dim)
            inner = innermost(site["fn"])
            if isinstance(inner, Categorical | Bernoulli) and self.dims[site["name"]] in (
                [ROW],
                [],
            ):
                probs = inner.probs
                probs = (
                    probs if isinstance(inner, Categorical) else torch.stack([1 - probs, probs], -1)
                )
                self._join(site, "probabilities", probs.expand(*shape, -1), event_dim + 1)

    def add_log_prob(self, site: Any) -> None:
        """Read the log density of ``site``, with NaN where it is masked."""
        whole, event_dim = batch_shape(site) + site["fn"].event_shape, 0
        if isinstance(site["fn"], Independent) and not batch_shape(site):  # its rows have no plate
            log_prob, event_dim = log_prob_by_entry(site, 1)[0], 1
        else:
            log_prob = site["fn"].log_prob(site["value"]).expand(batch_shape(site))
        if (mask := _mask(site)) is not None:
            present = mask.expand(whole).reshape(*log_prob.shape, -1).any(-1)
            log_prob = log_prob.where(present, torch.nan)
        self._join(site, "draws", log_prob, event_dim)

    def sites(self) -> dict[str, Site]:
        """On the CPU. ``probabilities`` are summed over the draws."""
        found = {}
        for name, dims in self.dims.items():
            draws, observed, probabilities = (
                self.sweep.joined.get((self, name, field))
                for field in ("draws", "observed", "probabilities")
            )
            if draws is None and (draws := self._joined_outside(name)) is None:
                continue
            found[name] = Site(
                draws.cpu(),
                dims,
                None if observed is None else observed[0].cpu(),
                None if probabilities is None else probabilities.sum(0).cpu(),
                is_angle(innermost(self.sweep.sites[name]["fn"])),
            )
        return found

    def _join(self, site: Any, field: str, tensor: Tensor, event_dim: int) -> None:
        """``tensor`` ends in the site's batch dimensions and ``event_dim`` more."""
        if not self.held_out.program.parallel:
            tensor = tensor[None]
        dims = self.held_out.layout.plate_dims(site).items()
        plates = {name: dim - event_dim for name, dim in dims if dim}
        # The other batch dimensions of size 1 only keep plates apart.
        unused = range(1 - tensor.dim(), -event_dim)
        gaps = [a for a in unused if tensor.shape[a] == 1 and a not in plates.values()]
        plates = {name: axis + sum(gap > axis for gap in gaps) for name, axis in plates.items()}
        self._place(site, field, tensor.squeeze(gaps), plates)

    def _place(self, site: Any, field: str, tensor: Tensor, plates: dict[str, int]) -> None:
        """``tensor`` is ``(draws, ...)``, and runs over ``plates`` along these axes."""
        name, layout = site["name"], self.sweep.layout
        by_axis = {axis: plate for plate, axis in plates.items()}
        order: list[Any] = [by_axis.get(axis) for axis in range(1 - tensor.dim(), 0)]
        if (rows := layout.row_plate(site)) in plates:
            tensor = tensor.movedim(plates[rows], 1)
            order.insert(0, order.pop(plates[rows]))
        if field == "draws" and name not in self.dims:
            numbered = (f"{name}_dim_{k}" for k in range(len(order)))
            dims = [
                next(numbered) if plate is None else ROW if plate == rows else plate
                for plate in order
            ]
            if self._has_rows_but_no_plate(site, tensor):
                dims = [ROW, *dims[:-1]]
            self.dims[name] = dims
        axes = {plate: 1 + k for k, plate in enumerate(order) if plate in self.sweep.spans}
        fill = torch.nan if tensor.is_floating_point() else 0
        self.sweep.join((self, name, field), tensor, axes, fill)

    def _has_rows_but_no_plate(self, site: Any, tensor: Tensor) -> bool:
        layout, batches = self.held_out.layout, self.held_out.batches
        is_unplated = "obs" in site["infer"] and not (layout.row_plates or plate_dims(site))
        return is_unplated and batches.are_rows and tensor.shape[1:2] == (batches.rows,)

    def _add_derived(self, site: Any) -> None:
        """By default ``pyro.deterministic`` has no batch dimension, so plates go by their size."""
        name, value = site["name"], site["value"]
        example = self.held_out.layout.sites.get(name, site)
        shape = value.shape[value.dim() - example["value"].dim() :]
        value = value.reshape(-1, *shape).expand(self.draws, *shape)
        plates: dict[str, int] = {}
        frames = (f for f in site["cond_indep_stack"] if f.dim and f.name != DRAWS)
        for frame in sorted(frames, key=lambda frame: frame.dim):
            fitting = [
                a
                for a in range(-len(shape), 0)
                if shape[a] == frame.size and a not in plates.values()
            ]
            declared = frame.dim - example["fn"].event_dim
            if fitting:
                plates[frame.name] = declared if declared in fitting else fitting[0]
        spans = [
            span
            for plate, span in self.sweep.spans.items()
            if plate in self.sweep.layout.row_plates
        ]
        if spans and not plates.keys() & self.sweep.spans.keys():
            self.outside[name][spans[0]] = value
            by_axis = {axis: plate for plate, axis in plates.items()}
            numbered = (f"{name}_dim_{k}" for k in range(len(shape)))
            self.dims[name] = [by_axis.get(a) or next(numbered) for a in range(-len(shape), 0)]
        else:
            self._place(site, "draws", value, plates)

    def _joined_outside(self, name: str) -> Tensor | None:
        """Outside their plate, a value belongs to the rows if it changes with them."""
        parts = self.outside[name]
        first_span, first = next(iter(parts.items()))
        if all(p.shape == first.shape and p.allclose(first, 0, 0, True) for p in parts.values()):
            return first
        for axis in range(1, first.dim()):
            if all(p.shape[axis] in (len(span), len(first_span)) for span, p in parts.items()):
                return torch.cat([p.narrow(axis, 0, len(span)) for span, p in parts.items()], axis)
        warnings.warn(
            f"Site {name!r} is left out: it changes with the batch, but has no entry for each row.",
            stacklevel=1,
        )
        return None


def is_angle(distribution: Any) -> bool:
    space = getattr(getattr(distribution, "flow", None), "space", None)
    return isinstance(distribution, VonMises) or isinstance(space, Torus)


def _mask(site: Any) -> Tensor | None:
    """Which entries of the site's value count, if not all."""
    masks, inner = [(site["mask"], site["fn"].event_dim)], site["fn"]
    while hasattr(inner, "base_dist"):
        masks.append((getattr(inner, "_mask", None), inner.event_dim))
        inner = inner.base_dist
    found = None
    for mask, event_dim in masks:
        if mask is not None and mask is not True:
            mask = torch.as_tensor(mask, device=site["value"].device)[(..., *[None] * event_dim)]
            found = mask if found is None else found & mask
    return found
