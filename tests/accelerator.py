"""A stand-in for a GPU: tensors that claim the meta device, but hold values on the CPU.

Like CUDA's, they refuse to meet CPU tensors and NumPy, and every read by the host is counted.
Like an Apple GPU's, they cannot be float64.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE, CPU, aten = torch.device("meta"), torch.device("cpu"), torch.ops.aten
MAY_MIX = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
MAKE_WAIT = {aten.nonzero, aten.masked_select, aten._unique2, aten.unique_dim}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        if held.dtype in (torch.float64, torch.complex128):
            raise TypeError(f"The device has no {held.dtype}")
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        new = cls._make_wrapper_subclass(cls, held.shape, **layout, dtype=held.dtype, device=DEVICE)
        new.held = held
        return new

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return Operations().__torch_dispatch__(op, types, args, kwargs)


class Operations(TorchDispatchMode):
    reads = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, packet = kwargs or {}, op.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        remote, target = any(isinstance(t, Remote) for t in tensors), kwargs.get("device")
        if not remote and target != DEVICE:
            return op(*args, **kwargs)
        may_mix = packet is aten.copy_ or (packet in MAY_MIX and isinstance(args[0], Remote))
        if remote and not may_mix and any(t.dim() and t.is_cpu for t in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a generator of the device, in {op}")
        here = kwargs | ({} if target is None else {"device": CPU})
        plain, here = tree_map_only(Remote, lambda tensor: tensor.held, (args, here))
        result = op(*plain, **here)
        leaves = target == CPU or isinstance(result, bool | int | float)
        masked = packet is aten.index and any(t.dtype == torch.bool for t in tensors[1:])
        self.reads += leaves or masked or packet in MAKE_WAIT
        if leaves or (packet is aten.copy_ and args[0].is_cpu):
            return result
        wrapped = tree_map_only(torch.Tensor, Remote, result)
        if packet.__name__.startswith(("_foreach", "_fused")):
            return wrapped
        return return_and_correct_aliasing(op, args, kwargs, wrapped)


class Constructors(TorchFunctionMode):
    """These would make empty meta tensors, out of the dispatcher's sight."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor and isinstance(args[0], Remote):
            return args[0].held.new_tensor(*args[1:], **kwargs).to(DEVICE)
        from_data = function in (torch.tensor, torch.as_tensor) and not torch.is_tensor(args[0])
        if from_data and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": CPU}).to(DEVICE)
        if args and isinstance(args[0], Remote):
            if function is torch.Tensor.tolist or kwargs.get("force"):
                return function(args[0].cpu(), **kwargs)
            if function is torch.Tensor.__setitem__ and isinstance(args[2], int | float):
                args = *args[:2], args[0].new_full((), args[2])
        return function(*args, **kwargs)


@contextmanager
def accelerator():
    with Operations() as operations, Constructors():
        yield operations
