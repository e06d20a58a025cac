"""The log densities of a sweep's sites, summed within each row."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from pyro.distributions.util import scale_and_mask
from pyro.ops import packed
from pyro.ops.contract import einsum
from pyro.poutine import Trace
from torch import Tensor
from torch.distributions import Independent

from pyroflow.core import private
from pyroflow.programs.layout import DRAWS
from pyroflow.programs.sites import batch_shape, has_data
from pyroflow.programs.sweeps import Sweep


class RowDensities:
    """Takes the sites of each of a sweep's calls, and gives their total, ``(draws, rows)``."""

    def __init__(self, sweep: Sweep, draws: int, rows: int, parallel: bool) -> None:
        self.sweep, self.layout, self.draws, self.rows = sweep, sweep.layout, draws, rows
        self.rank = self.layout.depth + parallel
        self.dims: dict[Hashable, int] = {}  # of the joined terms that have one over the rows
        self.looped: dict[int, dict[Hashable, Tensor]] = defaultdict(dict)  # the rest, by row
        self.unplated: dict[str, Tensor] = {}

    def add(self, found: Trace, sites: list[Any]) -> None:
        """Count those of ``sites``, from the trace ``found``, that belong to the rows."""
        if not self.layout.row_plates:
            self.unplated |= {
                s["name"]: log_prob_by_entry(s, self.draws) for s in sites if has_data(s)
            }
            return
        groups: dict[tuple[str, int | None], list[Any]] = defaultdict(list)
        for site in sites:
            if (plate := self.layout.row_plate(site)) is not None:
                is_looped = self.layout.plates[plate].dim is None
                groups[plate, self.sweep.position(site, plate) if is_looped else None].append(site)
        terms: list[tuple[Hashable, Tensor, dict[str, int]]]
        for (plate, row), group in groups.items():
            if any("_enumerate_dim" in site["infer"] for site in group):
                terms = [((plate,), *self._summed_out(found, group, plate))]
            else:
                terms = [
                    ((s["name"], "density"), self._log_prob(s), self.sweep.axes(s)) for s in group
                ]
            for key, term, axes in terms:
                if row is None:
                    self.sweep.join(key, term, axes)
                    self.dims[key] = self.layout.plates[plate].dim or 0
                else:
                    self.looped[row][key] = term.reshape(self.draws, -1).sum(1)

    def total(self) -> Tensor:
        if self.unplated:
            return self._unplated_total()
        if self.looped:
            return torch.stack(
                [torch.stack([*self.looped[row].values()]).sum(0) for row in sorted(self.looped)], 1
            )
        terms = (self.sweep.joined[key].movedim(dim, -1) for key, dim in self.dims.items())
        return torch.stack([t.reshape(self.draws, -1, t.shape[-1]).sum(1) for t in terms]).sum(0)

    def _log_prob(self, site: Any) -> Tensor:
        check_rank(site, self.rank)
        log_prob = scale_and_mask(site["fn"].log_prob(site["value"]), mask=site["mask"])
        return log_prob.expand(batch_shape(site))

    def _summed_out(
        self, found: Trace, sites: list[Any], plate: str
    ) -> tuple[Tensor, dict[str, int]]:
        """The sites' joint density, summed over enumerated values by variable elimination."""
        found.symbolize_dims()
        terms = []
        for site in sites:
            log_prob = site["fn"].log_prob(site["value"])
            if "_enumerate_dim" not in site["infer"]:  # a masked one must still sum to 1
                log_prob = scale_and_mask(log_prob, mask=site["mask"])
            terms.append(packed.pack(log_prob, site["infer"]["_dim_to_symbol"]))
        inputs = ",".join(private.packed_dims(term) for term in terms)
        symbols = found.plate_to_symbol
        kept = "".join(symbols[n] for n in (DRAWS, plate) if symbols.get(n, "?") in inputs)
        options = {"backend": "pyro.ops.einsum.torch_log", "modulo_total": True}
        (total,) = einsum(f"{inputs}->{kept}", *terms, plates="".join(symbols.values()), **options)
        dim = self.layout.plates[plate].dim or -1
        total = total.reshape(self.draws, -1, *[1] * (-1 - dim))
        return total, {plate: dim} if plate in self.sweep.spans else {}

    def _unplated_total(self) -> Tensor:
        """Sites that each have an entry for every row add up. Otherwise each has its own rows."""
        terms = [*self.unplated.values()]
        entries = {term.shape[1] for term in terms}
        if self.rows > 1 and entries == {self.rows}:
            return torch.stack(terms).sum(0)
        if (total := torch.cat(terms, 1)).shape[1] != self.rows > 1 and entries != {1}:
            raise ValueError(
                f"The model has no plate, and its observations {list(self.unplated)} do not run "
                f'over the {self.rows} rows. Observe them inside pyro.plate("data", len(x)).'
            )
        return total


def log_prob_by_entry(site: Any, draws: int) -> Tensor:
    """``(draws, entries)``: along the value's first dimension, if that is independent."""
    distribution, value, mask = site["fn"], site["value"], site["mask"]
    while isinstance(distribution, Independent):
        if isinstance(mask, Tensor):
            mask = mask[(..., *[None] * distribution.reinterpreted_batch_ndims)]
        distribution = distribution.base_dist
    log_prob = scale_and_mask(distribution.log_prob(value), mask=mask)
    entries = len(value) if value.dim() > distribution.event_dim else 1
    return log_prob.reshape(draws, entries, -1).sum(2)


def check_rank(site: Any, rank: int) -> None:
    """A column of values under a row of distributions would pair each with all."""
    if len(shape := batch_shape(site)) > rank:
        raise ValueError(
            f"Site {site['name']!r} has log densities of shape {tuple(shape)}, with more "
            "dimensions than plates. Check its value's shape, or use .to_event(1)."
        )
