"""One joint draw of a model's or guide's sites for all the rows, in as many calls as that takes."""

import itertools
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyroflow.core.rows import Rows, blocks, dimension_sizes, row_counts
from pyroflow.programs.feeding import size_of
from pyroflow.programs.layout import Layout
from pyroflow.programs.program import trace
from pyroflow.programs.sites import batch_shape, plate_dims, sample_sites


class Sweep(Messenger):
    """A handler under which each call covers its own span of the rows, and shares all else.

    The spans are ``batches``. If there is only one, they are the items of the plates that
    subsample, which are handed out in order. No site is scaled.

    Args:
        layout: The model's.
        batches: All the rows.
        given: Values of latent sites, for all the rows.
        redrawn: Observed sites to sample anew. Their data move to ``site["infer"]["obs"]``.
        sampled: Plates that subsample, of which one span will do.

    Attributes:
        spans: By plate, the items that the present call covers.
        joined: What :meth:`join` has put together.
        sites: Each site as it was in the first call that had it.
    """

    def __init__(
        self,
        layout: Layout,
        batches: Sequence[Rows],
        given: Mapping[str, Tensor] | None = None,
        redrawn: Callable[[Any], bool] = lambda site: False,
        sampled: Container[str] = (),
    ) -> None:
        super().__init__()
        self.layout, self.batches, self.given, self.redrawn = layout, batches, given or {}, redrawn
        self.sampled = sampled
        self.spans: dict[str, range] = {}
        self.joined: dict[Hashable, Tensor] = {}
        self.sites: dict[str, Any] = {}
        self._lengths: dict[str, int] = {}
        self._drawn: dict[Hashable, Tensor] = {}

    def traces(self, function: Callable[..., Any]) -> Iterator[Trace]:
        """Of each call of ``function``, which must run under this handler."""
        for batch in self._calls():
            found = trace(function, batch)
            for name, site in sample_sites(found).items():
                self.sites.setdefault(name, site)
                splits = len(self.spans) if len(self.batches) == 1 else 1
                if not site["is_observed"] and len(self.axes(site)) < splits:  # it will come again
                    self._drawn.setdefault(self._key(site), site["value"])
            yield found

    def axes(self, site: Any, event_dim: int = 0) -> dict[str, int]:
        """The plates around ``site`` that one call does not cover, and their negative axes."""
        if not self.spans:
            return {}
        dims = self.layout.plate_dims(site).items()
        return {name: dim - event_dim for name, dim in dims if dim and name in self.spans}

    def join(self, key: Hashable, part: Tensor, axes: Mapping[str, int], fill: float = 0) -> None:
        """Put this call's ``part`` in its place. ``fill`` stays where no call has the site."""
        if not axes:
            self.joined.setdefault(key, part)
            return
        if key not in self.joined:
            shape = [*part.shape]
            for name, axis in axes.items():
                shape[axis] = self._lengths[name]
            self.joined[key] = part.new_full(shape, fill)
        place = self.joined[key]
        for name, axis in axes.items():
            span = self.spans[name]
            place, part = place.narrow(axis, span.start, len(span)), part.narrow(axis, 0, len(span))
        place.copy_(part)

    def join_value(self, site: Any) -> None:
        value = site["value"].expand(batch_shape(site) + site["fn"].event_shape)
        self.join(site["name"], value, self.axes(site, site["fn"].event_dim))

    @property
    def values(self) -> dict[str, Tensor]:
        """What :meth:`join_value` has put together."""
        return {name: self.joined[name] for name in self.sites if name in self.joined}

    def position(self, site: Any, plate: str) -> int:
        """The item that ``site`` belongs to, of a plate that is looped over."""
        (frame,) = (frame for frame in site["cond_indep_stack"] if frame.name == plate)
        place = (frame.counter - 1) % frame.size
        return int(self._items(plate, frame.size)[place]) if plate in self.spans else place

    def _calls(self) -> Iterator[Rows]:
        if len(self.batches) > 1:
            ends = [0, *itertools.accumulate(map(size_of, self.batches))]
            self._lengths = dict.fromkeys(self.layout.row_plates, ends[-1])
            for batch, span in zip(self.batches, itertools.pairwise(ends), strict=True):
                self.spans = dict.fromkeys(self.layout.row_plates, range(*span))
                yield batch
            return
        yield self.batches[0]  # this call shows which plates subsample
        used = {name for site in self.sites.values() for name in plate_dims(site)}
        spans = {
            name: [
                range(self._lengths[name])[part] for part in blocks(self._lengths[name], len(first))
            ]
            for name, first in self.spans.items()
            if name in used and name not in self.sampled
        }
        for each in itertools.islice(itertools.product(*spans.values()), 1, None):
            self.spans |= zip(spans, each, strict=True)
            yield self.batches[0]

    def _pyro_sample(self, msg: Any) -> None:
        if site_is_subsample(msg):
            self._subsample(msg)
            return
        msg["scale"] = 1.0
        if msg["is_observed"] and self.redrawn(msg):
            msg["fn"], msg["infer"] = (
                msg["fn"].expand(batch_shape(msg)),
                msg["infer"] | {"obs": msg["value"]},
            )
            msg.update(value=None, is_observed=False, done=False)
        if msg["is_observed"]:
            return
        if (value := self.given.get(msg["name"])) is None:
            value = self._drawn.get(self._key(msg))
        else:
            for name, dim in self.axes(msg).items():
                items = self._items(name, msg["fn"].batch_shape[dim]).to(value.device)
                value = value.index_select(dim - msg["fn"].event_dim, items)
        if value is not None:
            msg.update(value=value, done=True)

    def _subsample(self, msg: Any) -> None:
        name, size, count = msg["name"], msg["fn"].size, msg["fn"].subsample_size
        known = self.layout.plates.get(name)
        if msg["value"] is not None or count is None:
            return
        if known and known.is_given and name in self.layout.row_plates:  # its items go unused
            msg["value"] = torch.arange(count, device=msg["fn"].device) % size
        elif count != size or (known and known.subsamples):
            length = length_in(self.batches[0], size) if name in self.layout.row_plates else size
            self._lengths[name] = length
            self.spans.setdefault(name, range(min(count, length)))
            msg["value"] = self._items(name, count).to(msg["fn"].device)

    def _items(self, plate: str, count: int) -> Tensor:
        """A plate insists on its ``subsample_size``, so the last span is padded from the first."""
        return (self.spans[plate].start + torch.arange(count)) % self._lengths[plate]

    def _key(self, site: Any) -> Hashable:
        return site["name"], *(self.spans[name].start for name in self.axes(site))


def length_in(batch: Rows, size: int) -> int:
    """How many items ``batch`` has for a plate that subsamples: its ``size``, or else the rows."""
    return size if size in dimension_sizes(batch) or not row_counts(batch) else size_of(batch)
