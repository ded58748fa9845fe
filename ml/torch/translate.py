"""Turns a graph of ATen operators into a TorchGraph.

The graph is taken as PyTorch traced it, before any decomposition, since that keeps `detach`, `no_grad` and the large
operators. An operator that the table lacks is replaced by a trace of PyTorch's decomposition of it alone.
"""

from __future__ import annotations

import bisect
import functools
import inspect
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch._decomp import decomposition_table
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map_only

from pumice.engine.hooks.locations import is_internal
from pumice.engine.ir.dispatch import SourceLocation
from pumice.engine.ir.dtypes import BFLOAT16
from pumice.engine.ir.spec import DTYPES, FLOAT32, Array, DType
from pumice.engine.runtime.engine import Engine
from pumice.ml.core.matrix import Matrix
from pumice.ml.torch import aliasing, tracing
from pumice.ml.torch.conditions import FUNCTIONS, Formula
from pumice.ml.torch.graph import Slot, Step, TorchGraph, described, renumbered, slots_in
from pumice.ml.torch.table import OPERATORS
from pumice.ml.torch.watching import address_of

TORCH_FOLDER = os.path.join(os.path.dirname(torch.__file__), "")
_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)')
_DTYPES = {getattr(torch, dtype.name): dtype for dtype in DTYPES if hasattr(torch, dtype.name)}
_NUMPY_DTYPES = _DTYPES.keys() - {torch.bfloat16}
_DTYPES |= {torch.bfloat16: FLOAT32, torch.complex64: FLOAT32, torch.complex128: np.dtype("float64")}
_PLACEMENT = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad", "generator", "dtype"}
_NO_EFFECT = re.compile(r"_assert_(?!scalar)|sym_constrain|_(enter|exit)_autocast|_record_function|_log_api|_print")
_READS = {"item", "_local_scalar_dense", "nonzero", "masked_select", "_unique2", "bincount", "while_loop"}
_READS |= {"_unique", "unique_dim", "unique_consecutive", "torchvision.nms", "pumice.batched_nms"}
_READS |= {"equal", "allclose", "_grouped_mm", "transformers.grouped_mm_fallback"}
_CASTS = {"to", "_to_copy", "type_as", "prims.convert_element_type"}
# Their parts may be written without the tape seeing a write to the others, as in GRUCell. So those are copies.
_APART = {"unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"}
_APART |= {"lift_fresh", "lift_fresh_copy"}  # a constant that each call makes anew
_FLOATS_ONLY = re.compile(r"_?conv(olution|_transpose\dd|\dd)$|avg_pool\dd$|rand_like$")
_WRAPPERS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}  # and the place of the graph in their arguments
_MAX_DEPTH, _NAMED = 12, 3


class _Unsupported(Exception):
    pass


def dtype_of(dtype: Any, floats: DType | None = None) -> DType | None:
    """bfloat16 is computed in float32, and a complex number is two reals. With `floats`, every float is in that."""
    ours = _DTYPES.get(dtype)
    return floats if floats is not None and ours is not None and ours.kind == "f" else ours


def array_of(tensor: Any) -> Array:
    """It may share the tensor's memory. A complex tensor gains a last axis of 2."""
    if tensor.dtype not in _NUMPY_DTYPES or not tensor.is_cpu or tensor.is_neg():
        tensor = tensor.detach().cpu().resolve_neg()
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj())
        if tensor.dtype not in _NUMPY_DTYPES:
            tensor = tensor.float() if tensor.is_floating_point() else tensor.long()
    # The tensor's own numpy() would forbid resizing it ever after. Some have no memory, such as a gradient of zeros.
    alias = torch._C._from_dlpack(torch._C._to_dlpack(tensor)) if address_of(tensor) else tensor.detach().clone()
    array: Array = alias.numpy()
    return array


def weight_of(tensor: Any, engine: Engine) -> Matrix:
    """A bfloat16 matrix stays one, since products and embeddings read it as it is. It is most of a language model."""
    is_narrow = tensor.dtype == torch.bfloat16 and tensor.ndim == 2
    return Matrix(engine.upload(array_of(tensor), dtype=BFLOAT16 if is_narrow else None))


def order_of(value: Any) -> Any:
    """The axes from the widest stride to the narrowest."""
    if isinstance(value, list | tuple):
        return [order_of(one) for one in value]
    if not isinstance(value, torch.Tensor):
        return None
    strides = [n if isinstance(n, int) else n.node.hint for n in value.stride()]
    axes = range(value.ndim)
    return tuple(axes if None in strides else sorted(axes, key=lambda axis: -strides[axis]))


def formula_of(expression: Any) -> Formula:
    """Raises KeyError for a function that conditions.py lacks."""
    if expression.is_Symbol:
        return expression.name
    if expression in (sympy.true, sympy.false):
        return bool(expression)
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    FUNCTIONS[name := type(expression).__name__]
    return name, *map(formula_of, expression.args)


def _tensors(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [x for item in value for x in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, torch.fx.Node) else node


def _values(args: Any) -> Any:
    return torch.fx.node.map_arg(args, _value)


def _storages(value: Any) -> set[int]:
    return {x.untyped_storage()._cdata for x in _tensors(value) if x.layout == torch.strided}


@functools.cache
def _signature(key: str) -> inspect.Signature | None:
    try:
        return inspect.signature(OPERATORS[key])
    except ValueError:  # a builtin
        return None


def _accepted(key: str, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The keywords to call that entry of the table with, or None if there is none that takes these arguments."""
    if key not in OPERATORS:
        return None
    if (signature := _signature(key)) is None:
        return kwargs
    wanted = signature.parameters.get("dtype")
    kwargs = {**kwargs, "dtype": None} if wanted and wanted.kind is wanted.KEYWORD_ONLY else kwargs
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return None
    return kwargs


class Translator:
    def __init__(self, fake_mode: Any, floats: DType | None, module_path: Callable[[str], str]) -> None:
        """`floats` is the dtype of every float, if there is to be one. `module_path` tidies PyTorch's paths."""
        self._fake_mode, self._floats, self._module_path = fake_mode, floats, module_path
        self._steps: list[Step] = []
        self._constants: dict[int, Array] = {}
        self._rounds = floats is None
        self._reals: set[int] = set()  # the slots of Python floats
        self._problems: dict[Step, str] = {}
        self._count, self._inputs, self._depth, self._learns = 0, 0, 0, True
        self._location: SourceLocation = "<unknown>", 0, "forward", ""
        self._symbols: dict[str, tuple[Slot, int | None]] = {}  # the input that each is, or is an axis of
        self.not_one: list[Any] = []  # the symbolic sizes that a squeeze has kept

    def translate(
        self,
        module: Any,
        constants: dict[int, Any] | None = None,
        learns: bool = True,
        assigned: dict[int, int] | None = None,
    ) -> TorchGraph:
        """`constants` are tensors for some of the placeholders. It `learns` if it starts outside no_grad().

        Each placeholder in `assigned` gets the value of one of the last results, which are left out.
        """
        self._learns = learns
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        self._count = self._inputs = len(placeholders)
        # A bfloat16 module's casts only follow its weights. In any other, a cast to bfloat16 is meant to round.
        self._rounds &= all(x.dtype != torch.bfloat16 for x in _tensors(_values(placeholders)))
        self._constants = {place: array_of(x).copy() for place, x in (constants or {}).items()}
        inputs = [self._from_pairs(Slot(place), _value(node)) for place, node in enumerate(placeholders)]
        for place in (assigned := assigned or {}):  # Its views and the tape keep the old value.
            value = _value(placeholders[place])
            inputs[place] = self._emit("complex.clone" if value.is_complex() else "clone", [inputs[place]], {}, value)
        for place, value in enumerate(map(_value, placeholders)):
            for axis, n in enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]:
                if isinstance(n, torch.SymInt):
                    self._symbols[str(n.node.expr)] = Slot(place), axis
        results = self._inline(module, inputs)
        for i, value in enumerate(_values(tree_leaves(module.graph.output_node().args))):
            if isinstance(value, torch.Tensor) and value.is_complex():
                results[i] = self._emit("complex.view_as_real", [results[i]], {}, None)
        self._learns = False
        for place, i in assigned.items():
            self._emit(aliasing.WRITE, [Slot(place), results[i]], {}, None, place)
        graph = TorchGraph(self._checkable(), results[: min(assigned.values(), default=None)], self._constants)
        aliasing.settle(graph, self._reals)
        if lines := self._unsupported(graph):
            raise NotImplementedError("the module uses what Pumice does not support:\n  " + "\n  ".join(lines))
        return graph

    def _checkable(self) -> list[Step]:
        """The steps, without the assertions about what cannot be computed, such as an offset in PyTorch's memory."""
        unknown = set[int]()
        for step in self._steps if self._problems else ():
            if step in self._problems or not unknown.isdisjoint(step.operands()):
                unknown.add(step.slot)
        return [s for s in self._steps if s.op != "_assert_scalar" or s in self._problems or s.slot not in unknown]

    def _unsupported(self, graph: TorchGraph) -> list[str]:
        places: dict[str, dict[str, None]] = defaultdict(dict)
        for step in graph.steps:
            if step in self._problems:
                places[self._problems[step]][described(step.location)] = None
        return [
            f"{problem}: {'; '.join(list(where)[:_NAMED])}"
            + f"; and {len(where) - _NAMED} more" * (len(where) > _NAMED)
            for problem, where in places.items()
        ]

    def _from_pairs(self, slot: Slot, value: Any) -> Slot:
        is_complex = isinstance(value, torch.Tensor) and value.is_complex()
        return self._emit("complex.view_as_complex", [slot], {}, value, slot.number) if is_complex else slot

    def _inline(self, module: Any, inputs: Sequence[Any]) -> list[Any]:
        known: dict[Any, Any] = {}
        given = iter(inputs)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                known[node] = next(given)
            elif node.op == "get_attr":
                known[node] = self._attribute(functools.reduce(getattr, node.target.split("."), module))
            elif node.op != "output":
                if not self._depth:
                    self._locate(node)
                known[node] = made = self._node(node, known)
                if isinstance(made, Slot) and isinstance(_value(node), torch.SymFloat):
                    self._reals.add(made.number)
        return [self._plain(x, known) for x in tree_leaves(module.graph.output_node().args)]

    def _attribute(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if torch._C._functorch.is_functorch_wrapped_tensor(value):
            raise NotImplementedError(f"Pumice does not support torch.func's transforms: {described(self._location)}")
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            self._constants[self._count] = array_of(value).copy()
        self._count += 1
        return self._from_pairs(Slot(self._count - 1), value)

    def _locate(self, node: Any) -> None:
        """The innermost line that is not PyTorch's own, if there is one."""
        frames = [one for one in _FRAME.findall(node.meta.get("stack_trace") or "") if not is_internal[one[0]]]
        frames = [one for one in frames if not one[0].startswith((TORCH_FOLDER, "<eval_with_key"))] or frames
        modules = list((node.meta.get("nn_module_stack") or {}).values())
        if not frames and modules and (code := getattr(getattr(modules[-1][1], "forward", None), "__code__", None)):
            frames = [(code.co_filename, code.co_firstlineno, code.co_name)]  # Dynamo keeps none of PyTorch's own.
        if frames:
            file, line, function = frames[-1]
            self._location = file, int(line), function, self._module_path(modules[-1][0]) if modules else ""

    def _plain(self, value: Any, known: dict[Any, Any]) -> Any:
        if isinstance(value, torch.fx.Node):
            return known[value]
        if isinstance(value, list | tuple):
            return [self._plain(item, known) for item in value]
        return None if isinstance(value, torch.dtype | torch.device | torch.layout | torch.memory_format) else value

    def _dtypes(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._dtypes(one) for one in value]
        return dtype_of(value.dtype, self._floats) if isinstance(value, torch.Tensor) else None

    def _emit(self, op: str, args: list[Any], kwargs: dict[str, Any], value: Any, view_of: int | None = None) -> Slot:
        dtype = self._dtypes(value)
        if "unique" in op:  # PyTorch 2.11 predicts the input's dtype for the places and the counts, which are int64.
            dtype[1:] = [None] * len(dtype[1:])
        if "dtype" in kwargs:
            kwargs = {**kwargs, "dtype": dtype}
        step = Step(op, args, kwargs, self._count, self._location, dtype, order_of(value), self._learns, view_of)
        self._steps.append(step)
        self._count += 1
        return Slot(step.slot)

    def _node(self, node: Any, known: dict[Any, Any]) -> Any:
        start, name = len(self._steps), getattr(node.target, "__name__", str(node.target))
        if _NO_EFFECT.match(name):
            return None
        try:
            if name.startswith(("sym_stride", "sym_storage_offset")):
                return self._computed(_value(node))
            if node.target is tracing.OWN_GRADIENT:
                return self._own_gradient(node, known)
            if isinstance(node.target, torch._ops.OpOverload):
                return self._operator(node, known)
            return self._function(node, name, known)
        except _Unsupported as error:
            if self._depth:
                raise _Unsupported(str(error) or f" (which needs {node.target})") from None
            del self._steps[start:]
            operands = [known[one] for one in node.all_input_nodes if isinstance(known[one], Slot)]
            schema = getattr(node.target, "_schema", None)
            if schema is not None and schema.is_mutable:
                slot = self._emit("_assert_scalar", operands, {}, None)
                self._emit(aliasing.WRITE, [operands[0], slot], {}, None, operands[0].number)
                self._problems[self._steps[-2]] = f"{node.target}{error}"
                return Slot(self._count - 1)
            slot = self._emit("", operands, {}, None)
            self._problems[self._steps[-1]] = f"{node.target if schema else name}{error}"
            return slot

    def _computed(self, n: Any) -> Any:
        """A number about PyTorch's layout, from its formula in the inputs' sizes."""
        if isinstance(n, int):
            return n
        try:
            formula, sources = (
                formula_of(n.node.expr),
                {s.name: self._symbols[s.name] for s in n.node.expr.free_symbols},
            )
        except KeyError:
            raise _Unsupported from None
        given = {
            name: slot if axis is None else self._emit("sym_size.int", [slot, axis], {}, None)
            for name, (slot, axis) in sources.items()
        }
        return self._emit("pumice.formula", [formula], given, None)

    def _function(self, node: Any, name: str, known: dict[Any, Any]) -> Any:
        """Python's own functions, and the operators that hold a graph."""
        args = self._plain(node.args, known)
        if name == "_set_grad_enabled":
            self._learns = args[0]
            return None
        if name in _WRAPPERS:
            outer, (body, *operands) = self._learns, args[_WRAPPERS[name] :]
            self._learns = args[0] if name == "wrap_with_set_grad_enabled" else outer
            results = self._inline(body, operands)
            self._learns = outer
            return results
        if name == "invoke_subgraph":
            return self._inline(args[0], args[2:])
        if name == "getitem" and isinstance(args[0], list):
            return args[0][args[1]]
        if isinstance(node.target, torch._ops.HigherOrderOperator) and name in OPERATORS:
            args = [self._body(one) if isinstance(one, torch.fx.GraphModule) else one for one in args]
            slot = self._emit(name, args, {}, _value(node))
            reads = any(one.reads_values for one in args if isinstance(one, TorchGraph))
            self._steps[-1].waits = reads or name in _READS or (name == "cond" and bool(_tensors(_value(node.args[0]))))
            return slot
        if f"python.{name}" not in OPERATORS:
            raise _Unsupported
        is_part = name == "getitem" and _tensors(_value(node))
        return self._emit(f"python.{name}", args, {}, None, args[0].number if is_part else None)

    def _body(self, module: Any) -> TorchGraph:
        inner = Translator(self._fake_mode, self._floats, self._module_path)
        inner.not_one, inner._location, inner._rounds = self.not_one, self._location, self._rounds
        if (graph := inner.translate(module)).constants:
            raise _Unsupported(" whose body makes a tensor from Python values")
        return graph

    def _own_gradient(self, node: Any, known: dict[Any, Any]) -> Slot:
        """Makes a graph of the steps that tracing.py has recorded from a Function's backward.

        They also stay where they are, without their effects, since PyTorch may reuse a size that one has computed.
        """
        outputs, inputs, incoming, grads, name, problem = self._plain(node.args, known)
        body, kept = None, list[int]()
        if not problem:
            picking = next(step for step in reversed(self._steps) if step.slot == incoming[0].number)
            start = bisect.bisect(self._steps, first := picking.args[0].number, key=lambda step: step.slot)
            body, kept = self._lifted(self._steps[start:], first, grads)
            for step in self._steps[start:]:
                step.op = {aliasing.WRITE: "pumice.rebind", "_assert_scalar": "pumice.rebind"}.get(step.op, step.op)
                step.view_of = None
            if lines := self._unsupported(body):
                problem = f"it uses what Pumice does not support: {'; '.join(lines)}"
            elif any(kept[slot - 1] < self._inputs for slot in body.written if slot):
                problem = "it writes to an input or a weight"
        problem = problem and f"{name} is a torch.autograd.Function whose backward cannot be converted: {problem}"
        args = [outputs, inputs, None, []] if problem else [outputs, inputs, body, list(map(Slot, kept))]
        return self._emit("pumice.own_gradient", [*args, problem], {}, _value(node))

    def _lifted(self, steps: Sequence[Step], first: int, results: list[Any]) -> tuple[TorchGraph, list[int]]:
        """A graph of copies of these steps. It takes the value `first`, and then the others from outside."""
        read = {*slots_in(results), *(slot for step in steps for slot in step.operands())}
        kept = sorted(read - {first, *(step.slot for step in steps)})
        numbers = {slot: i for i, slot in enumerate((first, *kept, *(step.slot for step in steps)))}
        copies = [renumbered(step, numbers.__getitem__) for step in steps]
        self._problems |= {
            new: self._problems[old] for old, new in zip(steps, copies, strict=True) if old in self._problems
        }
        graph = TorchGraph(copies, [y and Slot(numbers[y.number]) for y in results])
        aliasing.settle(graph, ())
        return graph, kept

    def _operator(self, node: Any, known: dict[Any, Any]) -> Any:
        op, value = node.target, _value(node)
        args, kwargs, targets = [], {}, []
        for place, parameter in enumerate(op._schema.arguments):
            given = (
                node.args[place] if place < len(node.args) else node.kwargs.get(parameter.name, parameter.default_value)
            )
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                targets.append(given)
            if not parameter.kwarg_only:
                args.append(given)
            elif parameter.name in node.kwargs and not parameter.is_out:
                kwargs[parameter.name] = given
        for x in _tensors([value, _values(node.all_input_nodes)]):
            if x.dtype not in _DTYPES or x.layout != torch.strided:
                raise _Unsupported(f" on {x.dtype if x.dtype not in _DTYPES else x.layout}")
        name, overload = op._schema.name.removeprefix("aten::").replace("::", "."), op._overloadname
        if not targets:
            return self._call(op, name, overload, args, kwargs, value, known)
        if len(targets) > 1 or not isinstance(target := targets[0], torch.fx.Node):
            raise _Unsupported
        is_in_place = bool(args) and target is args[0]
        name = "copy" if name == "prims.copy_to" else name if name in OPERATORS else name.removesuffix("_")
        plain = _functional(name, args, kwargs)
        overload = overload if plain is None else plain._overloadname
        if torch.Tag.inplace_view in op.tags or name == "detach":
            return self._call(plain, name, overload, args, kwargs, value, known)
        old = known[target]
        if is_in_place and name not in ("copy", "fill", "zero"):
            known = {one: known[one] for one in node.all_input_nodes}
            known[target] = self._emit("pumice.before_write", [old], {}, value)
        new = self._call(plain, name, overload, args, kwargs, value, known, is_new=True)
        return self._emit(aliasing.WRITE, [old, new], {}, value, old.number)

    def _call(
        self,
        op: Any,
        name: str,
        overload: str,
        args: list[Any],
        kwargs: dict[str, Any],
        value: Any,
        known: dict[Any, Any],
        is_new: bool = False,
    ) -> Any:
        """One operator that writes nothing: from the table if it is there, or else decomposed."""
        nodes = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.fx.Node)]
        ours = self._plain(args, known)
        named = {
            key: self._plain(one, known) for key, one in kwargs.items() if key not in _PLACEMENT and one is not None
        }
        name, reads = self._special_case(name, _values(args), ours, value)
        if any(x.is_complex() for x in _tensors([value, _values(nodes)])) and name != "pumice.as_complex":
            name = f"complex.{name}"
        for key in (f"{name}.{overload}", name):
            if (keywords := _accepted(key, ours, named)) is not None:
                own = set() if is_new or name in _APART else _storages(value)
                view_of = next((known[one].number for one in nodes if own and own & _storages(_value(one))), None)
                slot = self._emit(key, ours, keywords, value, view_of)
                self._steps[-1].waits = reads
                return slot
        results = self._decomposed(op, args, kwargs, list(dict.fromkeys(nodes)), known)
        return results if isinstance(value, list | tuple) else results[0] if results else None

    def _special_case(self, name: str, given: Sequence[Any], ours: list[Any], value: Any) -> tuple[str, bool]:
        """The name in the table, and whether the host must wait. It may change `ours`, the step's arguments."""
        if _FLOATS_ONLY.match(name) and not (value.is_floating_point() or value.is_complex()):
            raise _Unsupported(f" on {value.dtype}")
        if name in ("index", "index_put", "_unsafe_index", "_unsafe_index_put"):
            indices = _tensors(given[1])
            masks = [x for x in indices if x.dtype in (torch.bool, torch.uint8)]
            is_one_value = "put" in name and all(isinstance(n, int) and n == 1 for n in given[2].shape)
            if is_one_value and len(indices) == len(masks) == 1 and masks[0].dtype == torch.bool:
                return "pumice.put_where", False
            return name, bool(masks)
        if name == "squeeze" and given[0].ndim > 0:
            axes = range(given[0].ndim) if len(given) == 1 else tree_leaves(given[1])
            self.not_one += [n for axis in axes if isinstance(n := given[0].shape[axis], torch.SymInt)]
        elif name == "as_strided" and is_non_overlapping_and_dense_or_false(given[0]):
            if given[3] is not None and not torch.fx.experimental.symbolic_shapes.guard_or_false(
                given[0].storage_offset() == 0
            ):
                raise _Unsupported(" of a part of a tensor")
            ours.insert(1, list(order_of(given[0])))
            return "pumice.strided", False
        elif name in _CASTS and value.is_complex():
            return "pumice.as_complex", False
        elif name in _CASTS and value.dtype == torch.bfloat16 and self._rounds:
            return "pumice.to_bfloat16", False
        elif name == "linspace" and not (value.is_floating_point() or value.is_complex()):
            return "pumice.whole_linspace", False
        elif name == "pumice.batch_norm":
            return "batch_norm", False
        elif name == "one_hot":
            return name, isinstance(given[1], int) and given[1] < 0
        return name, name in _READS or (name == "repeat_interleave" and len(given) == 1)

    def _decomposed(self, op: Any, args: Any, kwargs: Any, nodes: list[Any], known: dict[Any, Any]) -> list[Any]:
        if op is None or self._depth >= _MAX_DEPTH:
            raise _Unsupported
        rules = [decomposition_table[op]] if op in decomposition_table else []
        if op._can_decompose():  # then PyTorch itself computes it so, with the same gradient
            rules.insert(0, functools.partial(_composite, op))
        failure = _Unsupported()
        for rule in rules:
            start = len(self._steps)
            self._depth += 1
            try:
                traced = self._traced(rule, args, kwargs, nodes)
                return self._inline(traced, [known[one] for one in nodes])
            except _Unsupported as error:
                failure = error
                del self._steps[start:]
            finally:
                self._depth -= 1
        raise failure

    def _traced(self, rule: Callable[..., Any], args: Any, kwargs: Any, nodes: list[Any]) -> Any:
        def call(*inputs: Any) -> Any:
            given = dict(zip(nodes, inputs, strict=True))
            positional, named = tree_map_only(torch.fx.Node, given.__getitem__, (args, kwargs))
            positional = [list(x) if isinstance(x, list) else x for x in positional]  # A graph's own are immutable.
            results = rule(*positional, **named)
            return list(results) if isinstance(results, tuple) else results

        try:
            with self._fake_mode, torch.no_grad(), torch._dispatch.python.enable_python_dispatcher():
                inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, [_value(one) for one in nodes])
                return make_fx(call, pre_dispatch=True)(*inputs)
        except Exception as error:
            raise _Unsupported(f" (PyTorch cannot decompose it: {str(error).strip().partition(chr(10))[0]})") from error


def _composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():  # or the tracer would record the operator itself
        return op.decompose(*args, **kwargs)


def _functional(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The operator of that name that takes these arguments and gives a new tensor."""
    if (packet := getattr(torch.ops.aten, name, None)) is None:
        return None
    try:
        return getattr(packet, torch._C._jit_resolve_packet(f"aten::{name}", *_values(args), **_values(kwargs)))
    except RuntimeError:
        return None
