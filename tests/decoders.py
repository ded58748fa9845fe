"""examples/generate.py, the forms in which decoders are published, and the tokens that onnxruntime gives for them."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import onnx
import zoo
from onnx import helper

import pumice as pm
from benchmarks.file_peer import session_tokens

_EXAMPLES = Path(__file__).parents[1] / "examples"
_EXAMPLE, TRANSCRIBE, SPEAK = (runpy.run_path(str(_EXAMPLES / f"{n}.py")) for n in ("generate", "transcribe", "speak"))
export, Generator = _EXAMPLE["export"], _EXAMPLE["Generator"]


def our_tokens(path, prompt, count, dtype=None):
    """With the generator that gave them."""
    generator = Generator(pm.load_onnx(path, dtype))
    return list(generator(prompt, count)), generator


def their_tokens(path, prompt, count):
    return list(itertools.islice(session_tokens(zoo.session(path), prompt), count))


def in_float16(source, target):
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(convert_float_to_float16(onnx.load(source)))
    model.topological_sort()
    onnx.save(model.model, target)
    return target


def in_4_bits(source, target, operators=("MatMul", "Gather")):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.load(source)
    model = onnx.version_converter.convert_version(model, 21) if "Gather" in operators else model  # for int4
    quantizer = MatMulNBitsQuantizer(model, block_size=32, op_types_to_quantize=operators)
    quantizer.process()
    onnx.save(quantizer.model.model, target)
    return target


def fused(llama, path, dtype=np.float16):
    """A Llama from transformers in onnxruntime's own operators, as the model builder of onnxruntime-genai writes it."""
    config, nodes, constants = llama.config, [], []
    heads = {"num_heads": config.num_attention_heads, "kv_num_heads": config.num_key_value_heads}

    def constant(array):
        constants.append(onnx.numpy_helper.from_array(np.ascontiguousarray(array), f"constant{len(constants)}"))
        return constants[-1].name

    def node(op, *inputs, outputs=(None,), **attributes):
        domain, _, op = op.rpartition("::")
        names = [f"value{len(nodes)}.{i}" if name is None else name for i, name in enumerate(outputs)]
        nodes.append(helper.make_node(op, inputs, names, f"node{len(nodes)}", domain=domain, **attributes))
        return names[0] if len(names) == 1 else names

    def weight(tensor):
        return constant(tensor.detach().numpy().astype(dtype))

    def product(x, *layers, **details):
        joined = np.concatenate([layer.weight.detach().numpy() for layer in layers])
        return node("MatMul", x, constant(joined.T.astype(dtype)), **details)

    def norm(x, skip, layer):
        op, epsilon = "SimplifiedLayerNormalization", config.rms_norm_eps
        if skip is None:
            return node(op, x, weight(layer.weight), epsilon=epsilon), x
        outputs = None, "", "", None
        return node(f"com.microsoft::Skip{op}", x, skip, weight(layer.weight), epsilon=epsilon, outputs=outputs)[::3]

    angles = np.arange(config.max_position_embeddings)[:, None] * llama.model.rotary_emb.inv_freq.numpy()
    tables, one = [constant(turn(angles).astype(dtype)) for turn in (np.cos, np.sin)], constant(np.int64([1]))
    lasts = node(
        "Cast", node("Sub", node("ReduceSum", "attention_mask", one, keepdims=0), one), to=onnx.TensorProto.INT32
    )
    total = node("Cast", node("Gather", node("Shape", "attention_mask"), one), to=onnx.TensorProto.INT32)
    x, skip, caches = node("Gather", weight(llama.model.embed_tokens.weight), "input_ids"), None, []
    for i, layer in enumerate(llama.model.layers):
        attention, mlp, (x, skip) = layer.self_attn, layer.mlp, norm(x, skip, layer.input_layernorm)
        caches += (own := [f"{i}.key", f"{i}.value"])
        x, *_ = node(
            "com.microsoft::GroupQueryAttention", product(x, attention.q_proj, attention.k_proj, attention.v_proj),
            "", "", *(f"past_key_values.{name}" for name in own), lasts, total, *tables,
            outputs=[None, *(f"present.{name}" for name in own)], do_rotary=1, **heads,
        )  # fmt: skip
        x, skip = norm(product(x, attention.o_proj), skip, layer.post_attention_layernorm)
        gate = product(x, mlp.gate_proj)
        x = product(node("Mul", node("Mul", gate, node("Sigmoid", gate)), product(x, mlp.up_proj)), mlp.down_proj)
    product(norm(x, skip, llama.model.norm)[0], llama.lm_head, outputs=["logits"])

    def value(name, *shape, kind=dtype):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(kind)), shape)

    def cache(prefix, length):
        return [value(f"{prefix}.{name}", "batch", heads["kv_num_heads"], length, config.head_dim) for name in caches]

    tokens = [value(name, "batch", n, kind=np.int64) for name, n in (("input_ids", "new"), ("attention_mask", "total"))]
    outputs = value("logits", "batch", "new", config.vocab_size), *cache("present", "total")
    graph = helper.make_graph(nodes, "llama", [*tokens, *cache("past_key_values", "past")], outputs, constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path
