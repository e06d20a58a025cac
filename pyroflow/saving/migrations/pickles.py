"""A pickle or joblib dump from the time of format 1."""

import os
import pickle
from typing import Any
from unittest import mock

import joblib
import torch
from sklearn.base import BaseEstimator

from pyroflow.core import private
from pyroflow.core.modes import TURN
from pyroflow.core.module import Module, name_children
from pyroflow.saving import kinds
from pyroflow.saving.decoding import restore_estimator
from pyroflow.saving.migrations.former import Described, Former, former_class
from pyroflow.saving.migrations.models import describe


@torch.inference_mode(False)
def upgrade(path: str | os.PathLike[str]) -> Any:
    """Open a pickle or joblib dump from the time of format 1, such as that of a ``Pipeline``.

    **It runs any code that the file names**, as ``pickle`` does: open only files that you trust.
    """
    found: dict[int, Former] = {}  # each after those that it holds

    def create(cls: Any, *fields: Any) -> Former:
        set_state(old := object.__new__(cls), {str(at): field for at, field in enumerate(fields)})
        return old

    def set_state(old: Former, state: dict[str, Any]) -> None:
        vars(old).update(state)
        found[id(old)] = found.pop(id(old), old)

    def find_class(unpickler: Any, module: str, name: str) -> Any:
        users = None
        if not module.startswith("pyroflow."):
            users = pickle._Unpickler.find_class(unpickler, module, name)
            bases = map(kinds.kind_of, users.__mro__) if isinstance(users, type) else ()
            if not (name := next((kind for kind in bases if kind in kinds.PLACES), "")):
                return users
        root = users or (kinds.of_kind(name) if name in kinds.PLACES else object)
        while root.__dictoffset__ or issubclass(root, tuple):
            root = root.__base__
        return former_class(name, root, __new__=create, __setstate__=set_state, users_class=users)

    # joblib has no hook for the classes that it finds.
    with TURN, mock.patch.object(joblib.numpy_pickle.NumpyUnpickler, "find_class", find_class):
        loaded = joblib.load(path)
        for old, new in [(old, describe(old)) for old in found.values()]:
            if new is not None:
                _build(new, old)
    return loaded


def _built(value: Any) -> Any:
    """``value`` with an object in the place of each description."""
    if isinstance(value, Described):
        return _build(value)
    if type(value) in (list, tuple):
        return type(value)(map(_built, value))
    return {key: _built(part) for key, part in value.items()} if type(value) is dict else value


def _build(new: Described, old: Any = None) -> Any:
    """It is built in the ``old`` object, if there is one, since others hold that."""
    cls, arguments, state = kinds.of_kind(new.kind), _built(new.arguments), _built(new.state)
    added: dict[str, Any] = {}  # by a user's subclass
    if old is not None:
        users, added = old.users_class, dict(vars(old)) if old.users_class else {}
        vars(old).clear()
        old.__class__ = users or cls
    if issubclass(cls, BaseEstimator):
        return restore_estimator(old, arguments | state)
    built = kinds.construct(cls, arguments, blank=old)
    if state is not None:
        kinds.edit(built, new.edits or {}, {} if added else state)
        kinds.fill(kinds.own_layers(built, arguments), state, new.evaluating or [])
    for name, part in added.items():
        own = vars(built).setdefault(name, part)
        if name in private.REGISTERED:
            own.update(part | own)
    if isinstance(built, Module):
        name_children(built)
    return built
