"""Single convolutions beside cuDNN: every shape of the networks, a large one, and a vocoder's.

Both sides repeat each call in one graph, so that its launch hardly counts. Pumice's tiles are the rule's, and its
weights are packed beforehand, as in a network; PyTorch has the better of its layouts, cudnn.benchmark, and no TF32.
"""

import functools

import choices
import measure
import torch

import pumice as pm
from pumice.engine.hooks.context import observe

# x, w, stride, padding, dilation, groups, transposed
LARGE = (32, 256, 64, 64), (256, 256, 3, 3), 1, 1, 1, 1, False
# HiFi-GAN V1 on 256 frames, three seconds of speech.
UPSAMPLINGS = (512, 256, 8), (256, 2048, 8), (128, 16384, 2), (64, 32768, 2)  # channels, length, stride
VOCODER = [
    ((1, 80, 256), (512, 80, 7), 1, 3, 1, 1, False),
    *(((1, c, n), (c, c // 2, 2 * s), s, s // 2, 1, 1, True) for c, n, s in UPSAMPLINGS),
    *(
        ((1, c // 2, n * s), (c // 2, c // 2, k), 1, d * (k // 2), d, 1, False)
        for c, n, s in UPSAMPLINGS
        for k, d in ((3, 1), (7, 3), (11, 5))
    ),
    ((1, 32, 65536), (1, 32, 7), 1, 3, 1, 1, False),
]


def network_shapes():
    found = {}

    def note(conv, inputs):
        found[
            tuple(inputs[0].shape), tuple(conv.weight.shape), conv.stride[0], conv.padding[0], 1, conv.groups, False
        ] = None

    for name in measure.SIDES:
        model = measure.build(name, torch.nn, torch.cat).to("meta").eval()
        for conv in (module for module in model.modules() if isinstance(module, torch.nn.Conv2d)):
            conv.register_forward_pre_hook(note)
        model(torch.empty(measure.input_shape(name), device="meta"))
    return list(found)


def convolve(library, shape, x, w):
    _, _, stride, padding, dilation, groups, transposed = shape
    function = getattr(library, f"conv{'_transpose' * transposed}{len(x.shape) - 2}d")
    return function(x, w, stride=stride, padding=padding, dilation=dilation, groups=groups)


def uploaded(x, channels_last):
    order = (0, *range(2, x.ndim), 1) if channels_last else tuple(range(x.ndim))
    return pm.matrix(x.permute(order).contiguous().cpu().numpy()).permute(*map(order.index, range(x.ndim))).detach()


def ours(shape, x, w, grad):
    """The launch of each pass."""
    x, w = uploaded(x, x.shape[1] > 3), uploaded(w, False)  # as inside a network, and at its edge
    with observe(measure.Launches()) as launches:
        convolve(pm, shape, x, w)
    for wanted in () if grad is None else (x, w):  # one at a time, or a depthwise convolution would give both at once
        x.requires_grad, w.requires_grad = wanted is x, wanted is w
        y = convolve(pm, shape, x, w)
        with observe(launches):
            y.backward(uploaded(grad, True))
    return [launch for launch in launches if launch.plan.label.startswith("conv") and launch.plan.label != "convert"]


def our_ms(launch, repeats):
    engine = pm.default_engine()
    with engine.queue.lock:
        extras = [
            engine.allocate(e.extent) if hasattr(e, "extent") else engine.prepack(e, launch.inputs[e.source]).storage
            for e in launch.plan.extras
        ]
        addresses = [one.address for one in (*launch.inputs, *launch.outputs, *extras)]
        recorded = engine.queue.record([(launch.plan.program, addresses)] * repeats)
    return measure.timed(lambda: engine.queue.launch(recorded), engine.synchronize, 0.01)[0] / repeats


def their_passes(shape, x, w, grad):
    _, _, stride, padding, dilation, groups, transposed = shape
    window = [[n] * (x.ndim - 2) for n in (stride, padding, dilation)]

    def backward(which):
        mask = [which == 0, which == 1, False]
        return torch.ops.aten.convolution_backward(
            grad, x, w, None, *window, transposed, [0] * (x.ndim - 2), groups, mask
        )[which]

    passes = [lambda: convolve(torch.nn.functional, shape, x, w)]
    return passes if grad is None else [*passes, functools.partial(backward, 0), functools.partial(backward, 1)]


def compare(group, shape, dtype, gradients):
    torch.manual_seed(0)
    kind = measure.use_precision(dtype)
    torch.backends.cudnn.allow_tf32 = False
    x, w = (torch.randn(size, device=measure.DEVICE).to(kind) for size in shape[:2])
    w /= w[0].numel() ** 0.5
    grad = torch.randn_like(convolve(torch.nn.functional, shape, x, w)) / 16 if gradients else None
    launches = ours(shape, x, w, grad)
    repeats = 2 if measure.is_small() else 40 if launches[0].plan.flops < 2e9 else 10
    theirs = []
    for layout in measure.LAYOUTS if x.ndim == 4 else measure.LAYOUTS[:1]:
        passes = their_passes(
            shape, *(None if one is None else one.contiguous(memory_format=layout) for one in (x, w, grad))
        )
        expected = [call() for call in passes]
        graphs = [measure.graphed(lambda call=call: [call() is None for _ in range(repeats)]) for call in passes]
        theirs.append([measure.timed(graph, measure.synchronize, 0.003)[0] / repeats for graph in graphs])
    names = "forward", "input gradient", "weight gradient"
    for name, launch, want, *peer in zip(names, launches, expected, *theirs, strict=False):
        ms = our_ms(launch, repeats)
        error = measure.error(pm.default_engine().download(launch.outputs[0]), want)
        measure.require_close(f"{shape} {dtype} {name}", error, 1e-2 if dtype == "float16" else 1e-3)
        yield {
            "group": group,
            "shape": "x{} w{} s{} p{} d{} g{}".format(*shape) + " transposed" * shape[-1],
            "dtype": dtype,
            "pass": name,
            "µs": 1e3 * ms,
            "cuDNN µs": 1e3 * min(peer),
            "TFLOP/s": launch.plan.flops / ms / 1e9,
            "× cuDNN": min(peer) / ms,
            "kernel": " ".join(dict.fromkeys(choice.chosen for choice in launch.plan.choices)),
        }


def compile_all(cases):
    """Capturing builds kernels on every core at once."""

    def everything():
        for _, shape, dtype, gradients in cases:
            x, w = pm.zeros((shape[0][0], *shape[0][2:], shape[0][1]), dtype), pm.zeros(shape[1], dtype)
            x = x.permute(0, -1, *range(1, x.ndim - 1)) if shape[0][1] > 3 else pm.zeros(shape[0], dtype)
            y = convolve(pm, shape, x, w)
            for wanted in (x, w) if gradients else ():
                x.requires_grad, w.requires_grad = wanted is x, wanted is w
                convolve(pm, shape, x, w).backward(pm.zeros_like(y))
            results.extend(one.sum() for one in (y, x.grad, w.grad) if one is not None)
        return [results.pop() for _ in range(len(results))]

    results = []
    pm.capture(everything)()


def summaries(group, shapes, dtype, gradients):
    cases = [(group, shape, dtype, gradients) for shape in shapes]
    compile_all(cases)
    rows = [row for case in cases for row in compare(*case)]
    for name in dict.fromkeys(row["pass"] for row in rows):
        own = [row for row in rows if row["pass"] == name]
        ratios = [row["× cuDNN"] for row in own]
        yield {
            "group": group,
            "dtype": dtype,
            "pass": name,
            "shapes": len(own),
            "× cuDNN, geometric mean": measure.geometric_mean(ratios),
            "worst": min(ratios),
            "best TFLOP/s": max(row["TFLOP/s"] for row in own),
            "_shapes": own,
        }


def run():
    measure.forget_tuning()
    small = measure.is_small()
    for dtype in ("float32", "float16") if choices.wanted("large") else ():
        yield from summaries("large", [((1, 32, 32, 32), (32, 32, 3, 3), *LARGE[2:]) if small else LARGE], dtype, False)
    if choices.wanted("vocoder"):
        yield from summaries("vocoder", VOCODER[:1] if small else VOCODER, "float32", False)
    for dtype in ("float32", "float16") if choices.wanted("networks") else ():
        yield from summaries("networks", network_shapes()[1:2] if small else network_shapes(), dtype, True)
