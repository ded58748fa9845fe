"""Writes the RRDB network in ncnn's format. pnnx, which converts the other networks, takes many minutes over this one.

The layers are as few as ncnn allows: activations are inside their convolutions, and a scaled sum is one layer.
"""

import collections
import operator

import torch


def layers_of(model, weights):
    """Each layer's type, inputs and numbered settings, by the name of its output."""
    layers, names, scales = {}, {}, {}
    for node in torch.fx.symbolic_trace(model).graph.nodes:
        module = model.get_submodule(node.target) if node.op == "call_module" else None
        sources = node.args[0] if node.target is torch.cat else node.all_input_nodes
        inputs = [names[source] for source in sources]
        names[node] = node.name
        if node.op == "placeholder":
            names[node], layers["in0"] = "in0", ["Input", [], ""]
        elif node.op == "output":
            layers["out0"] = layers.pop(*inputs)
        elif isinstance(module, torch.nn.Conv2d):
            w, bias = module.weight.detach().numpy(), module.bias.detach().numpy()
            weights.write(bytes(4) + w.tobytes() + bias.tobytes())  # the zeros mean float32
            layers[node.name] = [
                "Convolution",
                inputs,
                f"0={len(w)} 1={w.shape[2]} 4={module.padding[0]} 5=1 6={w.size}",
            ]
        elif isinstance(module, torch.nn.LeakyReLU):
            names[node] = inputs[0]
            layers[inputs[0]][2] += f" 9=2 -23310=1,{module.negative_slope:e}"
        elif isinstance(module, torch.nn.Upsample):
            layers[node.name] = ["Interp", inputs, f"0=1 1={module.scale_factor:e} 2={module.scale_factor:e}"]
        elif node.target is operator.mul:
            names[node], scales[node] = inputs[0], node.args[1]
        elif node.target is operator.add:
            factors = ",".join(f"{scales.get(source, 1):e}" for source in sources)
            layers[node.name] = ["Eltwise", inputs, f"0=1 -23301=2,{factors}"]
        elif node.target is torch.cat:
            layers[node.name] = ["Concat", inputs, "0=0"]
        else:
            raise ValueError(f"no ncnn layer is known for {node.format_node()}")
    return layers


def write(model, stem):
    with open(f"{stem}.ncnn.bin", "wb") as weights:
        layers = layers_of(model, weights)
    # A blob may be read once, so one with several readers goes through a Split.
    readers = collections.Counter(name for _, inputs, _ in layers.values() for name in inputs)
    unread = {name: [name] if count == 1 else [f"{name}.{i}" for i in range(count)] for name, count in readers.items()}
    lines, blobs = [], len(layers)
    for name, (kind, inputs, settings) in layers.items():
        lines.append(f"{kind} {name} {len(inputs)} 1 {' '.join(unread[one].pop() for one in inputs)} {name} {settings}")
        if readers[name] > 1:
            lines.append(f"Split {name}.split 1 {readers[name]} {name} {' '.join(unread[name])}")
            blobs += readers[name]
    with open(f"{stem}.ncnn.param", "w") as file:
        print(7767517, f"{len(lines)} {blobs}", *lines, sep="\n", file=file)
