"""The reference set: the training rows that other rows take as parents."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pyroflow.core import private
from pyroflow.core.checks import check_count, check_finite, checks_values
from pyroflow.core.module import HoldsData
from pyroflow.core.private import pytree
from pyroflow.core.rows import (
    Deferred,
    Rows,
    as_tensors,
    column_names,
    count_rows,
    deferring,
    map_rows,
    mostly_distinct,
    name_columns,
    named_tensors,
    row_keys,
    take_rows,
)

T = TypeVar("T")

MAX_REFERENCES = 30_000
MIN_TELLING_ROWS = 5


def split_reference(
    data: Rows, size: int, generator: torch.Generator | None = None
) -> tuple[Rows, Rows]:
    """Split training rows at random into ``size`` references and the leaves.

    A row that was both would be its own parent, and would be counted twice. The leaves of a sparse
    matrix stay sparse, in SciPy's CSR format.

    >>> (reference_x, reference_y), (x, y) = split_reference((torch.ones(9, 2), torch.ones(9)), 4)
    >>> len(reference_y), len(y)
    (4, 5)
    """
    data = deferring("data", data)
    if check_count("size", size) > (rows := count_rows("data", data)):
        raise ValueError(f"size is {size}, but data has {rows} rows. Pass at most that many.")
    order = torch.randperm(rows, generator=generator)

    def leaves(part: Any) -> Any:
        if isinstance(part, Deferred) and hasattr(part.source, "tocsr"):
            return part.source[order[size:].numpy()]
        return take_rows(part, order[size:])

    return take_rows(data, order[:size]), map_rows(leaves, data)


def as_labels(name: str, y: Rows, classes: int | None, dtype: torch.dtype) -> Tensor:
    """Targets as finite numbers, or as positions among so many ``classes``."""
    y = as_tensors(name, y, dtype)
    if not isinstance(y, Tensor) or not y.dim():
        raise TypeError(f"{name} is a {type(y).__name__} with no rows. Pass a tensor or array.")
    check_finite(name, y)
    if classes is None:
        return y.to(dtype)
    labels = y.long()
    if y.dim() != 1:
        raise ValueError(f"{name} has shape {tuple(y.shape)}. Pass classes in shape (rows,).")
    if checks_values() and (wrong := (labels != y) | (labels < 0) | (labels >= classes)).any():
        raise ValueError(
            f"{name} holds {y[wrong][0].item()}, but there are {classes} classes. "
            f"Number them from 0 to {classes - 1}."
        )
    return labels


class StoredRows(HoldsData):
    """A copy of rows, held in buffers so that it moves and is saved with the weights."""

    part0: Tensor

    def __init__(self, name: str, rows: Rows, dtype: torch.dtype, gaps: bool = False) -> None:
        super().__init__()
        self.gaps = gaps
        rows = as_tensors(name, rows, dtype)
        if not 1 <= (count := count_rows(name, rows)) <= MAX_REFERENCES:
            raise ValueError(
                f"{name} has {count} rows. Pass 1 to {MAX_REFERENCES:,}: the DAG over the "
                "references takes memory in the square of their number."
            )
        for path, tensor in named_tensors(name, rows):
            self._check_values(path, tensor)
        tensors, structure = pytree.tree_flatten(rows)
        for number, tensor in enumerate(tensors):
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} holds a {type(tensor).__name__}. Pass tensors or arrays.")
            self.register_buffer(f"part{number}", tensor.detach().clone())
        self.columns = {path: column_names(part) for path, part in named_tensors("", rows)}
        self.outline = pytree.tree_unflatten(range(len(tensors)), structure)

    @property
    def rows(self) -> Rows:
        if self.outline == 0:
            return private.buffers_of(self)["part0"]
        numbers, structure = pytree.tree_flatten(self.outline)
        return pytree.tree_unflatten(
            [private.buffers_of(self)[f"part{number}"] for number in numbers], structure
        )

    @property
    def named_rows(self) -> Rows:
        """The rows, with the names of their columns."""
        for path, part in named_tensors("", rows := self.rows):
            name_columns(part, self.columns[path])
        return rows

    @property
    def count(self) -> int:
        return self.part0.shape[0]

    def conform(self, name: str, rows: Rows, dtype: torch.dtype) -> Rows:
        """Convert and move other ``rows``, and check that they are finite and shaped like these."""
        rows = as_tensors(name, rows, dtype)
        count_rows(name, rows)
        ours, theirs = dict(named_tensors(name, self.rows)), dict(named_tensors(name, rows))
        if ours.keys() != theirs.keys():
            raise ValueError(
                f"{name} has parts {list(theirs)}, but the references have {list(ours)}. "
                "Pass the same parts."
            )
        for path, tensor in theirs.items():
            if tensor.shape[1:] != ours[path].shape[1:]:
                raise ValueError(
                    f"{path} has shape {tuple(tensor.shape)}, but the references have "
                    f"{tuple(ours[path].shape)}. Reshape it so that only the rows differ in number."
                )
            known, given = self.columns[path.removeprefix(name)], column_names(tensor)
            if known and given and known != given:
                raise ValueError(
                    f"{path} has columns {given}, but the references have {known}. "
                    "Select those, in that order."
                )
            self._check_values(path, tensor)
        device, floats = ours[path].device, all(part.is_floating_point() for part in ours.values())
        return map_rows(lambda part: part.to(device, dtype if floats else None), rows)

    def check_apart_from(self, data: Rows) -> None:
        """Refuse training rows that include these, unless rows repeat anyway."""
        _, ours = max(named_tensors("", self.rows), key=lambda named: named[1].numel())
        for _, rows in named_tensors("", data) if self.count >= MIN_TELLING_ROWS else ():
            if rows.shape[1:] == ours.shape[1:] and len(rows) >= self.count:
                keys = row_keys(rows)
                if torch.isin(row_keys(ours), keys).all() and mostly_distinct(keys):
                    raise ValueError(
                        "Every reference is also among the training rows, and would be its own "
                        "parent. Part them with pf.split_reference."
                    )

    def _check_values(self, path: str, tensor: Tensor) -> None:
        if checks_values():
            check_finite(path, tensor.nan_to_num(0, torch.inf, -torch.inf) if self.gaps else tensor)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Take as many rows as were saved."""
        for name, ours in private.buffers_of(self).items():
            if ours is not None and (saved := state.get(prefix + name)) is not None:
                private.buffers_of(self)[name] = ours.new_zeros(len(saved), *ours.shape[1:])
        super()._load_from_state_dict(state, prefix, *args)


class ReferenceCache:
    """The references' encoding, kept while everything that it came from stays the same."""

    def __init__(self) -> None:
        self.entry: tuple[list[Tensor], Any] | None = None

    def get(self, sources: list[Tensor], compute: Callable[[], T]) -> T:
        # Contents are compared, since optimisers that write through .data leave no other sign.
        entry = self.entry
        if entry is None or len(entry[0]) != len(sources) or not all(map(_same, entry[0], sources)):
            self.entry = entry = [source.detach().clone() for source in sources], compute()
        return entry[1]

    def __getstate__(self) -> dict[str, None]:
        return {"entry": None}


def tensors_of(*modules: nn.Module) -> list[Tensor]:
    """Their weights and buffers, in one walk."""
    layers = (layer for module in modules for layer in module.modules())
    held = (
        t
        for layer in layers
        for t in (*private.weights_of(layer).values(), *private.buffers_of(layer).values())
    )
    return [tensor for tensor in held if tensor is not None]


def _same(old: Tensor, new: Tensor) -> bool:
    if (old.dtype, old.device) != (new.dtype, new.device):
        return False
    return torch.equal(old, new) or (old.shape == new.shape and old.allclose(new, 0, 0, True))
