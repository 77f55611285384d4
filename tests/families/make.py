"""Make small reference models: random weights, transformers' logits in float32, and llama.cpp's conversion.

    python tests/families/make.py path/to/llama.cpp qwen3next

To add a family, give it an entry in `cases.py`. It needs the extra `torch`, and what llama.cpp's converter needs.
"""

import copy
import hashlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "support"))
from cases import BASE, CASES, HEADS, LENGTHS, MISTRAL_PARAMETERS, PUBLISHED, SEEDS  # noqa: E402
from golden_checkpoints import unpack_checkpoint  # noqa: E402

V4_NAMES = {"model.": "", "embed_tokens": "embed", "hc_head.hc": "hc_head", "attn.norm": "attn.kv_norm"}
HY4_NAMES = {
    r"hc_pre\.(hc_\w+_layer)": r"\1.hc_pre",
    "hc_pre.hc_head": "hc_head",
    r"(?<!attn)\.linear_gate": ".gate_proj",
}
BAILING_NAMES = {
    "embed_tokens": "word_embeddings",
    "self_attn": "attention",
    "o_proj": "dense",
    "q_proj": "query_key_value",
}
BAILING_NAMES |= {"q_norm": "query_layernorm", "k_norm": "key_layernorm", "e_score_correction_bias": "expert_bias"}


FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]) / 16


def as_fp4(weight):
    """Codes and exponents, for a matrix that holds only the values of `FP4`."""
    codes = (weight[..., None] == FP4).byte().argmax(-1).byte()
    exponents = torch.full((len(weight), weight.shape[1] // 32), 123, dtype=torch.uint8)
    return (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8), exponents.view(torch.float8_e8m0fnu)


def as_published(case, folder, changes):
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    if case == "qwen3vlmoe":
        tensors |= {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
    if case == "bailingmoe2":  # transformers has no class for it, but GLM-4.5's computes the same
        for name in [name for name in tensors if "q_proj" in name]:
            tensors[name] = torch.cat([tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"])
        tensors = {
            ".".join(BAILING_NAMES.get(word, word) for word in name.split(".")): t for name, t in tensors.items()
        }
    if case == "kimi-linear":
        tensors = {name.replace("0.block_sparse_moe", "0.mlp"): tensor for name, tensor in tensors.items()}
    if case == "mistral4":
        config = {
            "architectures": ["Mistral3ForConditionalGeneration"],
            "model_type": "mistral3",
            "text_config": config,
        }
        del config["text_config"]["architectures"]
    if case == "mimo2":
        rope = config.pop("rope_parameters")
        config |= {
            "rope_theta": rope["full_attention"]["rope_theta"],
            "swa_rope_theta": rope["sliding_attention"]["rope_theta"],
        }
        config["rope_parameters"] = rope["full_attention"]
        config["hybrid_layer_pattern"] = [int(kind == "sliding_attention") for kind in config.pop("layer_types")]
    if case == "step35":
        tensors = {name: tensor for name, tensor in tensors.items() if "vision" not in name and "vit_" not in name}
        config = config["text_config"] | {"architectures": ["Step3p5ForCausalLM"]}
    if case == "deepseek4":
        for saved, published in V4_NAMES.items():
            tensors = {name.replace(saved, published): tensor for name, tensor in tensors.items()}
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name], tensors[name.replace("weight", "scale")] = as_fp4(tensors[name])
    if case == "hy_v4":
        for saved, published in HY4_NAMES.items():
            tensors = {re.sub(saved, published, name): tensor for name, tensor in tensors.items()}
    if case == "minimax-m3":
        text = config["text_config"]
        for key in [key for key in text if key.startswith("index_") or key.endswith("layer_types")]:
            del text[key]
    if case in ("step35", "deepseek4"):
        for key in ("rope_parameters", "per_layer_config", "partial_rotary_factor"):
            config.get("text_config", config).pop(key, None)
    stated = {key: changes.get(key, value) for key, value in PUBLISHED.get(case, {}).items()}
    config.get("text_config", config).update(stated)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def random_model(name, settings, seed=0):
    kind, settings = getattr(transformers, name), copy.deepcopy(settings)
    if "Conditional" in name:
        vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
        vision |= {"deepstack_visual_indexes": [], "patch_size": 2, "num_position_embeddings": 4}
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 8, "projection_intermediate_size": 8}
        vision |= {"hidden_size": 16, "head_dim": 16} if name.startswith(("MiniMax", "Mistral")) else {}
        config = kind.config_class(text_config=BASE | settings, vision_config=vision)
    else:
        config = kind.config_class(**BASE | settings)
    torch.manual_seed(seed)
    return randomized(kind(config).eval(), name)


def randomized(model, name):
    for key, tensor in model.state_dict().items():
        if "tid2eid" in key:
            tensor.copy_(torch.rand(len(tensor), 6).argsort()[:, :2])
        elif "DeepseekV4" in name and ".experts." in key:
            tensor.copy_(FP4[torch.randint(16, tensor.shape)])
        elif tensor.is_floating_point():
            noise = torch.randn(tensor.shape)
            spread = 1 if "embed" in key else tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0.2
            spread *= (
                5 if "MiniMaxM3" in name and "gate_up" in key else 0.05 if "MiniMaxM3" in name and "down" in key else 1
            )
            tensor.copy_((noise * spread + (tensor if tensor.ndim == 1 and "norm" in key else 0)).bfloat16())
    return model


def add_head(case, settings, model, tokens, states, folder):
    """Put a draft head in the saved checkpoint, and return its logits. Each token meets the state of the one before."""
    name, (changes, block, parts) = CASES[case][0], HEADS[case]
    one = random_model(
        name.replace("ConditionalGeneration", "CausalLM"), settings | changes | {"num_hidden_layers": 1}, 1
    )
    one.config.num_mtp_layers = 1
    for key in ("layer_types", "mlp_layer_types"):
        setattr(one.config, f"mtp_{key}", getattr(one.config, key, None))
    head = MtpModel(one, 1).eval()
    randomized(head.layers, name)[0].mtp_block = one.model.layers[0]
    head.tie_with_main_model(model)
    states = torch.cat([torch.zeros_like(states[:, :1]), states[:, :-1]], 1)
    positions = torch.arange(tokens.shape[1]).view((1, 1, -1) if "Qwen4" in name else (1, -1))
    logits = model.lm_head(head.forward_layer(0, states, positions, None, input_ids=tokens))[0].numpy()

    one.bfloat16().save_pretrained(own := folder.with_name("head"))
    tensors = load_file(folder / "model.safetensors")
    for key, tensor in load_file(own / "model.safetensors").items():
        tensors |= {block + key.partition("layers.0.")[2]: tensor} if "layers.0." in key else {}
    for key, tensor in head.layers[0].state_dict().items():
        part, _, rest = key.partition(".")
        tensors |= {f"{parts[part]}.{rest}": tensor.bfloat16()} if part != "mtp_block" else {}
    save_file(tensors, folder / "model.safetensors")
    return logits


def for_the_converter(case, folder):
    """A copy in the form that llama.cpp's converter takes, and the flags that it needs for that."""
    other = Path(shutil.copytree(folder, folder.with_name("copy") / case))
    if case == "qwen4moe":  # it knows the family only by the class of its preview
        config = (other / "config.json").read_text().replace("Qwen4Moe", "Qwen4Exp").replace("qwen4_moe", "qwen4_exp")
        (other / "config.json").write_text(config)
    if case == "mistral-large4":
        (other / "model.safetensors").rename(other / "consolidated.safetensors")
        (other / "params.json").write_text(json.dumps(MISTRAL_PARAMETERS))
        return other, ["--mistral-format"]
    return other, ["--no-mtp"] * (case in ("qwen35", "qwen3next", "qwen4exp"))


def convert(llama_cpp, folder, flags, out):
    """The converter knows tokenizers by their hashes, so it is told what this tiny one is."""
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    import conversion.base
    import conversion.mistral4
    import convert_hf_to_gguf

    write = conversion.base.ModelBase.write
    # For these it needs config.json as it is published, and falls back to that if transformers fails to read it.
    reader = None if folder.name in ("step35", "qwen4exp", "qwen4moe") else transformers.AutoConfig

    def with_our_vocabulary(self):
        self.get_vocab_base_pre, self.set_vocab = lambda _: "qwen2", self._set_vocab_gpt2
        write(self)

    sys.argv = ["convert", str(folder), "--outfile", str(out), "--outtype", "bf16", "--no-lazy", *flags]
    convert_hf_to_gguf._mistral_common_installed = conversion.base._mistral_common_installed = True  # for vocabularies
    with patch("conversion.base.ModelBase.write", with_our_vocabulary), patch("conversion.base.AutoConfig", reader):
        convert_hf_to_gguf.main()


def pack(folder, out):
    """In the form that `unpack_checkpoint` reads."""
    weights, pool = (folder / "model.safetensors").read_bytes(), (out / "model.gguf").read_bytes()
    start = 8 + int.from_bytes(weights[:8], "little")
    entries = [entry for entry in json.loads(weights[8:start]).values() if "data_offsets" in entry]
    parts = [weights[start + first : start + end] for first, end in sorted(entry["data_offsets"] for entry in entries)]
    size, runs = len(pool), []
    for part in [weights[:start], *parts]:
        pool += b"" if part in pool else part
        runs.append((pool.index(part), pool.index(part) + len(part)))
    files = {name: (folder / name).read_bytes() for name in ("config.json", "tokenizer.json", "tokenizer_config.json")}
    files |= {"extra": pool[size:], "sha256": hashlib.sha256(weights).digest()}
    np.savez_compressed(out / "checkpoint.npz", runs=runs, **{k: np.frombuffer(v, np.uint8) for k, v in files.items()})


def write_checkpoint(case, folder, changes=None, length=None, published=True):
    """Save a random model as it would be published. Returns some tokens, their logits and those of its draft head.

    If not `published`, it stays as transformers saves it.
    """
    name, settings = CASES[case][0], CASES[case][1] | (changes or {})
    model, states = random_model(name, settings), []
    tokens = np.random.default_rng(SEEDS.get(case, 0)).integers(20, 300, length or LENGTHS.get(case, 48))
    batch, expected = torch.tensor(tokens)[None], {"tokens": tokens}
    if case in HEADS:
        decoder = model.get_decoder()
        last = decoder.layers[-1] if hasattr(decoder, "hyper_connection_mixer") else decoder.norm
        last.register_forward_hook(lambda module, inputs, output: states.append(output))
    with torch.no_grad():
        expected["logits"] = model(batch).logits[0].numpy()
        copy.deepcopy(model).bfloat16().save_pretrained(folder)
        if case in HEADS:
            expected["head_logits"] = add_head(case, settings, model, batch, states[0], folder)
    if published:
        as_published(case, folder, changes or {})
    for file in unpack_checkpoint("qwen3moe", folder.with_name("other")).glob("tokenizer*"):
        shutil.copy(file, folder)
    return expected


def make(llama_cpp, case):
    (out := HERE / case).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        expected = write_checkpoint(case, folder := Path(scratch, case))
        if case == "qwen4":  # llama.cpp has no dense Qwen4
            command = ["-m", "pymoe", "convert", folder, "-o", out / "model.gguf", "--type", "BF16"]
            subprocess.run([sys.executable, *command], check=True)
        else:
            convert(llama_cpp, *for_the_converter(case, folder), out / "model.gguf")
        pack(folder, out)
    # Eleven bits compress to half the size, and move a logit by a tenth of the tests' threshold at most.
    rounded = {key: each.astype(np.float16).astype(np.float32) for key, each in expected.items() if "logits" in key}
    np.savez_compressed(out / "expected.npz", **expected | rounded)


if __name__ == "__main__":
    llama_cpp, *cases = sys.argv[1:]
    for case in cases or CASES:
        make(llama_cpp, case)
