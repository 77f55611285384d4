"""transformers models whose experts run on our kernels."""

import copy
import tracemalloc

import numpy as np
import pytest
from command_line import output
from golden_checkpoints import edit_json, read_safetensors, unpack_checkpoint, write_safetensors
from golden_models import FAMILY_CASES, MOE_CASES, THRESHOLD, distance, expected, model_path, threshold

import pymoe
from pymoe.convert.conversion import convert
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import rewrite

torch = pytest.importorskip("torch", reason="torch is not installed")
transformers = pytest.importorskip("transformers", reason="transformers is not installed")
offload = pymoe.offload

#: With the reason that is given. MiMo's small config is in a form that only llama.cpp's converter reads.
NOT_IN_TRANSFORMERS = {
    "instella-moe": "would run it as DeepSeek-V3",
    "nemotron-puzzle": "lacks the model type",
    "bailingmoe2": "lacks the model type 'bailing_moe'",
    "mimo2": "cannot build MiMoV2FlashForCausalLM",
}
CASES = [case for case in MOE_CASES if case not in NOT_IN_TRANSFORMERS]
NEWER_CASES = [
    case
    for case in FAMILY_CASES
    if case not in NOT_IN_TRANSFORMERS and any("_exps." in name for name in ModelFile(model_path(case)).tensors)
]
EXACT = 1e-3


def tolerance(case):
    """MXFP4 experts meet int8 activations."""
    return threshold(case) if "mxfp4" in case else EXACT


def load(folder, *arguments, **named):
    return offload.from_pretrained(folder, *arguments, **{"dtype": torch.float32} | named)


def logits(model, case):
    with torch.no_grad():
        return model(torch.tensor(expected(case)["tokens"]).long()[None]).logits[0].float().numpy()


def stock(folder, **named):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **named)


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_s_experts_give_the_expected_logits(checkpoint, case):
    model, report = load(checkpoint(case), None, output_loading_info=True)
    assert distance(logits(model, case), expected(case)["logits"]) <= tolerance(case)
    assert type(model) is getattr(transformers, type(model).__name__)
    assert not report["missing_keys"]
    assert not any(".experts." in name for name in (*model.state_dict(), *report["unexpected_keys"]))


@pytest.mark.parametrize("case", CASES)
def test_a_gguf_s_experts_under_a_schedule(checkpoint, case):
    model = load(checkpoint(case), model_path(case), expected(case)["schedule"], rescale=False)
    assert distance(logits(model, case), expected(case)["schedule_logits"]) <= tolerance(case)


@pytest.mark.parametrize("case", NEWER_CASES)
def test_newer_families_give_the_expected_logits_and_follow_a_schedule(checkpoint, case, tmp_path):
    stored_rounding = THRESHOLD / 10  # these families' logits are stored with eleven bits
    assert distance(logits(load(checkpoint(case), "F32"), case), expected(case)["logits"]) <= EXACT + stored_rounding
    convert(checkpoint(case), path := tmp_path / "floats.gguf", "F32", threads=1)
    ours = pymoe.load(path, threads=1)
    mixtures = ours._engine().graph.mixtures
    counts = [1 if at in mixtures and mixtures[at].fixed is None else count for at, count in enumerate(ours.schedule)]
    schedule = ours._engine().rules.make(counts, True, expert_gain=1.2)
    found = logits(load(checkpoint(case), path, schedule), case)
    assert distance(found, ours.logits(expected(case)["tokens"], schedule)) <= THRESHOLD


def test_a_vision_tower_is_kept_where_the_checkpoint_has_one(checkpoint):
    model = load(checkpoint("qwen3vlmoe"))
    wanted = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint("qwen3vlmoe"), dtype=torch.float32)
    assert type(model) is type(wanted)
    assert all(map(torch.equal, model.model.visual.parameters(), wanted.model.visual.parameters()))
    assert load(checkpoint("mistral4")).model.vision_tower is None


def test_weights_that_transformers_would_make_up_are_refused(tmp_path):
    with pytest.raises(pymoe.ModelError, match=r"finds no weights for model\.layers\.0\.self_attn\.k_proj\.bias"):
        load(unpack_checkpoint("qwen3moe", tmp_path), attention_bias=True)


@pytest.fixture
def fp8(tmp_path):
    """A checkpoint in floats, and the same in FP8, where the last tile of each row and column is partial."""
    plain, packed = (unpack_checkpoint("qwen3moe", tmp_path / name) for name in ("plain", "packed"))
    floats, codes, random = read_safetensors(plain / "model.safetensors"), {}, np.random.default_rng(0)
    for name, (_, shape, _) in floats.items():
        if name.endswith("_proj.weight"):
            signs, factors = random.integers(0, 2, shape), random.uniform(0.05, 0.2, [-(-size // 40) for size in shape])
            values = (1 - 2 * signs) * np.kron(factors, np.ones((40, 40)))[: shape[0], : shape[1]]
            floats[name] = "F32", shape, values.astype("<f4").tobytes()
            codes[name] = "F8_E4M3", shape, (0x38 + 0x80 * signs).astype("u1").tobytes()  # 1 and -1
            codes[f"{name}_scale_inv"] = "F32", factors.shape, factors.astype("<f4").tobytes()
    write_safetensors(plain / "model.safetensors", floats)
    write_safetensors(packed / "model.safetensors", floats | codes)
    edit_json(packed / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [40, 40]})
    edit_json(packed / "generation_config.json", eos_token_id=[3, 4])
    return plain, packed


def test_an_fp8_checkpoint_gives_the_logits_of_its_values(fp8):
    model, report = load(fp8[1], "F32", output_loading_info=True)
    assert distance(logits(model, "qwen3moe"), logits(stock(fp8[0]), "qwen3moe")) <= EXACT
    assert not report["unexpected_keys"] and model.generation_config.eos_token_id == [3, 4]
    assert offload.from_pretrained(fp8[1]).dtype == torch.bfloat16


def test_transformers_fp8_layers_get_no_experts(fp8, monkeypatch):
    """As on a GPU that has FP8. Only transformers' look at the GPU is skipped."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    held = {}
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    monkeypatch.setattr(
        FineGrainedFP8HfQuantizer,
        "_process_model_after_weight_loading",
        lambda _, model: held.update(model.state_dict()),
    )
    load(fp8[1], quantization_config=transformers.FineGrainedFP8Config())
    assert held["model.layers.0.self_attn.q_proj.weight"].dtype == torch.float8_e4m3fn
    assert not any("experts" in name for name in held)


def test_the_schedule_in_a_gguf_is_the_default_as_in_the_engine(checkpoint, tmp_path):
    path, ids = tmp_path / "one.gguf", expected("qwen3moe")["tokens"]
    output("schedule", model_path("qwen3moe"), 1, "--expert-rescale", "-o", path)
    for counts in (None, "0-1:3"):
        found = logits(load(checkpoint("qwen3moe"), path, counts), "qwen3moe")
        assert distance(found, pymoe.load(path, counts, threads=1).logits(ids)) <= THRESHOLD
        assert distance(found, expected("qwen3moe")["logits"]) > THRESHOLD
    rewrite(ModelFile(model_path("qwen3moe")), path, {"qwen3moe.expert_used_count": 1})
    found = logits(load(checkpoint("qwen3moe"), path), "qwen3moe")
    assert distance(found, pymoe.load(path, threads=1).logits(ids)) <= THRESHOLD


# Against F32 experts, the rounding of MXFP4's activations moves picks across the floor.
@pytest.mark.parametrize("case", [case for case in CASES if "mxfp4" not in case])
def test_every_rule_of_a_schedule_file_acts_as_in_the_engine(checkpoint, case, tmp_path):
    ours, ids = pymoe.load(model_path(case), threads=1), expected(case)["tokens"]
    engine = ours._engine()
    first, *_, last = engine.graph.mixtures
    sizes = {first: [[expert % 3 / 2, 0] for expert in range(engine.graph.mixtures[first].experts)]}
    rules = {"expert_ban": {first: [1]}, "expert_force": {last: [2, 0]}, "expert_size": sizes, "spared_tokens": 2}
    schedule = engine.rules.make(expected(case)["schedule"], True, 0.12, 1.1, **rules)
    schedule.save(tmp_path / "tuned.json")
    found = logits(load(checkpoint(case), "F32", tmp_path / "tuned.json"), case)
    assert distance(found, ours.logits(ids, schedule)) <= THRESHOLD < distance(found, ours.logits(ids, list(schedule)))


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_spared_tokens_are_the_first_of_each_sequence_not_of_each_call(checkpoint):
    schedule = pymoe.Schedule([0] + [1] * (len(expected("mixtral")["schedule"]) - 1), spared=2)
    ids = [[5, 6, 7, 8], [9, 8, 7, 6]]
    model, ours = load(checkpoint("mixtral"), None, schedule), pymoe.load(model_path("mixtral"), schedule, threads=1)
    first = model(torch.tensor(ids)[:, :3])
    found = torch.cat([first.logits, model(torch.tensor(ids)[:, 3:], past_key_values=first.past_key_values).logits], 1)
    assert distance(found.detach().numpy(), np.stack([ours.logits(row) for row in ids])) <= THRESHOLD


@pytest.mark.parametrize("case", ["gemma4-moe", "llama4", "beam", "gpt-oss", "deepseek3"])
def test_layers_may_run_no_experts(checkpoint, case):
    wanted = pymoe.load(model_path(case), threads=1).logits(expected(case)["tokens"], 0)
    assert distance(logits(load(checkpoint(case), "BF16", 0), case), wanted) <= THRESHOLD


@pytest.mark.parametrize("case", [case for case in CASES if case not in ("llama4", "gpt-oss-mxfp4")])
def test_the_experts_implementation(checkpoint, case, monkeypatch):
    model, calls = stock(checkpoint(case), experts_implementation="pymoe"), []
    monkeypatch.setattr(offload.hook, "run_experts", lambda *a: calls.append(a) or offload.module.run_experts(*a))
    assert distance(logits(model, case), expected(case)["logits"]) <= EXACT
    assert len(calls) == len(expected(case)["experts"])


@pytest.mark.parametrize("case", ["gpt-oss", "qwen3moe"])
def test_the_experts_implementation_follows_changed_weights(checkpoint, case):
    model = stock(checkpoint(case), experts_implementation="pymoe")
    before = logits(model, case)
    with torch.no_grad():
        model.model.layers[0].mlp.experts.down_proj.mul_(-1)
    after = logits(model, case)
    model.set_experts_implementation("eager")
    assert distance(after, logits(model, case)) <= EXACT < distance(after, before)


def test_an_unknown_activation_is_refused(checkpoint):
    with pytest.raises(pymoe.ModelError, match="activation of Qwen3MoeExperts"):
        logits(stock(checkpoint("qwen3moe"), experts_implementation="pymoe", hidden_act="gelu"), "qwen3moe")


def test_ungated_latent_experts(tmp_path):
    shared = {"vocab_size": 64, "hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    config = transformers.NemotronHConfig(
        **shared,
        layers_block_type=["full_attention", "moe"],
        n_routed_experts=4,
        moe_intermediate_size=32,
        moe_shared_expert_intermediate_size=32,
        moe_latent_size=32,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    model, ids = transformers.NemotronHForCausalLM(config).eval(), torch.arange(9)[None]
    model.save_pretrained(tmp_path)
    wanted = model(ids).logits.detach().numpy()
    for ours in (load(tmp_path, None), stock(tmp_path, experts_implementation="pymoe")):
        assert distance(ours(ids).logits.detach().numpy(), wanted) <= EXACT


def test_generate_copy_and_other_arguments(checkpoint):
    folder, prompts = checkpoint("granitemoe"), torch.tensor([[5, 6, 7], [9, 8, 7]])
    model = load(folder, "BF16", attn_implementation="eager", use_cache=False)
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    wanted = stock(folder).generate(prompts, max_new_tokens=6, do_sample=False)
    assert torch.equal(copy.deepcopy(model).generate(prompts, max_new_tokens=6, do_sample=False), wanted)
    assert load(folder, dtype=torch.bfloat16)(prompts).logits.dtype == torch.bfloat16
    with pytest.raises(pymoe.PymoeError, match="would lack its experts"):
        model.save_pretrained(folder / "saved")


def test_quantised_experts_are_made_without_their_floats_in_memory(tmp_path, monkeypatch):
    config = transformers.Qwen3MoeConfig(
        vocab_size=64,
        hidden_size=256,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_experts=32,
        num_experts_per_tok=32,
        norm_topk_prob=True,
        moe_intermediate_size=96,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    whole, ids = transformers.Qwen3MoeForCausalLM(config).eval(), torch.arange(9)[None]
    whole.save_pretrained(tmp_path)
    weights, read, materialize = 3 * 32 * 256 * 96, [], transformers.core_model_loading.spawn_materialize
    monkeypatch.setattr(
        transformers.core_model_loading,
        "spawn_materialize",
        lambda pool, tensor, *a, **k: read.append(np.prod(tensor.get_shape())) or materialize(pool, tensor, *a, **k),
    )
    model = load(tmp_path, "Q4_K")
    assert sum(read) == whole.num_parameters() - weights

    source = offload.weights.CheckpointExperts(tmp_path)
    tracemalloc.start()
    source.converted("Q4_K", threads=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * weights / 8

    experts = model.model.layers[0].mlp.experts
    assert "Q4_K/Q5_0" in repr(experts) and experts.nbytes == weights // 3 * (2 * 4.5 + 5.5) / 8
    found, wanted = model(ids).logits.detach(), whole(ids).logits.detach()
    assert 0.001 < (found - wanted).norm() / wanted.norm() < 0.15


@pytest.mark.parametrize("case", NOT_IN_TRANSFORMERS)
def test_families_that_transformers_lacks_are_refused(checkpoint, case):
    with pytest.raises(pymoe.ModelError, match=f"transformers.* {NOT_IN_TRANSFORMERS[case]}"):
        load(checkpoint(case))


@pytest.mark.parametrize(
    ("case", "arguments", "message"),
    [
        ("llama", (), "no routed experts"),
        ("mixtral", ("Q3_X",), "expected one of .*Q4_K.*GGUF file"),
        ("mixtral", (4,), "cannot store experts as 4"),
        ("mixtral", ("absent.gguf",), "absent.gguf"),
        ("mixtral", (model_path("granitemoe"),), "routers differ in layer 0"),
        ("mixtral", ("Q4_K", 99), "cannot run 99 experts"),
    ],
)
def test_bad_arguments(checkpoint, case, arguments, message):
    with pytest.raises(pymoe.PymoeError, match=message):
        load(checkpoint(case), *arguments)


def test_files_that_do_not_fit(checkpoint, tmp_path):
    with pytest.raises(pymoe.ModelError, match="a GGUF file goes in `experts`"):
        load(model_path("mixtral"))
    rewrite(ModelFile(model_path("mixtral")), tmp_path / "cut.gguf", tensors={"blk.1.ffn_up_exps.weight": None})
    with pytest.raises(pymoe.ModelError, match=r"lacks the tensor blk\.1\.ffn_up_exps"):
        load(checkpoint("mixtral"), tmp_path / "cut.gguf")
    other = pymoe.load(model_path("beam"))._engine()
    other.file_schedule.save(tmp_path / "other.json")
    with pytest.raises(pymoe.ScheduleError, match="another model"):
        load(checkpoint("mixtral"), expert_layers=tmp_path / "other.json")
