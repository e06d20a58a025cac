"""``save`` and ``load``."""

import os
from typing import Any

import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyroflow.core import archive
from pyroflow.core.modes import TURN
from pyroflow.programs.program import Program
from pyroflow.saving import kinds
from pyroflow.saving.decoding import Decoder, Mismatch
from pyroflow.saving.encoding import Encoder, name_in_file
from pyroflow.saving.migrations.files import from_format_1
from pyroflow.saving.rebuilding import add_edits

_KIND = "model of pf.save"
_FACTORIES = {"empty", "zeros", "ones", "full", "rand", "randn", "arange", "linspace", "logspace"}


def save(fitted: Any, path: str | os.PathLike[str]) -> None:
    """Write an estimator, program, flow or amortised guide to one safetensors file.

    The file holds weights, references, units, column names, classes and settings, and no code.
    **That of an FNP or FP-VAE contains training rows.** Any earlier file stays whole until the new
    one is.

    Of your own classes and functions it keeps the weights and buffers of the modules that they
    hold or name, and all ``pyro.param``\\ s, as only a run would show which they use.
    """
    if isinstance(fitted, BaseEstimator):
        check_is_fitted(fitted)
    else:
        Program.of(fitted)
    with TURN:  # another thread's fit may be changing the weights or the store
        tree = (encoder := Encoder()).tree(fitted)
        try:
            add_edits(encoder)
        except (ValueError, RuntimeError) as error:
            raise TypeError(
                f"pf.save cannot rebuild this model from its arguments ({error}) Pass your layers "
                "to the constructors, or use pickle."
            ) from None
        archive.write(path, _KIND, tree, encoder.tensors)


@torch.inference_mode(False)  # or the model could never train
def load(path: str | os.PathLike[str], into: Any = None) -> Any:
    """Read what :func:`save` wrote, onto the CPU. No code from the file is run.

    A ``pyro.param`` whose name is taken is restored when the program first asks for it.

    Args:
        path: The file.
        into: Needed if the model has code of yours. Either the whole program, built as before,
            which is filled in and returned; or just your network or function, or a tuple of them.

    Raises:
        FileError: If the file is truncated, altered, foreign or of a newer format.
    """
    version, tree, tensors = archive.read(path, _KIND)
    with TURN:
        try:
            with _Budget(tensors):
                tree, tensors = from_format_1(tree, tensors) if version == 1 else (tree, tensors)
                whole = into is None or _is_whole(into, tree)
                parts = [] if whole else [*into] if isinstance(into, tuple | list) else [into]
                model = (decoder := Decoder(tree, tensors, parts)).model(into if whole else None)
        except archive.FileError:
            raise
        except Mismatch as error:
            if into is None and not any("yours" in entry for entry in tree["entries"]):
                raise archive.altered(path, error) from error
            raise ValueError(str(error)) from None
        except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
            raise archive.altered(path, error) from error
        decoder.apply()
    return model


def _is_whole(into: Any, tree: Any) -> bool:
    """Whether ``into`` stands for the whole model, and not for the user's parts of it."""
    root = tree["entries"][tree["root"]["entry"]] if "entry" in tree["root"] else {}
    if "kind" not in root and "class" not in root:
        return True
    cls = kinds.of_kind(root["kind"]) if "kind" in root else kinds.stock_class(root["class"])
    return name_in_file(into) is not None or isinstance(into, cls)


class _Budget(TorchFunctionMode):
    """Refuses sizes in a file's arguments that its tensors could not fill."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.left = 2**26 + 8 * sum(tensor.numel() for tensor in tensors.values())

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(call, "__name__", "") in _FACTORIES:
            self.left -= 1000 + call(*args, **kwargs | {"device": "meta"}).numel()
            if self.left < 0:
                raise ValueError("it declares a larger model than it holds")
        return call(*args, **kwargs)
