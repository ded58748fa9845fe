"""pm.Kernel: a user's GLSL as an operator."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.engine.ir.spec import Shape, Spec, ceil_divide
from pumice.engine.ir.storage import View
from pumice.engine.lowering.lowering import Lowering
from pumice.engine.runtime.engine import default_engine
from pumice.engine.vulkan import splitter
from pumice.engine.vulkan.dispatch import ComputeDispatch
from pumice.ml.core import arguments
from pumice.ml.core.autograd import Gradients, Node, Rule
from pumice.ml.core.matrix import Matrix
from pumice.ml.kernels import mapping
from pumice.ml.operator import Operator, apply_all
from pumice.ml.ops.creation import Fill, zeros_like
from pumice.ml.pointwise import scalar_value
from pumice.shaders.reflection import PushField
from pumice.shaders.shaderc import ShaderError
from pumice.shaders.user import Buffer, UserKernel, examine

__all__ = ["Kernel"]

MAX_BLOCKS = 256  # the most dispatches that one call is split into; each is compiled separately
_OPTIONS = ("output_shape", "threads")
_DEEPEST = 64  # the least that Vulkan promises for local_size_z


class Kernel:
    """A GLSL compute shader of your own, to be called on Matrices.

    Its `readonly` buffers are the inputs and the others the outputs, each in the order of their bindings. A buffer
    holds its Matrix's elements in C order, and its type says the dtype. An output that is not `writeonly` starts as
    zeros. The shader must stay inside its buffers, for which it has `x.length()`.

    `backward(grad, output, *inputs, **push_constants)` gives the gradient of each input, or None for one that has
    none. With several outputs, `grad` and `output` are tuples. `name` is what errors and traces call the kernel.

    >>> scale = pm.Kernel('''#version 450
    ... layout(local_size_x = 64) in;
    ... layout(binding = 0) readonly buffer X { float x[]; };
    ... layout(binding = 1) writeonly buffer Y { float y[]; };
    ... layout(push_constant) uniform Push { float factor; };
    ... void main() { uint i = gl_GlobalInvocationID.x; if (i < y.length()) y[i] = factor * x[i]; }''')
    >>> scale(pm.matrix([1.0, 2.0]), factor=3).tolist()
    [3.0, 6.0]
    """

    def __init__(self, source: str, backward: Callable[..., Any] | None = None, *, name: str = "kernel") -> None:
        if not isinstance(source, str):
            raise TypeError(f"Kernel: source must be GLSL text, not {type(source).__name__}. Read a file first.")
        if backward is not None and not callable(backward):
            raise TypeError(f"Kernel: backward must be a function or None, not {type(backward).__name__}")
        _check_name(name)
        self.source, self.backward, self.name = source, backward, name
        self._shader = examine(name, source)
        for field in self._shader.interface.push:
            if field.name in _OPTIONS:
                raise ShaderError(f"{name}: push constant {field.name!r} has the name of an option. Rename it.")

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.source, self.backward, self.name)

    def __repr__(self) -> str:
        shader = self._shader
        given = ", ".join([*(one.name for one in shader.inputs), *(f"{one.name}=" for one in shader.interface.push)])
        return f"<Kernel {self.name}({given}) -> {', '.join(one.name for one in shader.outputs)}>"

    def __call__(
        self,
        /,
        *inputs: Matrix,
        output_shape: Sequence[int] | Sequence[Sequence[int]] | None = None,
        threads: int | Sequence[int] | None = None,
        **push_constants: Any,
    ) -> Any:
        """Run the shader. Gives a Matrix, or a tuple if it has several outputs.

        `output_shape` is one shape, or a list with one for each output; the default is the first input's. `threads`
        is how many invocations to run along x, y and z, rounded up to whole workgroups; the default is one along x
        for each element of the first output. Each push constant is given by its name.
        """
        shader, name = self._shader, self.name
        _check_count(name, shader.inputs, len(inputs))
        arguments.matrices(name, **{f"input {i}": x for i, x in enumerate(inputs)})
        shapes = self._shapes(output_shape, inputs)
        counts = arguments.as_shape(name, "threads", math.prod(shapes[0]) if threads is None else threads)
        if not 1 <= len(counts) <= 3:
            raise ValueError(f"{name}: threads must be one to three numbers, not {threads!r}")
        contract = RunKernel(
            name,
            self.source,
            tuple((shape, buffer.dtypes[0]) for shape, buffer in zip(shapes, shader.outputs, strict=True)),
            tuple(map(ceil_divide, (*counts, 1, 1), shader.interface.local_size)),
            self._push(push_constants),
        )
        outputs = apply_all(contract, inputs, None if inputs else default_engine())
        if self.backward is not None and any(y.requires_grad for y in outputs):
            # The contract cannot hold a function, since traces store its fields; so the tape gets another rule.
            origin = next(y._node.origin for y in outputs if y._node)
            Node(_Backward(self, len(inputs), push_constants), inputs, outputs).origin = origin
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _shapes(self, given: Any, inputs: Sequence[Matrix]) -> list[Shape]:
        count = len(self._shader.outputs)
        if given is None and not inputs:
            raise TypeError(f"{self.name} has no input to take a shape from. Give output_shape.")
        if not (isinstance(given, Sequence) and given and all(isinstance(one, list | tuple) for one in given)):
            return [inputs[0].shape if given is None else arguments.as_shape(self.name, "output_shape", given)] * count
        if len(given) != count:
            raise ValueError(f"{self.name} has {count} outputs, but output_shape has {len(given)} shapes")
        return [arguments.as_shape(self.name, "output_shape", one) for one in given]

    def _push(self, given: Mapping[str, Any]) -> tuple[tuple[str, tuple[str, ...]], ...]:
        fields = self._shader.interface.push
        names = [field.name for field in fields]
        if given.keys() != set(names):
            problems = [f"push constant {name!r} has no value" for name in names if name not in given]
            problems += [f"there is no push constant {name!r}" for name in given if name not in names]
            raise TypeError(f"{self.name}: {'; '.join(problems)}. The shader declares {', '.join(names) or 'none'}.")
        return tuple((field.name, _numbers(self.name, field, given[field.name])) for field in fields)


def _unpickle(source: str, backward: Callable[..., Any] | None, name: str) -> Kernel:
    return Kernel(source, backward, name=name)


def _check_name(name: object) -> None:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise ValueError(f"Kernel: name must be made of letters, digits and underscores, not {name!r}")


def _check_count(name: str, buffers: Sequence[Buffer], given: int) -> None:
    if given != len(buffers):
        raise TypeError(
            f"{name} takes a Matrix for each readonly buffer ({', '.join(one.name for one in buffers) or 'none'}), "
            f"but got {given}. A buffer that is not readonly is an output."
        )


def _numbers(name: str, field: PushField, value: Any) -> tuple[str, ...]:
    """Check a push constant's numbers, and return them as text. A contract is a cache key, and as numbers 0.0 would
    equal -0.0, and NaN nothing."""
    letters, subject = field.format.replace("divisor", "I").replace("x", ""), f"{name}: push constant {field.name!r}"
    if isinstance(value, Matrix):
        raise TypeError(f"{subject} must be a number, not a Matrix. Bind a Matrix as a readonly buffer.")
    values = [value] if isinstance(value, int | float) else np.asarray(value, object).reshape(-1).tolist()
    if len(values) != len(letters):
        raise ValueError(f"{subject} holds {len(letters)} numbers, but got {len(values)}: {value!r}")
    texts = []
    for letter, one in zip(letters, values, strict=True):
        one = one.item() if isinstance(one, np.generic) else one
        if not isinstance(one, int | float if letter in "efd" else int):
            raise TypeError(f"{subject} must be {'a number' if letter in 'efd' else 'a whole number'}, not {one!r}")
        texts.append(repr(float(one)) if letter in "efd" else repr(int(one)))
    return tuple(texts)


class _Backward(Rule):
    saves_outputs = True

    def __init__(self, kernel: Kernel, inputs: int, push: Mapping[str, Any]) -> None:
        vars(self).update(name=kernel.name, saves=tuple(range(inputs)))
        self._function, self._push = kernel.backward, push

    def runs_user_code(self) -> bool:
        return True

    def backward(self, node: Node) -> Gradients:
        assert self._function is not None
        outputs = tuple(map(node.output, range(len(node.grads))))
        grads = tuple(zeros_like(y) if grad is None else grad for grad, y in zip(node.grads, outputs, strict=True))
        first = (grads[0], outputs[0]) if len(outputs) == 1 else (grads, outputs)
        given = self._function(*first, *map(node.input, self.saves), **self._push)
        results = list(given) if isinstance(given, tuple | list) else [given]
        if len(results) != len(node.specs):
            raise ValueError(
                f"{self.name}: backward must give a gradient or None for each of {len(node.specs)} inputs, "
                f"but gave {len(results)}"
            )
        for i, (result, spec) in enumerate(zip(results, node.specs, strict=True)):
            if result is not None:
                arguments.matrices(self.name, **{f"the gradient of input {i}": result})
                if result.shape != spec.shape:
                    raise ValueError(
                        f"{self.name}: the gradient of input {i} must have its shape, {spec.shape}, not {result.shape}"
                    )
        return results


@dataclass(frozen=True)
class RunKernel(Operator, name="kernel"):
    """A user's own GLSL. It has no reference."""

    label: str
    source: str
    outputs: tuple[tuple[Shape, str], ...]
    workgroups: Shape
    push: tuple[tuple[str, tuple[str, ...]], ...]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        _check_name(self.label)
        if len(self.workgroups) != 3 or min(self.workgroups) < 0 or not self.outputs:
            raise ValueError(f"{self.label}: there must be an output, and three counts of workgroups")
        return tuple(Spec.dense(shape, arguments.as_dtype(self.label, dtype)) for shape, dtype in self.outputs)

    def backward(self, node: Node) -> Gradients:
        raise NotImplementedError(
            f"{self.label} has no gradient. Give pm.Kernel a backward, or call it on detach()ed inputs."
        )

    def lower(self, on: Lowering, *operands: View) -> None:
        shader, device = examine(self.label, self.source), on.device
        inputs, outputs = operands[: -len(self.outputs)], operands[-len(self.outputs) :]
        _check_count(self.label, shader.inputs, len(inputs))
        if missing := sorted(shader.features - device.features):
            raise ShaderError(f"{self.label} needs {' and '.join(missing)}, which {device.name} lacks")
        if len(shader.buffers) > device.limits.bindings or shader.interface.local_size[2] > _DEEPEST:
            raise ShaderError(
                f"{self.label} has {len(shader.buffers)} buffers and a local_size_z of {shader.interface.local_size[2]}"
                f", but {device.name} allows {device.limits.bindings} and {_DEEPEST}"
            )
        sides, bindings = (iter(inputs), iter(outputs)), []
        for buffer in shader.buffers:
            view = next(sides[buffer.writable])
            self._check(buffer, view.spec)
            if view.spec.offset or not view.spec.is_contiguous:
                strided, view = view, on.scratch(Spec.dense(view.shape, view.dtype))
                mapping.copy(on, strided, view)
            if buffer.writable and (buffer.readable or 0 in self.workgroups):
                Fill(view.shape, view.dtype.name, view.spec.order(), "0").lower(on, view)
            bindings.append(on.plain_binding(buffer.name, view, "write" if buffer.writable else "read"))
        if math.prod(ceil_divide(n, device.limits.grid) for n in self.workgroups) > MAX_BLOCKS:
            raise ValueError(
                f"{self.label}: {self.workgroups} workgroups are too many for {device.name}, which runs "
                f"{device.limits.grid:,} along an axis. Use a larger local size, or spread threads over two axes."
            )
        push = {
            name: [*map(scalar_value, texts)] if len(texts) > 1 else scalar_value(texts[0]) for name, texts in self.push
        }
        shader.interface.pack(push)  # refuses what does not fit before a pipeline is built
        blocks = splitter.blocks(self.workgroups, device.limits)
        for start, (x, y, z) in blocks:
            defines = self._moved(start, shader.interface.local_size) if len(blocks) > 1 else ()
            kernel = UserKernel(self.label, defines, self.source)
            on.dispatches.append(ComputeDispatch(kernel, tuple(bindings), push, (x, y, z)))

    def _check(self, buffer: Buffer, spec: Spec) -> None:
        subject = f"{self.label}: buffer {buffer.name!r}"
        if spec.dtype.name not in buffer.dtypes:
            raise TypeError(
                f"{subject} holds {buffer.scalar}, so it takes {' or '.join(buffer.dtypes)}, not {spec.dtype}. "
                f"Convert with astype({buffer.dtypes[0]!r})."
            )
        size, width = spec.size * spec.dtype.itemsize, spec.dtype.itemsize
        if size < max(buffer.fixed_bytes, 1):
            raise ValueError(f"{subject} needs {max(buffer.fixed_bytes // width, 1)} elements or more, not {spec}")
        if buffer.repeated_bytes and (size - buffer.fixed_bytes) % buffer.repeated_bytes:
            raise ValueError(f"{subject} holds runs of {buffer.repeated_bytes // width} elements, unlike {spec}")

    def _moved(self, start: Shape, local_size: Shape) -> tuple[tuple[str, str], ...]:
        """Macros that shift the built-in IDs, so that one block of a split grid sees itself as a part of the whole."""
        values = {
            "gl_WorkGroupID": f"(gl_WorkGroupID + uvec3{start})",
            "gl_GlobalInvocationID": f"(gl_GlobalInvocationID + uvec3{start} * uvec3{local_size})",
            "gl_NumWorkGroups": f"uvec3{self.workgroups}",
        }
        return tuple((name, value) for name, value in values.items() if name in self.source)
