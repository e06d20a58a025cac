"""The tensor operations of one call, forward and backward, as a function that runs them again.

``make_fx`` does this too, but takes a second where this takes a tenth, and does not notice when
Python branches on a tensor's value.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

aten = torch.ops.aten
_RESHAPES = {aten.detach.default, aten.alias.default, aten.view.default, aten.expand.default}


class Diverged(Exception):
    """Python would have gone another way than it did in the recording."""


def record(function: Callable[[], Any], inputs: Sequence[Tensor]) -> tuple[Any, Callable[..., Any]]:
    """The result of ``function()``, and a function that gives it for other ``inputs``.

    Any other tensor that it reads, such as a weight, is read again from the same memory.
    """
    with _Recorder(inputs) as recorder:
        result = function()
    return result, recorder.finish(result)


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph, self.nodes = fx.Graph(), WeakIdKeyDictionary()
        self.memory = self.graph.placeholder("memory")
        self.outside: list[Tensor] = []
        for number, tensor in enumerate(inputs):
            self.nodes[tensor] = self.graph.placeholder(f"input{number}")

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would spend a second on importing it

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op is aten.lift_fresh.default:  # a new constant, which may yet be written to
            op, args = aten.clone.default, (result.clone(),)
        elif op.is_view and args[0] not in self.nodes:  # of a weight: it stays valid
            return result
        elif op in _RESHAPES and result.is_set_to(args[0]):  # it changed nothing
            self.nodes[result] = self.nodes[args[0]]
            return result
        node = self.graph.call_function(op, *tree_map_only(Tensor, self._node, (args, kwargs)))
        if isinstance(result, bool | int | float):
            self.graph.call_function(_expect, (node, result))
        for place, part in enumerate(result if isinstance(result, tuple | list) else [result]):
            if isinstance(part, Tensor):
                call = self.graph.call_function
                self.nodes[part] = node if part is result else call(operator.getitem, (node, place))
                if _shape_may_vary(op, args):
                    call(_expect, (call(getattr, (self.nodes[part], "shape")), tuple(part.shape)))
        return result

    def _node(self, tensor: Tensor) -> fx.Node:
        if tensor in self.nodes:
            return self.nodes[tensor]
        self.outside.append(tensor)
        return self.graph.call_function(operator.getitem, (self.memory, len(self.outside) - 1))

    def finish(self, result: Any) -> Callable[..., Any]:
        self.graph.output(tree_map_only(Tensor, self._node, result))
        for node in reversed(self.graph.nodes):
            if node.op == "call_function" and not node.users and not _has_effect(node.target):
                self.graph.erase_node(node)
        memory = [tensor.detach() for tensor in self.outside]
        run = functools.partial(fx.GraphModule({}, self.graph).forward, memory)
        return torch.inference_mode()(run)


def _expect(value: Any, recorded: Any) -> None:
    if value != recorded:
        raise Diverged


def _shape_may_vary(op: Any, args: Any) -> bool:
    if op is aten.index.Tensor:
        return any(
            index is not None and index.dtype == torch.bool for index in tree_leaves(args[1])
        )
    return torch.Tag.dynamic_output_shape in op.tags


def _has_effect(op: Any) -> bool:
    """Whether ``op`` matters even if its result goes unused: it writes, draws or raises."""
    if not hasattr(op, "_schema"):
        return op is _expect
    schema = op._schema
    return schema.is_mutable or not schema.returns or torch.Tag.nondeterministic_seeded in op.tags
