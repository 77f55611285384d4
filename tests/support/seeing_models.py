"""Small checkpoints with vision encoders: a reference model's text weights, and an encoder made from a seed.

`tests/vision/make_references.py` stores each encoder's shapes, and what transformers computes for `conversation()`.
"""

import base64
import io
import json
import zlib
from functools import cache
from pathlib import Path

import numpy as np
from golden_checkpoints import edit_json, read_safetensors, unpack_checkpoint, write_safetensors
from PIL import Image

STORED = Path(__file__).parents[1] / "vision" / "references"
#: The tokens that follow the prompt, so that positions after an image count too.
REPLY = [40, 41, 77, 130, 45, 200]
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "patch_size": 4}
_LAYERS = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2}
_GEMMA = _LAYERS | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64}
_QWEN = _SIZES | {"depth": 2, "num_heads": 2, "num_position_embeddings": 36}
_QWEN_PIXELS = {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 1024, "longest_edge": 2560}}
_QWEN_PIXELS |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_LLAMA = {"image_size": 16, "vision_output_dim": 48, "projector_input_dim": 48, "projector_output_dim": 48}
_GEMMA_PIXELS = {"patch_size": 4, "max_soft_tokens": 70}
#: By case: the text model, the kind of encoder, its `vision_config`, and its image processor's settings.
CASES = {
    "gemma4": ("gemma4-moe", "gemma4", _GEMMA | {"standardize": True}, _GEMMA_PIXELS),
    "gemma4-small": ("gemma4-dense", "gemma4", _GEMMA | {"use_clipped_linears": True}, _GEMMA_PIXELS),
    "llama4": (
        "llama4",
        "llama4",
        _LAYERS | _LLAMA | {"intermediate_size": 128},
        {"size": {"height": 16, "width": 16}},
    ),
    "qwen3-vl": ("qwen3vlmoe", "qwen", _QWEN | {"deepstack_visual_indexes": [0, 1]}, _QWEN_PIXELS),
    "qwen3.5": ("qwen35moe", "qwen", _QWEN, _QWEN_PIXELS),
    "qwen4": ("qwen4moe", "qwen", _QWEN, _QWEN_PIXELS),
    "smolvlm": (
        "llama",
        "smolvlm",
        _LAYERS | {"image_size": 16},
        {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
    ),
}
#: By the kind of encoder: its control tokens, each with the key of the config that has its id, if one does.
TOKENS = {
    "gemma4": {"<|image|>": "image_token_id", "<|image>": "boi_token_id", "<image|>": "eoi_token_id"},
    "llama4": {"<|patch|>": "image_token_index"}
    | dict.fromkeys(
        f"<|{name}|>" for name in ("image", "image_start", "image_end", "tile_x_separator", "tile_y_separator")
    ),
    "qwen": {
        "<|image_pad|>": "image_token_id",
        "<|vision_start|>": "vision_start_token_id",
        "<|vision_end|>": "vision_end_token_id",
    },
    "smolvlm": {"<image>": "image_token_id", "<fake_token_around_image>": None, "<global-img>": None},
}
_MARKERS = {"qwen": "<|vision_start|><|image_pad|><|vision_end|>", "smolvlm": "<image>"}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %};{% endfor %}assistant:"
)


def picture(width, height, seed=0):
    """Smooth colours, with some edges."""
    coarse = np.random.RandomState(seed).randint(256, size=(4, 5, 3)).astype(np.uint8)
    pixels = np.array(Image.fromarray(coarse).resize((width, height), Image.BILINEAR))
    pixels[height // 3 : height // 2, width // 4 :] //= 3
    return Image.fromarray(pixels)


def data_url(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return f"data:image/{format.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def asking(*parts):
    """A conversation of one message. A part is text, a data URL or a Pillow image."""
    urls = [part if isinstance(part, str) else data_url(part) for part in parts]
    content = [
        {"type": "image_url", "image_url": {"url": each}}
        if each.startswith("data:")
        else {"type": "text", "text": each}
        for each in urls
    ]
    return [{"role": "user", "content": content}]


def parts():
    return ["Compare this", picture(61, 37), "with that", picture(26, 45, seed=1), "and say why."]


@cache
def reference(case):
    with np.load(STORED / f"{case}.npz") as arrays:
        return dict(arrays)


def write_checkpoint(case, folder, shapes=None):
    """`shapes` are those of the encoder's tensors, which are otherwise the stored ones."""
    text, kind, vision, pixels = CASES[case]
    config = json.loads((unpack_checkpoint(text, folder) / "config.json").read_text())
    tensors = read_safetensors(folder / "model.safetensors")
    if kind == "smolvlm":
        config = {
            "architectures": ["Idefics3ForConditionalGeneration"],
            "model_type": "idefics3",
            "text_config": config,
        }
        config |= {"scale_factor": 2, "tie_word_embeddings": "lm_head.weight" not in tensors, "pad_token_id": 0}
        tensors = {name.replace("model.", "model.text_model.", 1): tensor for name, tensor in tensors.items()}
    vision = vision | ({"out_hidden_size": config["text_config"]["hidden_size"]} if kind == "qwen" else {})
    ids = _add_controls(folder / "tokenizer.json", TOKENS[kind])
    config |= {key: ids[token] for token, key in TOKENS[kind].items() if key} | {"vision_config": vision}
    (folder / "config.json").write_text(json.dumps(config))
    edit_json(folder / "preprocessor_config.json", **pixels)
    (folder / "chat_template.jinja").write_text(
        "<bos>" * (kind == "gemma4") + _TEMPLATE.replace("MARKER", _MARKERS.get(kind, "<|image|>"))
    )
    shapes = json.loads(str(reference(case)["shapes"])) if shapes is None else shapes
    tensors = {name: tensor for name, tensor in tensors.items() if "visual" not in name}
    tensors |= {name: ("F32", shape, _made_up(name, shape).astype("<f4").tobytes()) for name, shape in shapes.items()}
    write_safetensors(folder / "model.safetensors", tensors)
    return folder


def _add_controls(path, controls):
    """They take the ids of the last merged tokens."""
    tokenizer = json.loads(path.read_text("utf-8"))
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    gone = sorted(vocabulary, key=vocabulary.get)[-len(controls) :]
    ids = dict(zip(controls, map(vocabulary.pop, gone), strict=True))
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]
    tokenizer["model"] |= {"vocab": vocabulary | ids, "merges": [p for p in pairs if not {*p, "".join(p)} & {*gone}]}
    tokenizer["added_tokens"] += [
        tokenizer["added_tokens"][0] | {"id": id, "content": text} for text, id in ids.items()
    ]
    path.write_text(json.dumps(tokenizer))
    return ids


def _made_up(name, shape):
    normal = np.asarray(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape))
    if name.endswith(("_min", "_max")):
        return (1.5 + abs(normal) / 2) * (1 if name.endswith("_max") else -1)
    if len(shape) == 1:
        return normal / 4 + name.endswith(("weight", "scale"))
    return normal / (2 if "pos" in name and "embed" in name else np.prod(shape[1:]) ** 0.5)
