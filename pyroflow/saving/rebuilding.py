"""A trial of what was encoded, so that nothing is found to be missing only when it is loaded."""

from typing import Any

import torch
from torch import nn

from pyroflow.saving import kinds
from pyroflow.saving.decoding import Decoder
from pyroflow.saving.encoding import Encoder


@torch.inference_mode(False)
def add_edits(encoder: Encoder) -> None:
    """Rebuild each module of ours, and add to its entry what a user has changed inside it.

    Raises:
        ValueError: If the module cannot be rebuilt even so.
    """
    trial = _Trial(encoder)
    for number, value in [*encoder.known.values()]:
        if isinstance(value, nn.Module) and "kind" in encoder.entries[number]:
            trial.decode({"entry": number}, path=type(value).__name__)


class _Trial(Decoder):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__({"entries": encoder.entries}, encoder.tensors)
        self.encoder = encoder

    def _entry(self, number: int, live: Any, path: str) -> Any:
        if self.encoder.entries[number].keys() & {"yours", "foreign"}:
            return self._original(self.encoder.entries[number])
        return super()._entry(number, live, path)

    def _edits(self, entry: dict[str, Any], new: nn.Module) -> dict[str, Any]:
        module = self._original(entry)
        if edits := kinds.edits_of(module, new, kinds.arguments_of(module)):
            entry["edits"] = self.encoder.named(edits)
        return super()._edits(entry, new)

    def _original(self, entry: dict[str, Any]) -> Any:
        entries = self.encoder.entries
        return next(value for at, value in self.encoder.known.values() if entries[at] is entry)
