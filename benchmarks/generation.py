"""Tokens a second of examples/generate.py, beside onnxruntime's WebGPU provider and llama.cpp's Vulkan build.

The example reads 32 tokens at a time, and is also timed reading each. The peers read every token back before the next.
llama-bench, if it is on the PATH, runs the same architecture with seeded weights, in float16 or Q4_0, with the better
of flash attention on and off. That needs the package gguf.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import engines
import files
import numpy as np
from file_peer import CONTEXTS, STEPS

# For each model: llama.cpp's architecture, its layers, width, inner width, heads, heads of keys, and vocabulary.
MODELS = {"distilgpt2": ("gpt2", 6, 768, 3072, 12, 12, 50257), "smollm2": ("llama", 30, 576, 1536, 9, 3, 49152)}
ENGINES = "Pumice", "WebGPU"


def write_gguf(path: str, model: str, is_quantized: bool) -> None:
    import gguf

    architecture, layers, width, inner, heads, key_heads, vocabulary = MODELS[model]
    writer, noise = gguf.GGUFWriter(path, architecture), np.random.default_rng(0).normal(0, 0.02, 96_000).astype("f")
    writer.add_block_count(layers), writer.add_embedding_length(width), writer.add_feed_forward_length(inner)
    writer.add_head_count(heads), writer.add_head_count_kv(key_heads), writer.add_context_length(1024)
    writer.add_vocab_size(vocabulary), writer.add_tokenizer_model("none")
    writer.add_layer_norm_eps(1e-5), writer.add_layer_norm_rms_eps(1e-5)
    kind = gguf.GGMLQuantizationType.Q4_0 if is_quantized else gguf.GGMLQuantizationType.F16

    def layer(name: str, rows: int, columns: int | None = None, has_bias: bool = architecture == "gpt2") -> None:
        if columns is None:
            writer.add_tensor(f"{name}.weight", np.ones(rows, np.float32))
        else:
            some = gguf.quants.quantize(np.resize(noise, (31, columns)), kind)
            writer.add_tensor(f"{name}.weight", np.resize(some, (rows, some.shape[1])), raw_dtype=kind)
        if has_bias:
            writer.add_tensor(f"{name}.bias", np.zeros(rows, np.float32))

    keys = width // heads * key_heads
    shapes = {"attn_norm": [width], "ffn_norm": [width], "attn_output": [width, width]}
    shapes |= {"ffn_up": [inner, width], "ffn_down": [width, inner]}
    if architecture == "gpt2":
        shapes["attn_qkv"] = [3 * width, width]
        writer.add_tensor("position_embd.weight", np.resize(noise, (1024, width)))
    else:
        shapes |= {
            "attn_q": [width, width],
            "attn_k": [keys, width],
            "attn_v": [keys, width],
            "ffn_gate": [inner, width],
        }
    (
        layer("token_embd", vocabulary, width, False),
        layer("output", vocabulary, width, False),
        layer("output_norm", width),
    )
    for i in range(layers):
        for name, shape in shapes.items():
            layer(f"blk.{i}.{name}", *shape)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()


def llama_cpp(cases: Iterable[tuple[str, bool]]) -> dict[tuple[str, bool], list[float]]:
    """For each model and whether it has 4 bits, the milliseconds of a step after each context."""
    if not shutil.which("llama-bench"):
        print("llama.cpp is left out: llama-bench is not on the PATH", file=sys.stderr)
        return {}
    with tempfile.TemporaryDirectory() as folder:
        paths = {case: str(Path(folder, f"{i}.gguf")) for i, case in enumerate(cases)}
        for case, path in paths.items():
            write_gguf(path, *case)
        settings = f"-p 0 -n {STEPS} -d {','.join(map(str, CONTEXTS))} -fa 0,1 -ngl 99 -r 4 -t 4 -o json".split()
        command = ["llama-bench", "-m", ",".join(paths.values()), *settings]
        rows = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, env=engines.environment()).stdout)
    print(f"llama.cpp {rows[0]['build_number']} on {rows[0]['backends']}, {rows[0]['gpu_info']}", file=sys.stderr)

    def best(path: str, depth: int) -> float:
        own = (row for row in rows if (row["model_filename"], row["n_depth"]) == (path, depth))
        return min(ns for row in own for ns in row["samples_ns"]) / STEPS / 1e6

    return {case: [best(path, depth) for depth in CONTEXTS] for case, path in paths.items()}


def run() -> Iterator[dict[str, Any]]:
    with files.saved(list(MODELS)) as paths:
        cases = {path: (path.stem.split(",")[0], "4 bits" in path.stem) for path in paths if "float32" not in path.stem}
        with files.loaded("decoder", [(engine, path) for path in cases for engine in ENGINES]) as figures:
            found = {}
            files.raise_clocks()
            for path in cases:
                files.raise_clocks()
                found[path] = {engine: figures(engine, path) for engine in ENGINES}
    theirs = llama_cpp(dict.fromkeys(cases.values())) if cases else {}
    for path, case in cases.items():
        times = {engine: one.get("step ms") for engine, one in found[path].items()} | {"llama.cpp": theirs.get(case)}
        for i, context in enumerate(CONTEXTS):
            ours, *peers = (rates := {engine: ms and 1e3 / ms[i] for engine, ms in times.items()}).values()
            ratio = ours and any(peers) and ours / max(filter(None, peers))
            row = {"file": path.stem, "context": context, **rates, "× the better": ratio or None}
            row["Pumice, reading each"] = ours and 1e3 / found[path]["Pumice"]["read ms"][i]
            yield (
                row
                | {key: found[path]["Pumice"].get(key) for key in ("dispatches", "GPU ms")}
                | {"_found": found[path]}
            )
