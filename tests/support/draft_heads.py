"""Small models with draft heads. Made-up weights come from the legacy generator, whose numbers are fixed for good."""

import json
import re
import zlib

import numpy as np
from golden_checkpoints import GOLDEN, edit_json, read_safetensors, unpack_checkpoint, write_safetensors
from golden_models import model_path
from small_models import pending

from pymoe.convert.conversion import convert
from pymoe.files.config import Config
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import rewrite, write_gguf

HEADS = ["glm4moe", "qwen35moe", "ling", "nemotron", "gemma4", "glm-dsa", "glm5-next", "step35", "mimo2"]
#: `HEADS` have logits from llama.cpp. These have them from transformers, or share all their code with one that has.
MORE_HEADS = ["qwen4moe", "qwen4", "mellum", "hy_v3", "deepseek4", "mimo2-three"]
#: These reference models have a draft head as they are.
BORN_WITH_HEADS = ["glm4moe", "qwen35moe", "qwen4moe", "qwen4", "mellum", "hy_v3"]
WIDTH = 64


def with_head(case, folder):
    """The model's path, and the head's if that has a file of its own."""
    if case == "gemma4":
        return GOLDEN / "gemma4-moe" / "model.gguf", _assistant(folder / "assistant.gguf")
    if case in ("ling", "nemotron"):
        (_ling if case == "ling" else _nemotron)(unpack_checkpoint("nemotron-puzzle", folder))
        convert(folder, folder / "model.gguf", "F32")
        return folder / "model.gguf", None
    if case in BORN_WITH_HEADS:
        return model_path(case), None
    # As floats, since llama.cpp rounds the activations that meet BF16.
    convert(model_path(case.removesuffix("-three")), folder / "floats.gguf", "F32")
    count = 3 if case.endswith("-three") else 1
    return _last_layer_again(ModelFile(folder / "floats.gguf"), folder / "model.gguf", count), None


def _last_layer_again(file, path, count):
    """Heads of made-up weights in the shapes of a layer that has attention."""
    config, width = Config(file.metadata), file.tensors["output_norm.weight"].shape[0]
    layers, stem = config.layer_count, "blk.1." if config.architecture == "glm5-next" else "blk.2."
    shapes = {
        name.removeprefix(stem): t.shape
        for name, t in file.tensors.items()
        if name.startswith(stem) and not re.search("compressor" if config.architecture == "deepseek4" else "hc_", name)
    }
    shapes |= {f"nextn.{name}.weight": (width,) for name in ("enorm", "hnorm", "shared_head_norm")}
    shapes["nextn.eh_proj.weight"] = width, 2 * width
    if config.architecture == "mimo2":  # its heads are dense, with one matrix for queries, keys and values
        shapes = {name: shape for name, shape in shapes.items() if not re.match("ffn_(?!norm)|exp_", name)}
        shapes |= {
            f"ffn_{part}.weight": file.tensors[f"blk.0.ffn_{part}.weight"].shape for part in ("gate", "up", "down")
        }
        shapes["attn_qkv.weight"] = sum(shapes.pop(f"attn_{part}.weight")[0] for part in "qkv"), width
    keys = {config.full_key("block_count"): layers + count, config.full_key("nextn_predict_layers"): count}
    for key, value in file.metadata.items():
        if key.startswith(config.architecture) and np.ndim(value) and "indexer" not in key:
            keys[key] = np.append(value[:layers], [0 if "compress" in key else value[layers - 1]] * count)
    tensors = {
        f"blk.{layers + head}.{name}": pending(_made_up(name + "'" * head, shape))
        for head in range(count)
        for name, shape in shapes.items()
    }
    rewrite(file, path, keys, tensors)
    return path


def _made_up(name, shape):
    normal = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape).astype(np.float32)
    return np.exp(normal / 4) if len(shape) == 1 else normal / np.float32(shape[-1] ** 0.5)


def _write_checkpoint(folder, shapes):
    tensors = {name: ("F32", shape, _made_up(name, shape).tobytes()) for name, shape in shapes.items()}
    write_safetensors(folder / "model.safetensors", tensors)


def _joining(prefix):
    return {f"{prefix}{name}.weight": [WIDTH] for name in ("enorm", "hnorm")} | {
        f"{prefix}eh_proj.weight": [WIDTH, 2 * WIDTH]
    }


def _copied(shapes, layer, prefix):
    return {
        prefix + match[1]: shape
        for name, shape in shapes.items()
        if (match := re.search(rf"layers\.{layer}\.(.*)", name))
    }


def _ling(folder):
    case = json.loads((GOLDEN.parent / "convert" / "bailing.json").read_text())
    (folder / "config.json").write_text(json.dumps(case["config"] | {"vocab_size": 320, "num_nextn_predict_layers": 1}))
    shapes = {name: [320 if size == 49152 else size for size in shape] for name, shape in case["checkpoint"].items()}
    head = _copied(shapes, 3, "model.layers.4.") | _joining("model.layers.4.")
    _write_checkpoint(folder, shapes | head | {"model.layers.4.final_layernorm.weight": [WIDTH]})


def _nemotron(folder):
    """Puzzle's first four layers are a plain Nemotron, with one size of expert."""
    config = json.loads((folder / "config.json").read_text())
    first = config.pop("block_configs")[1]
    (folder / "config.json").write_text(json.dumps(config | {key: first[key] for key in first if key != "block_type"}))
    kinds = config["layers_block_type"][:4]
    edit_json(folder / "config.json", layers_block_type=kinds, architectures=["NemotronHForCausalLM"])
    stored = read_safetensors(folder / "model.safetensors")
    shapes = {name: shape for name, (_, shape, _) in stored.items() if not re.search(r"mtp|layers\.[4-9]", name)}
    head = _copied(shapes, 3, "mtp.layers.0.") | _copied(shapes, 1, "mtp.layers.1.") | _joining("mtp.layers.0.")
    _write_checkpoint(folder, shapes | head | {"mtp.layers.1.final_layernorm.weight": [WIDTH]})


def _assistant(path):
    main, width = ModelFile(GOLDEN / "gemma4-moe" / "model.gguf"), 32
    changed = {"block_count": 2, "nextn_predict_layers": 2, "embedding_length": width, "embedding_length_out": WIDTH}
    changed |= {"attention.head_count_kv": [2, 1], "attention.sliding_window_pattern": [True, False]}
    keys = {key: value for key, value in main.metadata.typed.items() if "expert" not in key and "softcap" not in key}
    keys = {key.replace("gemma4.", "gemma4-assistant."): value for key, value in keys.items()}
    keys |= {f"gemma4-assistant.{key}": value for key, value in changed.items()}
    shapes = {"token_embd": (320, width), "output_norm": (width,), "rope_freqs": (16,)}
    shapes |= {"nextn.pre_projection": (width, 2 * WIDTH), "nextn.post_projection": (WIDTH, width)}
    for layer, head in enumerate((16, 32)):
        own = dict.fromkeys(("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"), (width,))
        own |= {"attn_q": (4 * head, width), "attn_output": (width, 4 * head), "attn_q_norm": (head,)}
        own |= {"ffn_gate": (96, width), "ffn_up": (96, width), "ffn_down": (width, 96), "layer_output_scale": (1,)}
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
    # Scores are not scaled, so the queries' norm is what keeps attention from magnifying every rounding.
    tensors = {
        f"{name}.weight": pending(_made_up(name, shape) / (4 if "q_norm" in name else 1))
        for name, shape in shapes.items()
    }
    write_gguf(path, keys | {"general.architecture": "gemma4-assistant"}, tensors)
    return path
