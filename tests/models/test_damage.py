"""A damaged model is refused in one line or runs; it never crashes, warns or hangs."""

import os
import random
import warnings

import numpy as np
import pytest
from golden_models import CASES, SPARSE, model_path
from small_models import MODELS, pending

import pymoe
from pymoe.engine.step import Taps
from pymoe.errors import ModelError
from pymoe.files.formats import FORMATS
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import rewrite

IDS = [1, 5, 9, 2, 7]
VALUES = [None, 0, 1, 2, 3, 33, 255, 4096, 1 << 16, 1 << 20, (1 << 31) - 1, 1 << 40, -1, True, "", "yarn", "linear"]
VALUES += [0.0, 1.0, -1.0, 1e-40, 2e-9, 3e38, -3e38, np.float64(1e300), np.nan, np.inf, [], ["a"], [[1], [2]], [0.5]]
# Keys that only some files have.
KEYS = """
    attention.key_length attention.value_length attention.sliding_window attention.sliding_window_pattern
    attention.temperature_scale attention.temperature_length attention.shared_kv_layers attention.rope_pattern
    rope.dimension_count rope.scaling.type rope.scaling.factor rope.scaling.yarn_beta_fast rope.scaling.attn_factor
    rope.scaling.original_context_length rope.scaling.yarn_log_multiplier expert_group_count expert_group_used_count
    expert_gating_func nextn_predict_layers final_logit_softcapping attention.scale
"""


def damage_keys(file, dice, path):
    prefix, changes = file.metadata["general.architecture"], {}
    for _ in range(dice.choice([1, 1, 2, 3])):
        key = dice.choice([*file.metadata] * 2 + [f"{prefix}.{key}" for key in KEYS.split()])
        value, old = dice.choice(VALUES), file.metadata.get(key)
        if isinstance(old, int) and dice.random() < 0.4:
            value = dice.choice([old - 1, old + 1, old // 2, old * 2])
        if isinstance(value, int) and dice.random() < 0.3:
            entries = old.tolist() if isinstance(old, np.ndarray) else [old if isinstance(old, int) else 1] * 4
            entries[dice.randrange(len(entries))] = value
            value = entries
        changes[key] = value
    rewrite(file, path, changes)


def damage_tensor(file, dice, path):
    """Drop one, give it another shape, type or content, or add one that goes with it."""
    name, tensor = dice.choice(list(file.tensors.items()))
    shape, format = list(tensor.shape), dice.choice([tensor.format] * 40 + list(FORMATS.values()))
    axis = dice.randrange(len(shape))
    shape[axis] = dice.choice([shape[axis]] * 4 + [1, shape[axis] + 1, shape[axis] * 2, -(-shape[axis] // 2)])
    shape = dice.choice([shape] * 4 + [shape[::-1], [1, *shape][-4:], [2, *shape][-4:], shape[:-1] or [1], shape[:1]])
    name = dice.choice([name] * 6 + [name.replace(".weight", suffix) for suffix in (".bias", ".scale")])
    size = (*shape[:-1], -(-shape[-1] // format.block) * format.block_bytes)
    noise = np.random.default_rng(dice.randrange(99)).integers(256, size=size, dtype=np.uint8)
    data = dice.choice([noise, noise & 0x3B, noise & 0, noise | 0xFF, noise & 0 | 0x7F])
    rewrite(file, path, tensors={name: pending(data, format.name) if dice.random() < 0.9 else None})


def damage_header(file, dice, path):
    content = bytearray(file.path.read_bytes())
    for _ in range(dice.choice([1, 1, 2, 4])):
        at = dice.randrange(min(tensor.offset for tensor in file.tensors.values()))
        content[at] = dice.choice([0, 1, 0x7F, 0xFF, content[at] ^ 1 << dice.randrange(8)])
    path.write_bytes(content)


def is_refused(path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        warnings.simplefilter("ignore", UserWarning)  # an unknown pre-tokenizer
        try:
            with pymoe.load(path, threads=1) as model:
                model.logits(IDS)
                if "tokenizer.ggml.model" in model._engine().metadata:
                    model.generate("Hi é", 2, seed=0)
        except pymoe.PymoeError as error:
            assert "\n" not in str(error) and len(str(error)) < 500
            return True
    return False


@pytest.mark.parametrize("damage", [damage_keys, damage_tensor, damage_header])
def test_random_damage(damage, tmp_path):
    """Set PYMOE_FUZZ_SEEDS to try more."""
    paths = [model_path(case) for case in CASES + SPARSE] + [MODELS["bailingmoe3"].write(tmp_path / "bailing.gguf")]
    files, refused = [ModelFile(path) for path in paths], []
    for seed in range(int(os.environ.get("PYMOE_FUZZ_SEEDS", 60))):
        print("seed", seed)
        damage(files[seed % len(files)], random.Random(seed), tmp_path / "m.gguf")
        refused.append(is_refused(tmp_path / "m.gguf"))
    assert any(refused) and not all(refused)


def with_tensor(name, tensor, change, tmp_path):
    small = MODELS[name].but(optional="ffn_gate_inp.bias")
    file = ModelFile(small.write(tmp_path / "m.gguf"))
    rewrite(file, file.path, tensors={tensor: pending(change(small.values[tensor]).astype(np.float32))})
    return pymoe.load(file.path)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["olmoe", "beam"])
def test_a_router_that_is_not_finite_names_its_layer(isa, name, value, tmp_path):
    model = with_tensor(name, "blk.1.ffn_gate_inp.bias", lambda b: np.where(np.arange(12) == 4, value, b), tmp_path)
    session = model.session()
    with pytest.raises(ModelError, match="router of layer 1"):
        session.eval(IDS)
    assert len(session) == 0
    assert np.isfinite(model.logits(IDS, "1:0")).all()


@pytest.mark.parametrize("rescale", [False, True])
@pytest.mark.parametrize("logit", [-50, -100, -1e30])
@pytest.mark.parametrize("name", ["beam", "scout"])
def test_scores_that_sum_to_zero_give_finite_weights(isa, name, logit, rescale, tmp_path):
    model = with_tensor(name, "blk.1.ffn_gate_inp.bias", lambda bias: bias + logit, tmp_path)
    runner, taps = model._engine().runner, Taps(routing=True)
    logits = runner.evaluate(runner.context(model.make_schedule(2, rescale=rescale)), IDS, taps=taps)
    assert np.isfinite(logits).all() and np.isfinite(taps.weights[1]).all()
    assert logit == -50 or np.max(taps.weights[1]) < 1e-10


@pytest.mark.parametrize(
    ("keys", "tensors", "mention"),
    [
        ({}, {"blk.1.attn_output.weight": None}, r"lacks the tensor blk\.1\.attn_output"),
        ({}, {"blk.2.ffn_down_exps.weight": (11, 45, 19)}, r"ffn_down_exps.* \(11, 45, 19\).* \(12, 45, 19\)"),
        ({}, {"blk.0.attn_norm.weight": (44,)}, "attn_norm.* 45 values"),
        ({"qwen3moe.attention.layer_norm_rms_epsilon": None}, {}, "epsilon"),
        ({"qwen3moe.expert_used_count": 13}, {}, "expert_used_count is 13"),
        ({"qwen3moe.expert_used_count": [3, 3]}, {}, "expert_used_count has 2 entries"),
        ({"qwen3moe.attention.head_count_kv": 4}, {}, "head_count_kv is 4"),
        ({"prism.hadamard.size": 64}, {}, "hadamard"),
    ],
)
def test_wrong_contents_are_named(keys, tensors, mention, tmp_path):
    file = ModelFile(MODELS["qwen3moe"].write(tmp_path / "m.gguf"))
    rewrite(
        file, file.path, keys, {name: shape and pending(np.ones(shape, np.float32)) for name, shape in tensors.items()}
    )
    with pytest.raises(ModelError, match=mention):
        pymoe.load(file.path)
