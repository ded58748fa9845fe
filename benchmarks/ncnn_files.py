"""Writes the benchmark's networks in ncnn's format, since its own converter, pnnx, takes many minutes over RRDB.

The layers are those that pnnx gives: batch norm and activations are inside their convolutions.
"""

import collections
import operator

import torch
from torch import nn
from torch.fx.experimental.optimization import fuse

ACTIVATIONS = {nn.ReLU: "9=1", nn.LeakyReLU: "9=2 -23310=1,{0.negative_slope:e}", nn.ReLU6: "9=3 -23310=2,0.0,6.0"}


def layer_of(module, weights):
    """Its type and numbered settings."""
    if isinstance(module, nn.Conv2d | nn.Linear):
        w, bias = module.weight.detach().numpy(), module.bias.detach().numpy()
        weights.write(bytes(4) + w.tobytes() + bias.tobytes())  # the zeros mean float32
        if isinstance(module, nn.Linear):
            return "InnerProduct", f"0={len(w)} 1=1 2={w.size}"
        settings = f"0={len(w)} 1={w.shape[2]} 3={module.stride[0]} 4={module.padding[0]} 5=1 6={w.size}"
        return (
            ("ConvolutionDepthWise", f"{settings} 7={module.groups}")
            if module.groups > 1
            else ("Convolution", settings)
        )
    if isinstance(module, nn.MaxPool2d):
        return "Pooling", f"0=0 1={module.kernel_size} 2={module.stride} 3={module.padding} 5=1"
    if isinstance(module, nn.Upsample):
        mode = {"nearest": 1, "bilinear": 2}[module.mode]
        return "Interp", f"0={mode} 1={module.scale_factor:e} 2={module.scale_factor:e}"
    return {nn.AdaptiveAvgPool2d: ("Pooling", "0=1 4=1"), nn.ReLU: ("ReLU", "")}[type(module)]


def layers_of(model, weights):
    """Each layer's inputs, type and settings, by the name of its output."""
    layers, names, scales, model = {}, {}, {}, fuse(model)
    for node in model.graph.nodes:
        module = model.get_submodule(node.target) if node.op == "call_module" else None
        sources = node.args[0] if node.target is torch.cat else node.all_input_nodes
        inputs = [names[source] for source in sources]
        names[node] = node.name
        if node.op == "placeholder":
            names[node], layers["in0"] = "in0", [[], "Input", ""]
        elif node.op == "output":
            layers["out0"] = layers.pop(*inputs)
        elif isinstance(module, nn.Dropout) or node.target == "flatten":
            names[node] = inputs[0]
        elif type(module) in ACTIVATIONS and layers[inputs[0]][1].startswith("Convolution"):
            names[node] = inputs[0]
            layers[inputs[0]][2] += " " + ACTIVATIONS[type(module)].format(module)
        elif node.target is operator.mul:
            names[node], scales[node] = inputs[0], node.args[1]
        elif node.target is operator.add:
            factors = ",".join(f"{scales.get(source, 1):e}" for source in sources)
            scaled = any(source in scales for source in sources)
            layers[node.name] = [inputs, *(("Eltwise", f"0=1 -23301=2,{factors}") if scaled else ("BinaryOp", "0=0"))]
        elif node.target is torch.cat:
            layers[node.name] = [inputs, "Concat", "0=0"]
        else:
            layers[node.name] = [inputs, *layer_of(module, weights)]
    return layers


def write(model, stem):
    with open(f"{stem}.ncnn.bin", "wb") as weights:
        layers = layers_of(model, weights)
    # A blob may be read once, so one with several readers goes through a Split.
    readers = collections.Counter(name for inputs, _, _ in layers.values() for name in inputs)
    unread = {name: [name] if count == 1 else [f"{name}.{i}" for i in range(count)] for name, count in readers.items()}
    lines, blobs = [], len(layers)
    for name, (inputs, kind, settings) in layers.items():
        lines.append(f"{kind} {name} {len(inputs)} 1 {' '.join(unread[one].pop() for one in inputs)} {name} {settings}")
        if readers[name] > 1:
            lines.append(f"Split {name}.split 1 {readers[name]} {name} {' '.join(unread[name])}")
            blobs += readers[name]
    with open(f"{stem}.ncnn.param", "w") as file:
        print(7767517, f"{len(lines)} {blobs}", *lines, sep="\n", file=file)
