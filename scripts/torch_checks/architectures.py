"""The architectures of three libraries, each in a small configuration, with seeded weights and made-up inputs.

An architecture is a model type of transformers, or a source file of timm's or torchvision's models. Those two have no
configurations, so the member whose name sounds smallest stands for each family.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import huggingface_hub
import timm
import torch
import torchvision
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

Call = tuple[tuple[Any, ...], dict[str, torch.Tensor]]  # args and kwargs
Built = tuple[torch.nn.Module, list[Sequence[Call]]]  # with pairs of calls, to be tried in turn

huggingface_hub.constants.HF_HUB_OFFLINE = True  # A few default configurations would fetch another model's.
MAX_PARAMETERS = {"transformers": 40e6, "timm": 150e6, "torchvision": 150e6}
SIZE_WORDS = ["atto", "femto", "pico", "nano", "xxs", "xxsmall", "tiny", "xs", "ti", "t", "mini", "small", "s"]
LARGE_WORDS = ["medium", "m", "base", "b", "large", "l", "xlarge", "xl", "huge", "h", "giant", "gigantic", "enormous"]
SMALL = {
    32: "hidden_size d_model n_embd embed_dim dim embedding_size emb_dim projection_dim word_embed_proj_dim",
    48: "intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim moe_intermediate_size",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_key_value_heads num_experts_per_tok",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts",
    8: "head_dim d_kv rotary_dim",
    64: "image_size",
}


def shrink(config: transformers.PretrainedConfig) -> transformers.PretrainedConfig:
    for value, names in SMALL.items():
        for name in names.split():
            if type(vars(config).get(name)) is int:
                setattr(config, name, value)
    for name in ("layer_types", "mlp_layer_types"):
        if isinstance(vars(config).get(name), list):
            setattr(config, name, vars(config)[name][-2:])
    if type(vars(config).get("vocab_size")) is int:
        config.vocab_size = 128
        for name, value in vars(config).items():
            if name.endswith("_token_id") and type(value) is int and value >= 128:
                setattr(config, name, 1)
    for inner in vars(config).values():
        if hasattr(inner, "model_type"):
            shrink(inner)
    return config


def of_transformers(kind: str) -> Built:
    transformers.logging.set_verbosity_error()
    config = shrink(transformers.AutoConfig.for_model(kind))
    module = _built("transformers", lambda: transformers.AutoModel.from_config(config))
    accepted, vision = inspect.signature(module.forward).parameters, getattr(config, "vision_config", config)
    side = getattr(vision, "image_size", 64)

    def inputs(batch: int, length: int) -> Call:
        frames = 2 * getattr(config, "max_source_positions", 4 * length)
        made = {
            "input_ids": lambda: torch.randint(3, 100, (batch, length)),
            "pixel_values": lambda: torch.randn(batch, 3, *(side if isinstance(side, list | tuple) else (side, side))),
            "input_values": lambda: torch.randn(batch, 200 * length),
        }
        if hasattr(config, "num_mel_bins"):
            made["input_features"] = lambda: torch.randn(batch, config.num_mel_bins, frames)
        given = {name: make() for name, make in made.items() if name in accepted and module.main_input_name in made}
        if "input_ids" in given and "attention_mask" in accepted:
            given["attention_mask"] = (torch.arange(length) < length - torch.arange(batch)[:, None]).long()
        if config.is_encoder_decoder and "decoder_input_ids" in accepted:
            given["decoder_input_ids"] = torch.randint(3, 100, (batch, length - 2))
        return (), given

    calls = inputs(2, 8), inputs(3, 11)
    # A model that may be given an image as well as text also wants tokens that stand for it, so it gets text alone.
    return module, [calls, [((), {k: x for k, x in given.items() if k != "pixel_values"}) for _, given in calls]]


def _built(library: str, make: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    try:
        with torch.device("meta"):
            count = sum(x.numel() for x in make().parameters())
    except (NotImplementedError, RuntimeError):  # It computes with its tensors as it is built.
        count = 0 if library != "transformers" else float("inf")
    if count > MAX_PARAMETERS[library]:
        raise ValueError("it stays too large")
    return make()


def _smallest(names: Iterable[str]) -> str:
    def rank(name: str) -> tuple[float, list[int], str]:
        words = name.split("_")
        word = next((i - len(SIZE_WORDS) for i, word in enumerate(SIZE_WORDS + LARGE_WORDS) if word in words), -0.5)
        return word, [int(n) for n in re.findall(r"\d+", name)], name

    return min(names, key=rank)


def _images(*shapes: tuple[int, ...]) -> list[Call]:
    return [((torch.randn(batch, *shape),), {}) for batch, shape in enumerate(shapes, 2)]


def of_timm(family: str) -> Built:
    name = _smallest(name for name in timm.list_models(module=family) if not name.startswith("test_"))
    module = _built("timm", lambda: timm.create_model(name))
    usual = module.pretrained_cfg["input_size"]
    return module, [_images((3, 64, 64), (3, 96, 96)), _images((3, 96, 96), (3, 128, 128)), _images(usual, usual)]


def _torchvision_families() -> dict[str, list[str]]:
    families = {}
    for name in torchvision.models.list_models():
        family = torchvision.models.get_model_builder(name).__module__.removeprefix("torchvision.models.")
        if not family.startswith("quantization"):  # which repeats other families
            families.setdefault(family, []).append(name)
    return families


def of_torchvision(family: str) -> Built:
    make = torchvision.models.get_model_builder(_smallest(_torchvision_families()[family]))
    settings = {"weights_backbone": None} if "weights_backbone" in inspect.signature(make).parameters else {}
    module = _built("torchvision", functools.partial(make, **settings))
    if family.startswith("video"):
        return module, [_images((3, 16, 32, 32), (3, 16, 48, 48)), _images(*[(3, 16, 224, 224)] * 2)]
    if family.startswith("detection"):
        return module, [[(([torch.rand(3, side, side)],), {}) for side in (64, 96)]]
    if family.startswith("optical_flow"):
        return module, [[(args * 2, {}) for args, _ in _images((3, 128, 128), (3, 128, 136))]]
    return module, [_images(*((3, side, side) for side in sides)) for sides in ((64, 96), (96, 128), (224, 224))]


BUILDERS = {"transformers": of_transformers, "timm": of_timm, "torchvision": of_torchvision}


def drawn(seed: int) -> list[tuple[str, str]]:
    """All of them, in an order in which each keeps its neighbours when a library gains or loses others."""
    families = [one for one in timm.list_modules() if timm.list_models(module=one)]
    pool = {"transformers": MODEL_MAPPING_NAMES, "timm": families, "torchvision": _torchvision_families()}
    pairs = [(library, name) for library, names in pool.items() for name in names]
    return sorted(pairs, key=lambda pair: hashlib.sha256(f"{seed} {pair}".encode()).digest())


@torch.no_grad()
def build(library: str, name: str, seed: int) -> tuple[torch.nn.Module, Call, Call]:
    """A module in eval mode, an example call, and a call with other sizes. It raises if PyTorch cannot run them."""
    torch.manual_seed(seed)
    module, choices = BUILDERS[library](name)
    for x in module.eval().parameters():  # A scale that starts at zero would hide the errors of its whole branch.
        if x.is_floating_point() and x.numel() and x.min() == x.max():
            x += 0.1 * torch.randn_like(x)
    for example, other in choices:
        try:
            _calibrate(module, *example)
            module(*other[0], **other[1])
            return module, example, other
        except Exception as error:
            failure = error
    raise failure


def _calibrate(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, torch.Tensor]) -> None:
    """Batch norms get the statistics of one call. With the initial ones, the input would fade from layer to layer."""

    def note(norm: torch.nn.modules.batchnorm._BatchNorm, inputs: tuple[torch.Tensor, ...]) -> None:
        variance, mean = torch.var_mean(inputs[0], [axis for axis in range(inputs[0].ndim) if axis != 1])
        norm.running_mean.copy_(mean), norm.running_var.copy_(variance + variance.mean() + 0.01)

    norms = (one for one in module.modules() if isinstance(one, torch.nn.modules.batchnorm._BatchNorm))
    hooks = [norm.register_forward_pre_hook(note) for norm in norms if norm.track_running_stats]
    try:
        module(*args, **kwargs)
    finally:
        for hook in hooks:
            hook.remove()
