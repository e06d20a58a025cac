"""Data as rows: a tensor, or tuples and dicts of tensors that share their first dimension."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pyroflow.core import private
from pyroflow.core.private import pytree

Rows: TypeAlias = Any

_COLUMNS = "column_names"  # a table's names travel with its tensor


@dataclass(frozen=True)
class Deferred:
    """A memory map or SciPy CSR matrix. Only the rows that are taken become a tensor."""

    source: Any
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.source.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Tensor | slice) -> Tensor:
        return as_tensors("rows", self.source[as_plain(index)], self.dtype).to(self.dtype)


def deferring(name: str, data: Rows, dtype: torch.dtype | None = None) -> Rows:
    """:func:`as_tensors`, but memory maps and sparse matrices become :class:`Deferred`."""

    def defer(value: Any) -> Any:
        if isinstance(value, Tensor) and value.layout != torch.strided and value.dim() == 2:
            from scipy.sparse import csr_array  # torch cannot take rows of its own CSR

            value = value.to_sparse_csr()
            parts = value.values(), value.col_indices(), value.crow_indices()
            like, value = value.values(), csr_array((*map(as_plain, parts),), value.shape)
        elif hasattr(value, "tocsr"):
            like = (value := value.tocsr()).data
        elif isinstance(value, np.memmap) and value.ndim:
            like = value
        else:
            return value
        return Deferred(value, as_tensors(name, like[:0], dtype).dtype)

    return as_tensors(name, pytree.tree_map(defer, data), dtype)


def as_plain(data: Any) -> Any:
    """A tensor or masked array as a plain array, with NaN for what is masked; all else as it is."""
    if isinstance(data, Tensor):
        return (data.float() if data.dtype == torch.bfloat16 else data).to_dense().numpy(force=True)
    return np.where(data.mask, np.nan, data.data) if np.ma.is_masked(data) else data


def as_tensors(name: str, data: Rows, dtype: torch.dtype | None = None) -> Rows:
    """Turn arrays, sparse matrices and DataFrames into dense tensors. Integers stay integers.

    Floats take ``dtype``. Without one, tensors keep theirs and arrays take torch's default.

    >>> as_tensors("x", {"size": np.ones(2), "kind": np.arange(2)})
    {'size': tensor([1., 1.]), 'kind': tensor([0, 1])}
    """

    def convert(path: Any, value: Any) -> Any:
        if isinstance(value, Tensor):
            value = value if value.layout == torch.strided else value.to_dense()
            cast = dtype and value.is_floating_point() and value.dtype != dtype
            return name_columns(value.to(dtype), column_names(value)) if cast else value
        value = value.toarray() if hasattr(value, "toarray") else value
        if not hasattr(value, "__array__") or np.isscalar(value):
            return value
        array = np.asarray(as_plain(value))
        if array.dtype.kind == "O":  # a table that mixes kinds of number
            try:
                array = array.astype(np.float64)
            except (TypeError, ValueError) as error:
                raise TypeError(
                    f"{name}{pytree.keystr(path)} must hold numbers only ({error}). "
                    "Encode text and categories, and fill in missing values."
                ) from None
        if array.dtype.kind not in "biuf":
            raise TypeError(
                f"{name}{pytree.keystr(path)} has dtype {array.dtype}. Encode it as numbers."
            )
        floats = (dtype or torch.get_default_dtype()) if array.dtype.kind == "f" else None
        tensor = torch.as_tensor(
            np.array(array, array.dtype.newbyteorder("="), order="C"), dtype=floats
        )
        return name_columns(tensor, list(value.columns) if hasattr(value, "columns") else None)

    return (
        convert((), data) if isinstance(data, Tensor) else pytree.tree_map_with_path(convert, data)
    )


def named_tensors(name: str, data: Rows) -> Iterator[tuple[str, Tensor]]:
    """Each tensor that has rows, under the expression that finds it."""
    for path, value in (
        [((), data)] if isinstance(data, Tensor) else pytree.tree_leaves_with_path(data)
    ):
        if _has_rows(value):
            yield name + pytree.keystr(path), value


def row_counts(data: Rows, name: str = "data") -> dict[str, int]:
    return {path: len(value) for path, value in named_tensors(name, data)}


def dimension_sizes(data: Rows) -> set[int]:
    return {size for _, value in named_tensors("", data) for size in value.shape}


def count_rows(name: str, data: Rows) -> int:
    """The number of rows, which all tensors must agree on."""
    if not (counts := row_counts(data, name)):
        raise TypeError(f"{name} is a {type(data).__name__}. Pass a tensor or array of rows.")
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{path} has {count}" for path, count in counts.items())
        raise ValueError(
            f"The numbers of rows differ: {found}. Pass one entry for each row, and keep "
            "tensors that do not run over the rows out of the data."
        )
    return next(iter(counts.values()))


def map_rows(function: Callable[..., Tensor], data: Rows, *others: Rows) -> Rows:
    """Apply ``function`` to the tensors that have rows, and pass all else through."""

    def apply(value: Any, *rest: Any) -> Any:
        if not _has_rows(value):
            return value
        return name_columns(function(value, *rest), column_names(value))

    return (
        apply(data, *others) if isinstance(data, Tensor) else pytree.tree_map(apply, data, *others)
    )


def take_rows(data: Rows, index: Tensor | slice) -> Rows:
    """The same rows of every tensor."""
    return map_rows(lambda value: value[index], data)


def blocks(count: int, size: int) -> Iterator[slice]:
    """Slices of at most ``size`` that cover ``count`` rows; one empty slice if there are none."""
    size = max(size, 1)
    return (slice(start, start + size) for start in range(0, max(count, 1), size))


def collect(parts: Iterable[Sequence[Tensor]], rows: int) -> list[Tensor]:
    """Join each block's tensors as they come. Kept apart, they would pin gigabytes of the heap."""
    wholes: list[Tensor] = []
    start = 0
    for part in parts:
        if len(part[0]) == rows:
            return list(part)
        wholes = wholes or [block.new_empty(rows, *block.shape[1:]) for block in part]
        for whole, block in zip(wholes, part, strict=True):
            whole[start : start + len(block)] = block
        start += len(part[0])
    return wholes


def in_blocks(work: Callable[[slice], Sequence[Tensor]], rows: int, size: int) -> list[Tensor]:
    """``work`` on slices of at most ``size`` rows, with its tensors joined."""
    return collect(map(work, blocks(rows, size)), rows)


def out_buffer(tensor: Tensor) -> Tensor | None:
    """``tensor`` as the ``out`` of an operation, unless a derivative or ``vmap`` needs it."""
    return None if torch.is_grad_enabled() or private.is_transformed() else tensor


def column_names(value: Tensor) -> list[Any] | None:
    """The names of the columns, if ``value`` came from a table."""
    return vars(value).get(_COLUMNS)


def name_columns(value: Tensor, names: list[Any] | None) -> Tensor:
    if names is not None:
        vars(value)[_COLUMNS] = names
    return value


def _has_rows(value: object) -> bool:
    return isinstance(value, Tensor | Deferred) and len(value.shape) > 0


def row_keys(rows: Tensor) -> Tensor:
    """A hash of each row's bits."""
    from pandas.util import hash_array  # pandas is slow to import

    flat = rows.reshape(len(rows), rows.shape[1:].numel())
    odd = hash_array(np.arange(flat.shape[1])) | np.uint64(1)
    parts = (part.float().contiguous().view(torch.int32) for part in flat.split(4096))
    sums = [(bits.numpy(force=True).astype(np.uint64) * odd).sum(1) for bits in parts]
    return torch.as_tensor(hash_array(np.concatenate(sums)).view(np.int64))


def mostly_distinct(keys: Tensor) -> bool:
    """Whether rows with these hashes seldom repeat, so that an equal row is no coincidence."""
    return len(keys.unique()) > 0.9 * len(keys)
