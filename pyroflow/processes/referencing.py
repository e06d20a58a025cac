"""What the FNP, the residual FNP and the FP-VAE share: an encoder and a reference set."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyroflow.core.checks import check_count, check_finite
from pyroflow.core.modes import evaluating
from pyroflow.core.module import Module
from pyroflow.core.rows import Rows, count_rows, in_blocks, take_rows
from pyroflow.nn.images import laid_out_for
from pyroflow.processes.reference import ReferenceCache, StoredRows

BLOCK_ROWS = 1024


class Parents(NamedTuple):
    """For each row, positions in the reference set and their probabilities, both ``(N, k)``."""

    indices: Tensor
    probabilities: Tensor


class Connectivity(NamedTuple):
    """Some rows' chances of no parent, and each reference's expected number of children.

    Children are counted among those rows and the other references.
    """

    no_parent: Tensor
    children: Tensor


class ReferenceModel(Module):
    """Base of the models on a reference set. The subclasses document the arguments."""

    def __init__(
        self, encoder: nn.Module, reference_x: Rows, prefix: str, name: str | None, gaps: bool
    ) -> None:
        super().__init__(name)
        if not isinstance(encoder, nn.Module):
            raise TypeError(f"encoder is a {type(encoder).__name__}. Pass a torch.nn.Module.")
        self.prefix, self.encoder, self._cache = prefix, encoder, ReferenceCache()
        like = self._like_encoder
        self.reference = StoredRows("reference_x", reference_x, like.dtype, gaps).to(like.device)

    def derived_arguments(self) -> dict[str, Any]:
        return {"reference_x": self.reference.named_rows}

    def check_k(self, k: int, most: int | None = None) -> None:
        """Refuse a number of parents that the references cannot supply."""
        if check_count("k", k) > (most := min(most or k, self.reference.count)):
            raise ValueError(f"k is {k}, but a row has at most {most} parents. Pass no more.")

    @property
    def _like(self) -> Tensor:
        """A tensor of the model's dtype and device."""
        raise NotImplementedError

    @property
    def _like_encoder(self) -> Tensor:
        tensors = *self.encoder.parameters(), *self.encoder.buffers(), torch.empty(0)
        return next(tensor for tensor in tensors if tensor.is_floating_point()).detach()

    def _conform(self, x: Rows, name: str = "x") -> Rows:
        return self.reference.conform(name, x, self._like.dtype)

    def _stored(self, name: str, rows: Rows, gaps: bool = False) -> StoredRows:
        return StoredRows(name, rows, self._like.dtype, gaps).to(self._like.device)

    def _as_reference(self, x: Rows) -> StoredRows:
        return self._stored("reference_x", self._conform(x, "reference_x"), self.reference.gaps)

    def _call_encoder(self, x: Rows) -> Any:
        return self.encoder(laid_out_for(self.encoder, x))

    def _features(self, x: Rows) -> Tensor:
        features = self._call_encoder(x)
        check_finite("The encoder's output (is x standardised? did training diverge?)", features)
        return features

    def _in_blocks(self, encode: Callable[[Rows], Sequence[Tensor]], x: Rows) -> list[Tensor]:
        """``encode`` as prediction calls it: with no dropout, on a few rows at a time."""
        with evaluating(self.encoder):
            return in_blocks(lambda at: encode(take_rows(x, at)), count_rows("x", x), BLOCK_ROWS)

    def _example(self, *, members: bool = False) -> tuple[Rows, Tensor]:
        """Two references and their features, which may be those of an ensemble's ``members``."""
        rows = count_rows("x", some := take_rows(self.reference.rows, slice(2)))
        with torch.no_grad(), evaluating(self.encoder):
            output = self._call_encoder(some)
        shape = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        if not isinstance(shape, tuple) or len(shape) not in (2, 2 + members) or shape[-2] != rows:
            raise ValueError(
                f"encoder returned {shape} for {rows} rows. It must return one tensor of shape "
                f"(rows, features){' or (members, rows, features)' * members}."
            )
        return some, output
