"""A file of format 1 as one of format 2."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from pyroflow.core import archive, private
from pyroflow.saving.decoding import Decoder
from pyroflow.saving.encoding import Encoder
from pyroflow.saving.migrations.former import Described, Former, former_class
from pyroflow.saving.migrations.models import describe

_NETWORKS = [
    "ConvEncoder",
    "ConvField",
    "Decoder",
    "DenseField",
    "Encoder",
    "MLP",
    "PeriodicMLP",
    "SetEncoder",
]


def from_format_1(tree: Any, tensors: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
    """Entries keep their numbers. Those of stock layers and of a user's code were as they are."""
    reader, writer = _Reader(tree, tensors), _Writer()
    writer.entries = [*tree["entries"]]
    writer.tensors = dict(tensors)
    objects = [reader.decode({"entry": number}) for number in range(len(writer.entries))]
    writer.known = {id(value): (number, value) for number, value in enumerate(objects)}
    for number, (entry, old) in enumerate(zip(tree["entries"], objects, strict=True)):
        if "state" in entry and ":" not in entry.get("class", ""):
            try:
                writer.entries[number] = writer.upgraded(entry, old)
            except AttributeError as error:
                raise archive.FileError(
                    f"This file of format 1 has a {old.name_of_class} whose layers were rearranged "
                    f"({error}). Open it with the version that wrote it, and keep its state_dict."
                ) from None
    for number, value in writer.known.values():  # references have now been given their names
        if isinstance(value, Tensor):
            writer.entries[number] = writer.tensor(value, number)
    return tree | {"entries": writer.entries}, writer.tensors


class _Reader(Decoder):
    def _entry(self, number: int, live: Any, path: str) -> Any:
        if "tensor" in (entry := self.tree["entries"][number]):
            return super()._entry(number, live, path)
        self.built[number] = old = former_class(entry.get("class", ""))()
        vars(old).update(self._named(entry.get("state", {}), {}, path))
        return old


class _Writer(Encoder):
    def upgraded(self, entry: dict[str, Any], old: Former) -> dict[str, Any]:
        if not _holds_users_layer(old) and (new := describe(old)):
            label = {"yours": entry["yours"]} if "yours" in entry else {"kind": new.kind}
            return label | self._parts(new)
        # Inside a user's subclass, our other layers are filled in as the user's own are.
        parts = private.registered_in(old) if "training" in vars(old) else {}
        return {"yours": old.name_of_class, "parts": self.named(parts)}

    def encode(self, value: Any) -> Any:
        if isinstance(value, Described):
            self.entries.append({"kind": value.kind} | self._parts(value))
            return {"entry": len(self.entries) - 1}
        return super().encode(value)

    def _parts(self, new: Described) -> dict[str, Any]:
        parts = {"arguments": self.named(new.arguments), "state": self.named(new.state or {})}
        return parts | {"evaluating": new.evaluating or [], "edits": self.named(new.edits or {})}


def _holds_users_layer(old: Any) -> bool:
    """Whether one of our networks has a layer with hooks, or of a user's class, inside."""
    if old.name_of_class not in _NETWORKS:
        return False
    return any(layer.name_of_class == "" for layer in _layers_in(old))


def _layers_in(old: Any) -> Iterator[Any]:
    yield old
    for child in filter(None, vars(old).get("_modules", {}).values()):
        yield from _layers_in(child)
