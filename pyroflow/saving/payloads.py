"""An estimator pickles itself in the format of a file, so that its pickles last as files do."""

from typing import Any

import torch

from pyroflow.core import archive
from pyroflow.saving.decoding import Decoder, restore_estimator
from pyroflow.saving.encoding import Encoder, fitted_state


def of(estimator: Any) -> dict[str, Any]:
    tree = (encoder := Encoder(foreign=[])).tree(fitted_state(estimator))
    parts = {"tree": tree, "tensors": encoder.tensors, "foreign": encoder.foreign}
    return {"format": archive.VERSION} | parts


@torch.inference_mode(False)  # or the model could never train
def restore(estimator: Any, payload: dict[str, Any]) -> None:
    if "format" not in payload:
        raise ValueError("An earlier pyroflow wrote this pickle. Open it with pf.upgrade(path).")
    if payload["format"] > archive.VERSION:
        raise ValueError("A later pyroflow wrote this pickle. Upgrade pyroflow.")
    decoder = Decoder(payload["tree"], payload["tensors"], foreign=payload["foreign"])
    state = decoder.model()
    decoder.apply()
    restore_estimator(estimator, state)
