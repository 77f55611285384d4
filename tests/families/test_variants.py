"""Keys and tensors as other converters write them: each is read as its model means it, cannot matter, or is refused."""

from dataclasses import replace

import numpy as np
import pytest
from draft_heads import with_head
from golden_models import ALL_CASES, distance, model_path

import pymoe
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import rewrite
from pymoe.models import assemble, config_of

IDS = range(20, 60)
#: The keys of llama.cpp's converter that no family needs to read, by the reason.
INERT = {
    "the tensors' shapes say the same": """vocab_size feed_forward_length expert_feed_forward_length expert_shared_count
        expert_shared_feed_forward_length attention.q_lora_rank attention.key_length attention.value_length
        attention.value_length_swa embedding_length_per_layer_input embedding_length_out attention.head_count_kv""",
    "the tensors that a layer has say the same": """leading_dense_block_count hash_layer_count moe_every_n_layers
        interleave_moe_layer_step""",
    "only images need it": "rope.dimension_sections n_deepstack_layers ple.image_token_id",
    "it is read where there are several groups": "expert_group_used_count",
    "the engine reads it": "context_length",
}
#: Those of one architecture: of RoPE in layers that have none, and Nemotron's second copy of its epsilon.
UNUSED = {
    "beam": "rope.freq_base",
    "granitehybrid": "rope.freq_base rope.dimension_count",
    "nemotron_h_moe": "rope.freq_base rope.dimension_count rope.scaling.finetuned attention.layer_norm_epsilon",
}


def changed(case, folder, keys=None, rename=str, tensors=None, architecture=None):
    """A copy of a test model. `keys` lack their prefix, and None drops one."""
    file = ModelFile(model_path(case))
    old = file.metadata["general.architecture"]
    own = {
        key.removeprefix(f"{old}."): value for key, value in file.metadata.typed.items() if key.startswith(f"{old}.")
    }
    new = {f"{architecture or old}.{key}": value for key, value in (own | (keys or {})).items()}
    new = dict.fromkeys(f"{old}.{key}" for key in own) | new | {"general.architecture": architecture or old}
    renamed = dict.fromkeys(file.tensors) | {rename(name): tensor for name, tensor in file.tensors.items()}
    rewrite(file, folder / "m.gguf", new, renamed | (tensors or {}))
    return folder / "m.gguf"


def logits(path, **overrides):
    overrides = {f"{{arch}}.{key.replace('__', '.')}": value for key, value in overrides.items()}
    return pymoe.load(path, threads=1, override_kv=overrides).logits(IDS)


def renaming(**names):
    def rename(name):
        for ours, theirs in names.items():
            name = name.replace(f".{ours.replace('__', '.')}", f".{theirs}")
        return name

    return rename


@pytest.mark.parametrize("case", ALL_CASES)
def test_every_key_is_read_or_cannot_matter(case):
    file = ModelFile(model_path(case))
    assemble(file.metadata, file.tensors)
    asked, architecture = set(file.metadata.asked), file.metadata["general.architecture"]
    unread = {key.partition(".")[2] for key in file.metadata if key.startswith(f"{architecture}.") and key not in asked}
    assert unread <= {*" ".join(INERT.values()).split(), *UNUSED.get(architecture, "").split()}


@pytest.mark.parametrize("case", ALL_CASES)
def test_a_layer_s_tensor_that_nothing_reads_is_refused_by_name(case):
    file = ModelFile(model_path(case))
    extra = file.tensors["token_embd.weight"]
    with pytest.raises(pymoe.ModelError, match=r"has the tensor 'blk\.1\.novelty\.weight'"):
        name = "blk.1.novelty.weight"
        assemble(file.metadata, {**file.tensors, name: replace(extra, name=name)})


SAME = {
    "Unsloth's GLM-5.3-Flash": ("glm5-next", {"architecture": "glm5next"}),
    "Ollama's gpt-oss": (
        "gpt-oss",
        {
            "architecture": "gptoss",
            "keys": {"expert_feed_forward_length": None, "rope.scaling.type": None},
            "rename": renaming(attn_output="attn_out", post_attention_norm="ffn_norm", attn_sinks__weight="attn_sinks"),
        },
    ),
    "Ollama's Qwen3-Next": (
        "qwen3next",
        {
            "keys": {
                "attention.head_count_kv": [0, 2],
                "attention.recurrent_layers": None,
                "full_attention_interval": None,
            },
            "rename": renaming(ssm_dt__bias="ssm_dt"),
        },
    ),
    "Ollama's Gemma 4": ("gemma4-moe", {"rename": renaming(ffn_down_exps__scale="ffn_gate_inp.per_expert_scale")}),
    "Ollama's Nemotron": (
        "nemotron-puzzle",
        {
            "architecture": "nemotron_h_omni",
            "keys": {"moe_latent_size": None},
            "rename": renaming(ffn_latent_down="ffn_latent_in", ffn_latent_up="ffn_latent_out"),
        },
    ),
    "Ollama's GLM-4.7-Flash": (
        "glm-flash",
        {
            "architecture": "glm4moelite",
            "keys": {"attention.key_length": 20, "attention.value_length": 10}
            | {"attention.key_length_mla": 32, "attention.value_length_mla": 24},
        },
    ),
    "Ollama's Laguna": (
        "laguna",
        {
            "keys": {"rope.freq_base_swa": None, "rope.dimension_count_swa": None, "rope.scaling.attn_factor": 1.2}
            | {"rope.swa.freq_base": 100.0, "rope.swa.dimension_count": 16},
            "rename": renaming(attn_gate="attn_g"),
        },
    ),
    "Laguna's factor of 1": ("laguna", {"keys": {"rope.scaling.yarn_attn_factor": 1.0}}),
    "DeepSeek V4 with its head elsewhere": ("deepseek4", {"keys": {"nextn_predict_layers": 1}}),
}


@pytest.mark.parametrize("name", SAME)
def test_other_forms_give_the_same_bits(name, tmp_path):
    case, changes = SAME[name]
    assert np.array_equal(logits(changed(case, tmp_path, **changes)), logits(model_path(case)))


def test_deepseek4_s_draft_block_is_no_layer(tmp_path):
    path = with_head("deepseek4", tmp_path)[0]
    assert np.array_equal(logits(path), logits(tmp_path / "floats.gguf"))


def test_mistral4_scales_queries_past_its_original_context_without_being_told(tmp_path):
    path = changed("mistral4", tmp_path, {"rope.scaling.original_context_length": 16})
    found = logits(path)
    assert np.array_equal(found, logits(path, attention__temperature_scale=0.1, attention__temperature_length=16))
    unscaled = logits(path, attention__temperature_scale=0.0)
    assert np.array_equal(found[:16], unscaled[:16]) and distance(found, unscaled) > 0.05


def test_yarn_without_extrapolation_slows_every_pair():
    path = model_path("gpt-oss")
    found = logits(path, rope__scaling__yarn_ext_factor=0.0, rope__scaling__yarn_attn_factor=1.0)
    assert np.array_equal(found, logits(path, rope__scaling__type="linear"))


def test_early_deepseek_files_get_their_router_s_groups():
    sizes = {"block_count": 61, "embedding_length": 7168, "expert_count": 256, "vocab_size": 129280}
    for experts, groups in (256, 8), (384, 1):
        keys = {f"deepseek2.{key}": value for key, value in (sizes | {"expert_count": experts}).items()}
        assert config_of({"general.architecture": "deepseek2"} | keys, {}).integer("expert_group_count", 1) == groups


@pytest.mark.parametrize(
    ("keys", "rule"),
    [
        ({"general.architecture": "gptoss", "tokenizer.ggml.pre": "default"}, "gpt-4o"),
        ({"general.architecture": "llama", "llama.vocab_size": 128256}, "llama-bpe"),
        ({"general.architecture": "llama", "llama.vocab_size": 128256, "tokenizer.ggml.pre": "smollm"}, "smollm"),
    ],
)
def test_splitting_rules_that_files_leave_out(keys, rule):
    assert config_of(keys, {}).metadata["tokenizer.ggml.pre"] == rule
