"""One module's entries in Pyro's global parameter store."""

import re
from collections.abc import Container, Iterable

import pyro
import torch
from torch import Tensor
from torch.distributions import constraints

from pyroflow.core import private

DIVIDER = "$$$"  # as in pyro.module, so that per-parameter optimiser settings work
PREFIX = "pyroflow."


class Entries:
    """Keeps the store pointing at a module's tensors, and takes over values loaded into it."""

    def __init__(self, name: str, *, automatic: bool) -> None:
        self.name = name
        self.automatic = automatic
        self.scope = f"{PREFIX}{name}/"  # for PyroModules inside, which make entries of their own
        self._held: dict[str, tuple[Tensor, Tensor]] = {}  # the module's tensor, the store's
        self._checked_at = 0
        self._restored = False

    def sync(self, path: str, tensor: Tensor) -> str:
        """Make the store's entry for ``path`` share memory with ``tensor``; return its key."""
        key = PREFIX + self.name + DIVIDER + path
        stored = private.stored_values().get(key)
        held, entered = self._held.get(key, (None, None))
        if held is tensor and stored is entered:
            return key
        if stored is not None:
            if stored is not entered:
                _restore(key, tensor, stored)
                self._restored = True
            forget([key])
        # Code that walks the store expects leaves that need gradients; a buffer's alias gets none.
        with torch.inference_mode(tensor.is_inference()):
            entry = tensor if tensor.requires_grad else tensor.detach().requires_grad_()
        self._held[key] = tensor, entry
        _put(key, entry)
        return key

    def check_all_claimed(self, live_names: Container[str]) -> None:
        """Raise if the store holds loaded weights that may have been meant for this module."""
        store = pyro.get_param_store()
        certain = self._restored and not self.automatic
        if certain or not self._held or len(store) == self._checked_at:
            return
        for key in list(store):
            owner = re.split(r"[/$]", key.removeprefix(PREFIX))[0]
            outermost = owner.partition(".")[0]
            # A part can outlive its program, and a module can be collected during this loop.
            unclaimed = owner not in live_names and outermost not in live_names and key in store
            if key.startswith(PREFIX) and unclaimed:
                raise RuntimeError(
                    f"The parameter store holds weights of {outermost!r}, which no module claims; "
                    f"this one is {self.name!r}. Pass name={outermost!r} to the module that they "
                    "belong to, or discard them with pyro.clear_param_store()."
                )
        self._checked_at = len(store)

    def release(self) -> None:
        """Remove the module's tensors from the store, under whichever names they have."""
        entered = {id(entry) for _, entry in self._held.values()}
        stored = snapshot().items()
        forget(key for key, tensor in stored if id(tensor) in entered or key.startswith(self.scope))
        self._held.clear()


def snapshot() -> dict[str, Tensor]:
    """The entries, to loop over: a module that is collected meanwhile takes its own away."""
    return private.stored_values().copy()


def forget(keys: Iterable[str]) -> None:
    """Delete entries, also where one tensor has several names."""
    store = pyro.get_param_store()
    for key in keys:
        if (tensor := private.stored_values().get(key)) is not None:
            _put(key, tensor)  # deleting another of its names removed the reverse entry
            del store[key]


def replace(key: str, tensor: Tensor, constraint: constraints.Constraint) -> None:
    """Make ``tensor`` the unconstrained value under ``key``."""
    forget([key])
    _put(key, tensor, constraint)


def assign(live: Tensor, value: Tensor) -> None:
    """Give the tensor ``live`` the memory of ``value``."""
    if live.is_inference():  # built under inference_mode: with new data alone it could not train
        private.swap_tensors(live, value.detach().requires_grad_(live.requires_grad))
    else:
        live.data = value


def _put(key: str, tensor: Tensor, constraint: constraints.Constraint = constraints.real) -> None:
    # pyro.param would store a copy of a tensor that is not contiguous, and train the copy.
    pyro.get_param_store().set_state({"params": {key: tensor}, "constraints": {key: constraint}})


def _restore(key: str, tensor: Tensor, loaded: Tensor) -> None:
    if loaded.shape != tensor.shape:
        raise RuntimeError(
            f"The parameter store holds {key!r} with shape {tuple(loaded.shape)}, but the module "
            f"has {tuple(tensor.shape)}. Build the module as it was when the store was saved, "
            "or call pyro.clear_param_store()."
        )
    with torch.no_grad():
        tensor.copy_(loaded)
