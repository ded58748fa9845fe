import pickle

import numpy as np
import pytest

import helpers
import pumice as pm
from helpers import assert_close

X = "layout(binding = 0) readonly buffer X { float x[]; };"
Y = "layout(binding = 1) writeonly buffer Y { float y[]; };"


def glsl(body="y[i] = x[i];", declarations=X + Y, push="", local_size="local_size_x = 4"):
    push = push and f"layout(push_constant) uniform Push {{ {push} }};"
    return f"""#version 450
{declarations}
layout({local_size}) in; {push}
void main() {{
    uint i = gl_GlobalInvocationID.x;
    if (i < y.length()) {{ {body} }}
}}"""


def cube_backward(grad, output, x, factor):
    return grad * 3 * factor * x * x


def cube():
    return pm.Kernel(glsl("y[i] = factor * x[i] * x[i] * x[i];", push="float factor;"), cube_backward, name="cube")


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.T, lambda x: x[1:], lambda x: x[::-1, 1::2], lambda x: x[0, 0], lambda x: x[:0]]
)
def test_any_view_reaches_the_shader_in_c_order(view):
    values = noise(5, 7)
    with helpers.checked():
        assert_close(cube()(view(pm.matrix(values)), factor=2), 2 * view(values) ** 3)


def test_backward_joins_the_tape():
    x = pm.matrix(values := noise(3, 5), requires_grad=True)
    pm.sin(cube()(x * 2, factor=0.5)).sum().backward()
    assert_close(x.grad, np.cos(4 * values**3) * 12 * values**2, 1e-3)


def test_several_inputs_and_outputs_in_any_order_of_bindings():
    declarations = """layout(binding = 0) writeonly buffer Y { float y[]; };
        layout(binding = 1) readonly buffer A { float a[]; }; layout(binding = 2) buffer Count { uint count; };
        layout(binding = 3) readonly buffer B { ivec2 b[]; };"""
    kernel = pm.Kernel(
        glsl("y[i] = a[i] * b[i].x; atomicAdd(count, 1u);", declarations),
        lambda grads, outputs, a, b: (grads[0] * b, None),
    )
    a = pm.matrix([1.0, 2.0, 3.0], requires_grad=True)
    for _ in range(2):  # the second count starts from zero too, in the memory of the first
        y, count = kernel(a, pm.matrix([4, 5, 6]), output_shape=[(3,), ()])
        assert (y.tolist(), count.item(), count.dtype) == ([4, 10, 18], 3, np.int32)
        del count
    y.sum().backward()
    assert a.grad.tolist() == [4, 5, 6]


def test_push_constants_are_laid_out_as_the_shader_has_them():
    body = "y[i] = float[](flag ? 1 : 0, v[1].z, m[2].y, n, 1 / zero)[i];"
    push = "bool flag; vec3 v[2]; mat3 m; int n; float zero;"
    kernel = pm.Kernel(glsl(body, Y.replace("1", "0"), push))
    given = {"flag": True, "v": [[1, 2, 3], [4, 5, 6]], "m": np.arange(9).reshape(3, 3), "n": np.int64(-3)}
    assert kernel(output_shape=5, zero=0.5, **given).tolist() == [1, 6, 7, -3, 2]


def test_zeros_of_both_signs_are_told_apart():
    kernel = pm.Kernel(glsl("y[i] = floatBitsToUint(z) >> 31;", push="float z;"))
    assert [kernel(pm.ones(1), z=z).item() for z in (0.0, -0.0)] == [0, 1]


@pytest.mark.parametrize(("dtype", "scalar"), [("float16", "float16_t"), ("float64", "double")])
def test_the_buffers_type_is_the_dtype(dtype, scalar):
    declarations = "#extension GL_EXT_shader_16bit_storage : require\n" + (X + Y).replace("float", scalar)
    kernel = pm.Kernel(glsl(f"y[i] = {scalar}(float(x[i]) + 1);", declarations))
    with helpers.checked():
        y = kernel(pm.matrix([1, 2, 3, 4], dtype))
    assert (y.dtype, y.tolist()) == (dtype, [2, 3, 4, 5])
    with pytest.raises((pm.ShaderError, TypeError), match=dtype):
        kernel(pm.ones(4, engine=helpers.engine_like(without=(dtype,))))


def test_a_grid_over_the_devices_limit_is_cut_unseen(use):
    use(helpers.engine_like(grid=3))
    source = f"""#version 450
        layout(local_size_x = 2, local_size_y = 1) in; {Y.replace("1", "0")}
        void main() {{
            uvec3 at = gl_GlobalInvocationID;
            y[at.y * gl_NumWorkGroups.x * 2 + at.x] = 10 * gl_WorkGroupID.y + gl_WorkGroupID.x;
        }}"""
    got = pm.Kernel(source)(output_shape=(4, 10), threads=(10, 4))
    assert_close(got, 10 * np.arange(4)[:, None] + np.arange(10) // 2)
    with pytest.raises(ValueError, match="too many"):
        pm.Kernel(source)(output_shape=4, threads=10_000)


def test_a_buffer_that_one_binding_cannot_reach_is_refused():
    with pytest.raises(ValueError, match=r"8,000 bytes, but one binding reaches 4,096.*slices"):
        cube()(pm.matrix(noise(2000), engine=helpers.engine_like(binding_range=4096)), factor=1)


def test_captured_with_its_backward():
    kernel, weight = cube(), pm.matrix(noise(6), requires_grad=True)

    @pm.capture
    def step(x):
        weight.grad = None
        y = pm.relu(kernel(weight + x, factor=2))
        y.sum().backward()
        return y

    for shift in (0.5, -0.25):
        inside = noise(6) + shift
        assert_close(step(pm.full(6, shift)), np.maximum(2 * inside**3, 0))
        assert_close(weight.grad, 6 * inside**2 * (inside > 0))
    assert len(list(step.graphs())) == 1


def test_traced_and_replayed_only_when_allowed(tmp_path):
    x = pm.matrix(noise(4, 3))
    with pm.trace(tmp_path / "run.pmtrace", data=True):
        (cube()(x.T, factor=2) + 1).numpy()
    trace = pm.Trace.load(tmp_path / "run.pmtrace")
    (found,) = [one for one in trace if one.contract == "kernel"]
    assert found.attributes["source"] == cube().source
    assert len(trace.check().unchecked) == 1
    with pytest.raises(ValueError, match="allow_kernels"):
        trace.replay()
    assert trace.replay(allow_kernels=True).ok


@pytest.mark.host
def test_pickles_and_shows_its_signature():
    kernel = pickle.loads(pickle.dumps(cube()))
    assert repr(kernel) == "<Kernel cube(x, factor=) -> y>"
    assert kernel(pm.matrix([2.0]), factor=1).item() == 8
    assert kernel.backward is cube_backward


@pytest.mark.host
def test_a_compile_error_shows_its_line():
    with pytest.raises(pm.ShaderError, match=r"mine\.comp:6: error: 'z'.*\n +6 \| if .* y\[i\] = z;"):
        pm.Kernel(glsl("y[i] = z;"), name="mine")


@pytest.mark.host
@pytest.mark.parametrize(
    ("says", "source"),
    [
        ("#version 450", "blur.comp"),
        ("numbered 0, 1, 2.*y at 2", glsl(declarations=X + Y.replace("1", "2"))),
        ("y at 0", glsl(declarations=X + Y.replace("1", "0"))),
        ("of set 1", glsl(declarations=X + Y.replace("binding", "set = 1, binding"))),
        ("one storage buffer", glsl(declarations="layout(binding = 0) uniform X { float x[4]; };" + Y)),
        ("one storage buffer", glsl("", "layout(binding = 0) uniform sampler2D x;" + Y)),
        ("one storage buffer", glsl("", X.replace("};", "} many[2];") + Y)),
        ("padding", glsl("", X.replace("float", "vec3") + Y)),
        ("padding", glsl("", X.replace("binding", "std140, binding") + Y)),
        ("one type of number", glsl("", X.replace("{", "{ int n;") + Y)),
        ("no output", glsl("", X + Y.replace("writeonly", "readonly"))),
        ("ends at byte 132", glsl("y[i] = a[32];", push="float a[33];")),
        ("name of an option", glsl("y[i] = threads;", push="int threads;")),
        (
            "64-bit integers",
            glsl("y[i] = float(int64_t(i));", "#extension GL_ARB_gpu_shader_int64 : require\n" + X + Y),
        ),
        ("no such file", glsl(declarations='#include "prelude.glsl"\n' + X + Y)),
    ],
)
def test_a_shader_that_cannot_be_bound_is_refused(says, source):
    with pytest.raises(pm.ShaderError, match=says):
        pm.Kernel(source)


@pytest.mark.host
@pytest.mark.parametrize(
    ("error", "says", "call"),
    [
        (TypeError, r"readonly buffer \(x\), but got 2", lambda x: cube()(x, x, factor=1)),
        (TypeError, "must be a Matrix", lambda x: cube()(noise(3), factor=1)),
        (TypeError, "takes float32, not int32", lambda x: cube()(x.astype("int32"), factor=1)),
        (TypeError, "'factor' has no value; there is no push constant 'facter'", lambda x: cube()(x, facter=1)),
        (TypeError, "must be a number, not '1'", lambda x: cube()(x, factor="1")),
        (TypeError, "not a Matrix", lambda x: cube()(x, factor=x)),
        (ValueError, "holds 1 numbers, but got 2", lambda x: cube()(x, factor=(1, 2))),
        (TypeError, "a whole number, not 1.5", lambda x: pm.Kernel(glsl(push="uint n;"))(x, n=1.5)),
        (ValueError, "cannot hold -1", lambda x: pm.Kernel(glsl(push="uint n;"))(x, n=-1)),
        (ValueError, "threads must be", lambda x: cube()(x, factor=1, threads=(1, 1, 1, 1))),
        (ValueError, "has 2 shapes", lambda x: cube()(x, factor=1, output_shape=[(1,), (2,)])),
        (ValueError, "needs 1 elements", lambda x: cube()(x[:0], factor=1, output_shape=3)),
        (ValueError, "needs 8 elements", lambda x: pm.Kernel(glsl(declarations=X.replace("[]", "[8]") + Y))(x)),
        (ValueError, "runs of 4", lambda x: pm.Kernel(glsl("", X.replace("float", "vec4") + Y))(x)),
        (NotImplementedError, "Give pm.Kernel a backward", lambda x: pm.Kernel(glsl())(x).sum().backward()),
        (ValueError, r"its shape, \(3,\)", lambda x: pm.Kernel(glsl(), lambda g, y, x: g[:1])(x).sum().backward()),
        (ValueError, "but gave 2", lambda x: pm.Kernel(glsl(), lambda g, y, x: (g, g))(x).sum().backward()),
        (ValueError, "name must be", lambda x: pm.Kernel(glsl(), name="../x")),
    ],
)
def test_a_call_that_does_not_fit_the_shader_is_refused(error, says, call):
    with pytest.raises(error, match=says):
        call(pm.matrix(noise(3), requires_grad=True))
    assert (pm.ones(1) + 1).item() == 2
