"""Random programs of views, writes in place, broadcasting, reductions and convolutions.

A program is a list of steps, each of which appends one value to a list that starts with the INPUTS. It runs on Pumice
or on PyTorch, and can be written as an ONNX model. A step is kept only if PyTorch accepts it at all SIZES, backward
included.
"""

import operator
import random
from dataclasses import dataclass

import numpy as np
import onnx
import torch
from onnx import helper

import pumice as pm

SIZES = [(2, 5, 4), (3, 4, 7), (2, 6, 6), (4, 7, 5), (1, 4, 4)]  # N, H and W; there are three channels
INPUTS = ("x", "u", "w", "b")  # x requires a gradient, u is an argument that may be written, and w and b are weights
_END = 2**62


def _write(target, source):
    target[...] = source
    return target


def _no_grad(library, function, *operands):
    with library.no_grad():
        return function(*operands)


def _functions(library):
    return torch.nn.functional if library is torch else pm


# Each takes the library, the operands and the settings.
VIEWS = {
    "slice": lambda _, a, axis, start, stop, step: a[(*[slice(None)] * axis, slice(start, stop, step))],
    "select": lambda _, a, axis, index: a[(*[slice(None)] * axis, index)],
    "transpose": lambda _, a, first, second: a.transpose(first, second),
    "unsqueeze": lambda _, a, axis: a.unsqueeze(axis),
    "expand": lambda _, a: a.expand(2, *a.shape),
    "detach": lambda _, a: a.detach(),
    # Whether these two give a view or a copy depends on the layout.
    "flatten": lambda _, a, axis: a.flatten(axis, axis + 1),
    "contiguous": lambda _, a: a.contiguous(),
}
COMPUTED = {
    "add": lambda _, a, b: a + b,
    "mul": lambda _, a, b: a * b,
    "scale": lambda _, a, factor: a * factor,
    "tanh": lambda library, a: library.tanh(a),
    "relu": lambda library, a: library.relu(a),
    "leaky_relu": lambda library, a: _functions(library).leaky_relu(a, 0.25),
    "clone": lambda _, a: a.clone(),
    "sum": lambda _, a, axis, keepdims: a.sum(axis, keepdims),
    "mean": lambda _, a, axis, keepdims: a.mean(axis, keepdims),
    "max": lambda library, a, axis, keepdims: (a.amax if library is torch else a.max)(axis, keepdims),
    "conv": lambda library, a, w, b, stride: _functions(library).conv2d(a, w, b, stride, 1),
}
WRITES = {
    "add_": lambda _, a, b: operator.iadd(a, b),
    "sub_": lambda _, a, b: operator.isub(a, b),
    "mul_": lambda _, a, b: operator.imul(a, b),
    "copy_": lambda _, a, b: _write(a, b),
    "fill_": lambda _, a, number: _write(a, number),
    "scale_": lambda _, a, factor: operator.imul(a, factor),
    "relu_": lambda library, a: _functions(library).relu(a, inplace=True),
    "leaky_relu_": lambda library, a: _functions(library).leaky_relu(a, 0.25, inplace=True),
    "untracked_scale_": lambda library, a, factor: _no_grad(library, operator.imul, a, factor),
}
KINDS = VIEWS | COMPUTED | WRITES


@dataclass(frozen=True)
class Step:
    kind: str
    operands: tuple
    settings: tuple = ()


@dataclass(frozen=True)
class Program:
    steps: tuple
    results: tuple
    cropped: bool  # u is a strided part of a larger tensor

    def __str__(self):
        names = [*INPUTS, *(f"v{i}" for i in range(len(self.steps)))]
        lines = [
            f"v{i} = {step.kind}({', '.join([*(names[j] for j in step.operands), *map(str, step.settings)])})"
            for i, step in enumerate(self.steps)
        ]
        return "; ".join([*["u is cropped"] * self.cropped, *lines, f"return {[names[i] for i in self.results]}"])

    def values(self, library, *inputs, drop=False):
        """With `drop`, a value is let go after its last use, as a name that is bound again would be."""
        values = list(inputs)
        for i, step in enumerate(self.steps):
            values.append(KINDS[step.kind](library, *(values[j] for j in step.operands), *step.settings))
            if drop:
                needed = {*self.results, *(j for later in self.steps[i + 1 :] for j in later.operands)}
                values = [value if j in needed else None for j, value in enumerate(values)]
        return values

    def run(self, library, *inputs):
        """The results, after their backward."""
        values = self.values(library, *inputs, drop=True)
        results = [values[i] for i in self.results]
        backward(results)
        return results

    def inputs(self, size):
        """Arrays for x and for the tensor that u is taken from."""
        n, h, w = size
        draw = np.random.default_rng(size).uniform
        return [draw(-1, 1, shape).astype("float32") for shape in ((n, 3, h, w), (n, 3, h, w + 2 * self.cropped))]

    def argument(self, whole):
        return whole[..., 1:-1] if self.cropped else whole

    @property
    def cuts_gradients(self):
        """In a way that ONNX cannot say."""
        return any(step.kind in ("detach", "untracked_scale_") for step in self.steps)


def weights():
    draw = np.random.default_rng(0).uniform
    return [draw(-0.4, 0.4, shape).astype("float32") for shape in ((3, 3, 3, 3), (3,))]


def backward(results):
    if terms := [(y * y + y * (i + 1)).sum() for i, y in enumerate(results) if y.requires_grad]:
        sum(terms[1:], terms[0]).backward()


def tensor(array, requires_grad=False):
    return torch.tensor(array, dtype=torch.float64, requires_grad=requires_grad)


def torch_values(program, size):
    x, whole = program.inputs(size)
    learnt = (tensor(one, True) for one in weights())
    return program.values(torch, tensor(x, True), program.argument(tensor(whole)), *learnt)


def shares_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def generate(seed, length=9):
    chance = random.Random(seed)
    program = Program((), (), chance.random() < 0.5)
    values = torch_values(program, SIZES[0])
    while len(program.steps) < length:
        if (step := _propose(chance, values)) is not None:
            longer = Program((*program.steps, step), (), program.cropped)
            if _is_accepted(longer):
                program, values = longer, torch_values(longer, SIZES[0])
    made = range(len(INPUTS), len(values))
    return Program(program.steps, (made[-1], *chance.sample(made[:-1], 2)), program.cropped)


def _propose(chance, values):
    def pick():
        return chance.choice([0, 1, *range(len(INPUTS), len(values)), *[len(values) - 1] * (len(values) - len(INPUTS))])

    kind = chance.choice([*chance.choice([VIEWS, [*COMPUTED, "conv", "conv"], WRITES, WRITES])])
    first = pick()
    a, rank = values[first], values[first].ndim
    if not rank or rank > 5:
        return None
    axis = chance.randrange(rank)
    # PyTorch's layouts are Pumice's only for the arguments.
    if kind in ("flatten", "contiguous") and not any(shares_memory(a, one) for one in values[:2]):
        return None
    if kind in WRITES and any(not stride and n > 1 for n, stride in zip(a.shape, a.stride(), strict=True)):
        return None
    if kind in ("add", "mul", "add_", "sub_", "mul_", "copy_"):
        second = chance.choice([pick(), pick(), 3])
        # PyTorch does not always notice that a source overlaps its target, and its result is then undefined.
        return None if kind in WRITES and shares_memory(a, values[second]) else Step(kind, (first, second))
    if kind == "conv":
        return Step(kind, (first, 2, 3), (chance.choice([1, 1, 2]),)) if rank == 4 else None
    settings = {
        "slice": (axis, *chance.choice([(1, _END, 1), (0, -1, 1), (0, _END, 2), (0, 1, 1), (-2, _END, 1)])),
        "select": (axis, chance.choice([0, -1])),
        "transpose": (axis, chance.randrange(rank)),
        **dict.fromkeys(("unsqueeze", "flatten"), (axis,)),
        **dict.fromkeys(("sum", "mean", "max"), (axis, chance.random() < 0.7)),
        **dict.fromkeys(("scale", "scale_", "untracked_scale_", "fill_"), (chance.choice([-0.5, 1.5]),)),
    }
    return Step(kind, (first,), settings.get(kind, ()))


def _is_accepted(program):
    try:
        for size in SIZES:
            values = torch_values(program, size)
            if not values[-1].numel():
                return False
            backward(values)
    except (RuntimeError, IndexError):
        return False
    return True


class _Onnx:
    """ONNX has no writes. A value is a buffer and the views that lead to it, and a write scatters into a new buffer."""

    def __init__(self):
        self.nodes = []

    def node(self, op, *inputs, **attributes):
        names = [one if isinstance(one, str) else self.constant(one) for one in inputs]
        self.nodes.append(helper.make_node(op, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        array = np.array(value, np.float32 if isinstance(value, float) else np.int64)
        return self.node("Constant", value=onnx.numpy_helper.from_array(array))

    def shown(self, a, views):
        for step, rank in views:
            a = self.view(a, rank, step.kind, *step.settings)
        return a

    def view(self, a, rank, kind, *settings):
        match kind, *settings:
            case "slice", axis, start, stop, step:
                return self.node("Slice", a, [start], [stop], [axis], [step])
            case "select", axis, index:
                return self.node("Gather", a, index, axis=axis)
            case "transpose", first, second:
                return self.node("Transpose", a, perm=[{first: second, second: first}.get(i, i) for i in range(rank)])
            case "unsqueeze", axis:
                return self.node("Unsqueeze", a, [axis])
            case ("expand",):
                return self.node("Expand", a, [2, *[1] * rank])
            case "flatten", axis:
                before, after = self.node("Shape", a, end=axis), self.node("Shape", a, start=axis + 2)
                return self.node("Reshape", a, self.node("Concat", before, [-1], after, axis=0))
        return self.node("Identity", a)

    def computed(self, kind, a, *rest):
        match kind.removeprefix("untracked_").rstrip("_"), *rest:
            case (("add" | "sub" | "mul" | "tanh" | "relu") as name, *others):
                return self.node(name.capitalize(), a, *others)
            case "scale", factor:
                return self.node("Mul", a, factor)
            case ("leaky_relu",):
                return self.node("LeakyRelu", a, alpha=0.25)
            case (("sum" | "mean" | "max") as name, axis, keepdims):
                return self.node(f"Reduce{name.capitalize()}", a, [axis], keepdims=int(keepdims))
            case "conv", w, b, stride:
                return self.node("Conv", a, w, b, strides=[stride] * 2, pads=[1] * 4)
            case (("copy" | "fill"), source):
                return self.node("Reshape", self.node("Expand", source, shape := self.node("Shape", a)), shape)
        return self.node("Identity", a)

    def written(self, buffer, views, values):
        if not views:
            return values
        shape = self.node("Shape", buffer)
        places = self.shown(self.node("Reshape", self.node("Range", 0, self.node("Size", buffer), 1), shape), views)
        flat = (self.node("Reshape", one, [-1]) for one in (buffer, places, values))
        return self.node("Reshape", self.node("ScatterElements", *flat), shape)


def as_onnx(program, size):
    """A model from x and u to the results and the last value of u. Its sizes are open.

    `size` only decides whether `flatten` and `contiguous` give views.
    """
    tensors, graph = torch_values(program, size), _Onnx()
    buffers, places = list(INPUTS), [(i, ()) for i in range(len(INPUTS))]

    def read(i):
        return graph.shown(buffers[places[i][0]], places[i][1])

    for i, step in enumerate(program.steps, len(INPUTS)):
        first = step.operands[0]
        buffer, views = places[first]
        if step.kind in VIEWS:
            place = buffer, (*views, (step, tensors[first].ndim))
            if not shares_memory(tensors[i], tensors[first]):
                buffers.append(graph.shown(buffers[buffer], place[1]))
                place = len(buffers) - 1, ()
        elif step.kind in WRITES:
            values = graph.computed(step.kind, *map(read, step.operands), *step.settings)
            buffers[buffer], place = graph.written(buffers[buffer], views, values), places[first]
        else:
            buffers.append(graph.computed(step.kind, *map(read, step.operands), *step.settings))
            place = len(buffers) - 1, ()
        places.append(place)

    def described(name, shape):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    outputs = [described(graph.node("Identity", read(i)), [None] * tensors[i].ndim) for i in (*program.results, 1)]
    inputs = [described(name, ["N", 3, "H", "W"]) for name in INPUTS[:2]]
    learnt = [onnx.numpy_helper.from_array(array, name) for name, array in zip(INPUTS[2:], weights(), strict=True)]
    model = helper.make_graph(graph.nodes, "program", inputs, outputs, learnt)
    return helper.make_model(model, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
