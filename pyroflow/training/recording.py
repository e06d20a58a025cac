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
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pyroflow.core import private
from pyroflow.core.private import TorchDispatchMode, pytree

aten = torch.ops.aten
_RESHAPES = {aten.detach.default, aten.alias.default, aten.view.default, aten.expand.default}
_FILLS = {aten.ones_like.default, aten.zeros_like.default, aten.new_zeros.default}
# A Python number costs these ops more than their work does, so it becomes a tensor.
_ARITHMETIC = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.mul.Scalar}
# The commonest ops, which are twice as quick to call as methods.
_METHODS = {"add", "sub", "mul", "div", "mul_", "neg", "exp", "log", "pow", "sum", "clamp", "gt"}
_METHODS |= {"mm", "bmm", "addmm", "baddbmm", "t", "transpose", "view", "expand", "unsqueeze"}


class Diverged(Exception):
    """Python would have gone another way than it did in the recording."""


def record(
    function: Callable[[], Any], inputs: Sequence[Tensor]
) -> tuple[Any, Callable[..., Any] | None]:
    """The result of ``function()``, and a function that gives it for other ``inputs``.

    Any other tensor that it reads, such as a weight, is read again from the same memory. There is
    no such function if values went to NumPy or a list, where nothing can follow them.
    """
    with _Escapes() as escapes, _Recorder(inputs) as recorder:
        result = function()
    return result, None if escapes.seen else recorder.finish(result)


class _Escapes(TorchFunctionMode):
    seen = False

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= getattr(call, "__name__", "") in ("numpy", "tolist", "__array__", "__dlpack__")
        return call(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph, self.nodes = fx.Graph(), WeakIdKeyDictionary()
        self.memory = self.graph.placeholder("memory")
        self.held: list[Tensor] = []
        self.constants: dict[fx.Node, Tensor] = {}  # unless they turn out to be written to
        self.written: set[int] = set()
        for number, tensor in enumerate(inputs):
            self.nodes[tensor] = self.graph.placeholder(f"input{number}")

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would spend a second on importing it

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs := kwargs or {}))
        if op is aten.lift_fresh.default:  # made from a list, and it may yet be written to
            op, args = aten.clone.default, (result.clone(),)
        elif op.is_view and args[0] not in self.nodes:  # of a weight: it stays valid
            return result
        elif op in _RESHAPES and result.is_set_to(args[0]):  # it changed nothing
            self.nodes[result] = self.nodes[args[0]]
            return result
        elif op in _ARITHMETIC and isinstance(args[1], int | float) and _is_float(args[0]):
            args = args[0], self._constant(args[0].new_tensor(args[1])), *args[2:]
        node = self.graph.call_function(op, *map_aggregate((args, kwargs), self._argument))
        for parameter, value in zip(private.schema_of(op).arguments, args, strict=False):
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                self.written.update(map(_storage, pytree.tree_leaves(value)))
        self.written.update(_storage(part) for part in kwargs.values() if isinstance(part, Tensor))
        if isinstance(result, Tensor) and not _has_effect(op) and self._is_fixed(node):
            self.constants[node] = result
        self._name(result, node, _shape_may_vary(op, args))
        return result

    def _name(self, result: Any, node: fx.Node, may_vary: bool) -> None:
        """Remember where a result comes from, and check on replay what Python can see of it."""
        call = self.graph.call_function
        if isinstance(result, Tensor):
            self.nodes[result] = node
            if may_vary:
                call(_expect, (call(getattr, (node, "shape")), tuple(result.shape)))
        elif isinstance(result, tuple | list):
            for place, part in enumerate(result):
                self._name(part, call(operator.getitem, (node, place)), may_vary)
        elif result is not None:
            call(_expect, (node, result))

    def _is_fixed(self, node: fx.Node) -> bool:
        return node.target in _FILLS or all(n in self.constants for n in node.all_input_nodes)

    def _argument(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return self.nodes.get(value) or self.graph.call_function(
            operator.getitem, self._hold(value)
        )

    def _constant(self, tensor: Tensor) -> Tensor:
        self.nodes[tensor] = node = self.graph.call_function(operator.getitem, self._hold(tensor))
        self.constants[node] = tensor
        return tensor

    def _hold(self, tensor: Tensor) -> tuple[fx.Node, int]:
        self.held.append(tensor)
        return self.memory, len(self.held) - 1

    def finish(self, result: Any) -> Callable[..., Any]:
        self.graph.output(map_aggregate(result, self._argument))
        for node, value in [*self.constants.items()]:
            if node.target is operator.getitem:
                continue
            if _storage(value) in self.written or not self._is_fixed(node):
                del self.constants[node]
            else:
                node.target, node.args, node.kwargs = operator.getitem, self._hold(value), {}
        for node in reversed(self.graph.nodes):
            if node.op == "call_function" and not node.users and not _has_effect(node.target):
                self.graph.erase_node(node)
            elif node.target is aten.cat.default:
                node.target = torch.cat
            elif (name := _name_of(node.target)) in _METHODS and isinstance(node.args[0], fx.Node):
                node.op, node.target = "call_method", name
        memory = [tensor.detach() for tensor in self.held]
        # A GraphModule would keep every recording's source for as long as the process lives.
        code = self.graph.python_code("self")
        exec(code.src, names := dict(code.globals))
        run = functools.partial(names["forward"], None, memory)
        return torch.inference_mode()(run)


def _name_of(op: Any) -> str | None:
    return op.overloadpacket.__name__ if private.schema_of(op) and "out" not in str(op) else None


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float32, torch.float64)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _expect(value: Any, recorded: Any) -> None:
    if value != recorded:
        raise Diverged


def _shape_may_vary(op: Any, args: Any) -> bool:
    if op is aten.index.Tensor:
        return any(
            index is not None and index.dtype == torch.bool for index in pytree.tree_leaves(args[1])
        )
    return torch.Tag.dynamic_output_shape in op.tags


def _has_effect(op: Any) -> bool:
    """Whether ``op`` matters even if its result goes unused: it writes, draws or raises."""
    if not private.schema_of(op):
        return op is _expect
    schema = private.schema_of(op)
    return schema.is_mutable or not schema.returns or torch.Tag.nondeterministic_seeded in op.tags
