"""Which latents have the same support in every run, known by following one run's data flow."""

from collections.abc import Iterable
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Transform, biject_to
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from pyroflow.core.private import TorchDispatchMode, pytree

# These take a tensor's values without the dispatcher's seeing it.
_READS = {"numpy", "tolist", "__array__", "__dlpack__", "__float__", "__index__"}
_READS |= {"tensor", "as_tensor", "asarray", "new_tensor"}  # from a list of tensors


class FixedSupports(Messenger):
    """Finds the ``latents`` whose support is computed from no earlier site, by taint tracking.

    Pyro's ``ProvenanceTensor`` would miss ``bounds[0] = top``, ``top.item()`` and ``if top > 1``.

    Attributes:
        transforms: For each such latent, the map from unconstrained values onto its support.
    """

    def __init__(self, latents: Iterable[str]) -> None:
        super().__init__()
        self.latents, self.taint = set(latents), _Taint()
        self.transforms: dict[str, Transform] = {}

    def follow(self, model: Any) -> Any:
        """``model``, under this handler and with its tensor operations followed."""

        def followed(*args: Any, **kwargs: Any) -> Any:
            with self, self.taint, _Undispatched(self.taint):
                return model(*args, **kwargs)

        return followed

    def _pyro_post_sample(self, msg: Any) -> None:
        if msg["is_observed"] or site_is_subsample(msg):
            return
        if msg["name"] in self.latents:
            transform, value = biject_to(msg["fn"].support), msg["value"]
            shape = transform.inverse_shape(value.shape)
            probe = transform(torch.zeros(shape, dtype=value.dtype, device=value.device))
            if not (self.taint.escaped or self.taint.reaches(probe)):
                self.transforms[msg["name"]] = transform
        self.taint.mark(msg["value"])


class _Taint(TorchDispatchMode):
    """Marks the memory of whatever is computed from marked memory.

    Attributes:
        escaped: Whether a marked value has left torch, so that anything later may depend on it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.marked: set[StorageWeakRef] = set()
        self.escaped = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would spend a second on importing it

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.reaches((args, kwargs)):
            self.mark(result)
            self.escaped |= torch.Tag.dynamic_output_shape in op.tags  # as len(x[x > 0])
        return result

    def mark(self, values: Any) -> None:
        for value in pytree.tree_leaves(values):
            if (memory := _memory(value)) is None:
                self.escaped = True
            else:
                self.marked.add(memory)

    def reaches(self, values: Any) -> bool:
        return not self.marked.isdisjoint(map(_memory, pytree.tree_leaves(values)))


class _Undispatched(TorchFunctionMode):
    def __init__(self, taint: _Taint) -> None:
        super().__init__()
        self.taint = taint

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = call(*args, **(kwargs or {}))
        if getattr(call, "__name__", "") in _READS and self.taint.reaches((args, kwargs)):
            self.taint.mark(result)
        return result


def _memory(value: object) -> StorageWeakRef | None:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return StorageWeakRef(value.untyped_storage())
    return None
