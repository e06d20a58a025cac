"""``save``, ``load`` and ``upgrade``."""

import os
import sys
from types import SimpleNamespace
from typing import Any

import joblib
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from pyroflow.core import archive
from pyroflow.core.modes import TURN
from pyroflow.estimators.base import Estimator
from pyroflow.programs.program import Program
from pyroflow.saving import classes, migrations
from pyroflow.saving.decoding import Decoder, Mismatch
from pyroflow.saving.encoding import Encoder, stock_name

_KIND = "model of pf.save"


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
        encoded = Encoder(fitted)
        archive.write(path, _KIND, encoded.tree, encoded.tensors)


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
    tree, tensors = archive.read(path, _KIND)
    with TURN:
        try:
            root = tree["entries"][tree["root"]["entry"]] if "entry" in tree["root"] else {}
            whole = into is None or "class" not in root or stock_name(into) is not None
            whole = whole or isinstance(into, classes.named(root["class"]))
            spare = [] if whole else [*into] if isinstance(into, tuple | list) else [into]
            decoder = Decoder(tree, tensors, spare)
            model = decoder.model(into if whole else None)
        except Mismatch as error:
            raise ValueError(str(error)) from None
        except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
            raise archive.altered(path, error) from error
        decoder.apply()
    return model


@torch.inference_mode(False)
def upgrade(path: str | os.PathLike[str]) -> Any:
    """Open a pickle or joblib dump that holds estimators of format 1, such as a ``Pipeline``.

    **It runs any code that the file names**, as ``pickle`` does: open only files that you trust.
    """
    restore = Estimator.__setstate__

    def migrate(estimator: Estimator, state: dict[str, Any]) -> None:
        restore(estimator, migrations.estimator_state(type(estimator), state))

    former = {
        name: SimpleNamespace(**{**vars(sys.modules.get(name, SimpleNamespace())), **named})
        for name, named in migrations.FORMER.items()
    }
    former |= {
        f"pyroflow.{a}": __import__("importlib").import_module(f"pyroflow.{b}")
        for a, b in migrations.MOVED.items()
    }
    with TURN:  # pickle finds classes by their modules' names, and joblib has no hook for that
        present = {name: sys.modules[name] for name in former if name in sys.modules}
        sys.modules.update(former)  # type: ignore[arg-type]
        Estimator.__setstate__ = migrate  # type: ignore[method-assign, assignment]
        try:
            return joblib.load(path)
        finally:
            Estimator.__setstate__ = restore  # type: ignore[method-assign]
            for name in former:
                del sys.modules[name]
            sys.modules.update(present)
