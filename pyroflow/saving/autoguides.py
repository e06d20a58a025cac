"""Saved values for an autoguide that has not run, and so has no weights to put them in yet."""

import itertools
import weakref
from typing import Any

import torch
from pyro import poutine
from pyro.infer.autoguide import AutoCallable, AutoGuide, AutoGuideList, AutoMessenger
from torch import Tensor

from pyroflow.core import private, store
from pyroflow.core.modes import forked
from pyroflow.core.rows import map_rows
from pyroflow.programs.layout import Layout, quietly
from pyroflow.programs.sweeps import length_in

_PENDING = "_saved_values"
_TAKEN: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def is_lazy(value: object) -> bool:
    """Whether ``value`` makes its weights on its first call."""
    guide = isinstance(value, AutoGuide | AutoMessenger)
    return guide and not isinstance(value, AutoGuideList | AutoCallable)


def has_run(guide: Any) -> bool:
    return any(True for _ in guide.parameters())


def values_of(guide: Any) -> dict[str, Any]:
    """Its tensors and each weight's constraint, by their paths, and its plates' sizes."""
    if _PENDING in vars(guide) and not (isinstance(guide, AutoMessenger) and has_run(guide)):
        return vars(guide)[_PENDING]
    tensors = dict(itertools.chain(guide.named_parameters(), guide.named_buffers()))
    constraints = {
        f"{path}.{name}".lstrip("."): constraint
        for path, layer in guide.named_modules()
        for name, constraint in private.constraints_of(layer).items()
    }
    frames = private.prototype_frames(guide).items()
    plates = {name: int(frame.full_size or frame.size) for name, frame in frames}
    return {"tensors": tensors, "constraints": constraints, "plates": plates}


def defer(guide: Any, values: dict[str, Any] | None) -> None:
    """Have ``guide`` take ``values`` as soon as it can; with ``None``, forget earlier ones."""
    if values is None:
        vars(guide).pop(_PENDING, None)
        return
    if isinstance(guide, AutoMessenger):  # it has no hooks, but looks in the store
        _take_free_name(guide)
        for name, constraint in values["constraints"].items():
            value = values["tensors"][name + "_unconstrained"]
            store.replace(f"{private.name_in_store(guide)}.{name}", value, constraint)
    elif _PENDING not in vars(guide):
        _take_free_name(guide)
        guide.register_forward_pre_hook(_fill, with_kwargs=True)
    vars(guide)[_PENDING] = values


@torch.inference_mode(False)
@torch.no_grad()
def set_up_aside(guides: AutoGuideList, args: Any, kwargs: Any) -> None:
    """A hook. Setting up draws random numbers, which would change the first call's answers."""
    if guides.prototype_trace is None:
        pending = (vars(part).get(_PENDING, {}) for part in guides.modules())
        args, kwargs = _as_many_rows_as_before(guides, [*pending], args, kwargs)
        with forked():
            private.set_up(guides, args, kwargs)


def _as_many_rows_as_before(guide: Any, saved: list[Any], args: Any, kwargs: Any) -> Any:
    """The first call fixes an autoguide's shapes, which must be those of its training rows."""
    sizes = {name: size for values in saved for name, size in values.get("plates", {}).items()}
    with quietly():
        layout = Layout.traced(lambda args, kwargs: guide.model(*args, **kwargs), (args, kwargs))
    wanted = {}
    for name, plate in layout.plates.items():
        if plate.subsamples:  # it may have a fixed size, and reach past these rows
            wanted[length_in((args, kwargs), plate.full_size)] = sizes.get(name, plate.full_size)
        elif sizes.get(name, plate.full_size) != plate.full_size:
            wanted[plate.size] = sizes[name]

    def resized(part: Tensor) -> Tensor:
        return part[torch.arange(wanted[len(part)]) % len(part)] if len(part) in wanted else part

    return map_rows(resized, (args, kwargs))


def _take_free_name(guide: Any) -> None:
    """Or it would share its weights with an earlier guide of its class."""
    base = private.name_in_store(guide) or type(guide).__name__
    for name in itertools.chain([base], (f"{base}_{number}" for number in itertools.count(1))):
        if name not in _TAKEN and not any(k.startswith(name + ".") for k in store.snapshot()):
            private.set_name_in_store(guide, name)
            _TAKEN[name] = guide
            return


@torch.inference_mode(False)  # or the weights that it makes could never train
@torch.no_grad()
def _fill(guide: Any, args: Any, kwargs: Any) -> None:
    if (values := vars(guide).pop(_PENDING, None)) is None:
        return
    args, kwargs = _as_many_rows_as_before(guide, [values], args, kwargs)
    with forked(), poutine.block():
        guide(*args, **kwargs)
    own: dict[str, Tensor] = values_of(guide)["tensors"]
    ours, theirs = (
        {k: tuple(t.shape) for k, t in side.items()} for side in (own, values["tensors"])
    )
    if ours != theirs:
        vars(guide)[_PENDING] = values
        raise ValueError(
            f"The loaded guide has {ours}, but the file had {theirs}. Build the model as it was "
            "when saved."
        )
    for name, tensor in own.items():
        tensor.data = values["tensors"][name].detach().to(tensor.device)
