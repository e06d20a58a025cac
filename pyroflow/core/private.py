"""Every private name of torch and Pyro that we use, so that a new version breaks one file.

Hooks that a subclass is meant to override, such as a messenger's ``_pyro_sample``, are not here.
"""

from typing import Any

import pyro
import torch
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.distributions import Transform
from torch.distributions.constraints import Constraint
from torch.distributions.transforms import _InverseTransform
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "pytree"]

HANDLERS = _PYRO_STACK
REGISTERED = "_parameters", "_buffers", "_modules"
MODULE_CONTENTS = {*REGISTERED, "training", "_non_persistent_buffers_set"}
HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"

copy_each_, lerp_each_, sub_each_ = torch._foreach_copy_, torch._foreach_lerp_, torch._foreach_sub_
lerp_each = torch._foreach_lerp


def weights_of(layer: Any) -> dict[str, Any]:
    """The layer's own dict, as are :func:`buffers_of` and :func:`children_of`. It may hold None."""
    return layer._parameters


def buffers_of(layer: Any) -> dict[str, Any]:
    return layer._buffers


def children_of(layer: Any) -> dict[str, Any]:
    return layer._modules


def registered_in(layer: Any) -> dict[str, Any]:
    """Its own weights, buffers and children."""
    parts = layer._parameters | layer._buffers | layer._modules
    return {name: part for name, part in parts.items() if part is not None}


def saved_tensors_of(layer: Any) -> dict[str, Tensor]:
    """Its own entries of a ``state_dict``."""
    parts, unsaved = (layer._parameters | layer._buffers).items(), layer._non_persistent_buffers_set
    return {name: part for name, part in parts if part is not None and name not in unsaved}


def replace_tensor(layer: nn.Module, name: str, tensor: Tensor) -> None:
    """Assign to a weight or buffer, unseen by a ``PyroModule``."""
    (weights_of(layer) if name in layer._parameters else layer._buffers)[name] = tensor


def has_forward_hooks(value: object) -> bool:
    return isinstance(value, nn.Module) and bool(value._forward_hooks or value._forward_pre_hooks)


def has_global_hooks() -> bool:
    return bool(_global_forward_hooks or _global_forward_pre_hooks)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def without_caches(value: object, state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a stock object, less what a transform remembers."""
    if isinstance(value, Transform) and not isinstance(value, _InverseTransform):
        return state | {"_inv": None, "_cached_x_y": (None, None)}
    return state


def swap_tensors(live: Tensor, other: Tensor) -> None:
    """The public one refuses a tensor with weak references, as an RNN's weights have."""
    torch._C._swap_tensor_impl(live, other)


def is_transformed() -> bool:
    """Whether forward-mode differentiation or a ``torch.func`` transform is under way."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def apple_generator() -> torch.Generator:
    return torch.mps._get_default_mps_generator()


def schema_of(operation: Any) -> Any:
    """That of an ATen operation; ``None`` for any other function."""
    return getattr(operation, "_schema", None)


def stored_values() -> dict[str, Tensor]:
    """The parameter store's own dict of unconstrained values."""
    return pyro.get_param_store()._params


def stored_constraints() -> dict[str, Constraint]:
    return pyro.get_param_store()._constraints


def mask_of(masked: Any) -> Any:
    return masked._mask


def name_in_store(module: Any) -> str:
    return module._pyro_name


def set_name_in_store(module: Any, name: str) -> None:
    module._pyro_name = name


def constraints_of(layer: Any) -> dict[str, Constraint]:
    """Those of its own ``PyroParam``s."""
    return {name: pair[0] for name, pair in getattr(layer, "_pyro_params", {}).items()}


def prototype_frames(guide: Any) -> dict[str, Any]:
    """The plates that an autoguide met in its first call."""
    return getattr(guide, "_prototype_frames", {})


def set_up(guide: Any, args: Any, kwargs: Any) -> None:
    guide._setup_prototype(*args, **kwargs)


def packed_dims(tensor: Any) -> str:
    return tensor._pyro_dims


def arguments_of_run(mcmc: Any) -> tuple[Any, Any]:
    return mcmc._args, mcmc._kwargs


def diagnostics_of_run(mcmc: Any) -> list[Any]:
    """Each chain's own, with none of the summaries that ``diagnostics()`` computes."""
    return mcmc._diagnostics
