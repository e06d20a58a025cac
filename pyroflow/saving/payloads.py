"""An estimator pickles itself in the format of a file, so that its pickles last as files do."""

from typing import Any

import torch

from pyroflow.core import archive
from pyroflow.saving import kinds
from pyroflow.saving.decoding import Decoder, restore_estimator
from pyroflow.saving.encoding import Encoder, fitted_state
from pyroflow.saving.rebuilding import add_edits


def of(estimator: Any) -> dict[str, Any]:
    """What is not ours is left to ``pickle``, and so is a model that cannot be rebuilt."""
    rest = fitted_state(estimator)
    ours = {n: v for n, v in rest.items() if n in kinds.FITTED or kinds.kind_of(type(v))}
    tree = (encoder := Encoder(foreign=[])).tree(ours)
    try:
        add_edits(encoder)
    except (ValueError, RuntimeError):
        tree, ours = (encoder := Encoder(foreign=[])).tree({}), {}
    parts = {"tree": tree, "tensors": encoder.tensors, "foreign": encoder.foreign}
    rest = {name: value for name, value in rest.items() if name not in ours}
    return {"format": archive.VERSION, "rest": rest} | parts


@torch.inference_mode(False)  # or the model could never train
def restore(estimator: Any, payload: dict[str, Any]) -> None:
    if "format" not in payload:
        raise ValueError("An earlier pyroflow wrote this pickle. Open it with pf.upgrade(path).")
    if payload["format"] > archive.VERSION:
        raise ValueError("A later pyroflow wrote this pickle. Upgrade pyroflow.")
    decoder = Decoder(payload["tree"], payload["tensors"], foreign=payload["foreign"])
    state = decoder.model()
    decoder.apply()
    restore_estimator(estimator, payload["rest"] | state)
