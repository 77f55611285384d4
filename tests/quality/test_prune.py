"""`pymoe prune`: a pruned file is the whole one with the dropped experts banned."""

import json
from dataclasses import replace

import numpy as np
import pytest
from golden_models import MOE_CASES, expected, model_path

import pymoe
from pymoe.cli.main import main
from pymoe.files.formats import format_named
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import PendingTensor, rewrite
from pymoe.models import ARCHITECTURES
from pymoe.ops import dequantize
from pymoe.quality.prune import importance

TEXT = "The quick brown fox, 12 + 30 = 42; zoë jumps over {lazy} dogs.\n" * 3


def command(source, out, keep, text=TEXT):
    return ["prune", str(source), "-p", text, "--keep", str(keep), "-o", str(out), "-c", "32", "-t", "1", "--json"]


def assert_prunes_as_banning(source, tmp_path, capsys):
    whole, ids = pymoe.load(source, threads=1), np.arange(5, 45)
    mixture = next(iter(whole._engine().graph.mixtures.values()))
    keep = mixture.experts - max(mixture.route.options["groups"], 2)
    assert main(command(source, tmp_path / "pruned.gguf", keep)) == 0
    result = json.loads(capsys.readouterr().out)
    pruned = pymoe.load(tmp_path / "pruned.gguf", threads=1)
    assert {m.experts for m in pruned._engine().graph.mixtures.values()} == {keep}
    banned = whole.make_schedule(ban={int(layer): experts for layer, experts in result["dropped"].items()})
    assert np.array_equal(pruned.logits(ids), whole.logits(ids, banned))
    assert not np.array_equal(pruned.logits(ids), whole.logits(ids))
    return result, keep


def changed(case, tmp_path, tensors=lambda file: {}, metadata=None):
    file = ModelFile(model_path(case))
    rewrite(file, tmp_path / "changed.gguf", metadata, tensors(file))
    return tmp_path / "changed.gguf"


def stored(array, type="F32"):
    return PendingTensor(format_named(type), array.shape, lambda: [array])


@pytest.mark.parametrize("case", MOE_CASES)
def test_logits_equal_those_with_the_dropped_experts_banned(case, tmp_path, capsys):
    result, _ = assert_prunes_as_banning(model_path(case), tmp_path, capsys)
    assert result["bytes"] < model_path(case).stat().st_size
    for layer, mixture in pymoe.load(model_path(case))._engine().graph.mixtures.items():
        groups, worth = mixture.route.options["groups"], np.array(result["importance"][str(layer)])
        kept, dropped = (worth[result[part][str(layer)]].reshape(groups, -1) for part in ("kept", "dropped"))
        assert np.all(kept.min(axis=1) >= dropped.max(axis=1))


def test_experts_stored_as_a_tensor_each(tmp_path, capsys):
    def apart(file):
        stacks = {name: tensor for name, tensor in file.tensors.items() if "_exps" in name}
        return dict.fromkeys(stacks) | {
            name.replace("_exps", f".{expert}"): replace(tensor, shape=tensor.shape[1:], data=data)
            for name, tensor in stacks.items()
            for expert, data in enumerate(tensor.data)
        }

    assert_prunes_as_banning(changed("mixtral", tmp_path, apart), tmp_path, capsys)


def test_scales_for_each_expert_and_for_all(tmp_path, capsys):
    def scales(file):
        each = np.linspace(0.5, 2, file.metadata["qwen3moe.expert_count"], dtype=np.float32)
        return {"blk.0.ffn_up_exps.scale": stored(each), "blk.0.ffn_down_exps.scale": stored(each[:1])}

    assert_prunes_as_banning(changed("qwen3moe", tmp_path, scales), tmp_path, capsys)


def test_draft_blocks_shrink_too(tmp_path, capsys):
    metadata = ModelFile(model_path("glm4moe")).metadata
    draft = metadata["glm4moe.block_count"] - metadata["glm4moe.nextn_predict_layers"]
    _, keep = assert_prunes_as_banning(model_path("glm4moe"), tmp_path, capsys)
    tensors = ModelFile(tmp_path / "pruned.gguf").tensors
    names = ("ffn_up_exps.weight", "ffn_gate_inp.weight", "exp_probs_b.bias")
    assert {tensors[f"blk.{draft}.{name}"].shape[0] for name in names} == {keep}


def test_importance_is_weight_times_output_norm():
    model, ids = pymoe.load(model_path("qwen3moe"), threads=1), expected("qwen3moe")["tokens"].tolist()
    schedule, tensors = model.make_schedule(floor=0.25), model._engine().file.tensors
    stacks = (tensors[f"blk.1.ffn_{part}_exps.weight"] for part in ("gate", "up", "down"))
    gate, up, down = (dequantize(tensor.data, tensor.format.id) for tensor in stacks)
    trace, wanted = model.trace(ids, schedule), np.zeros(len(up))
    assert trace.experts[1].min() == -1
    for token, x in enumerate(model.tap(ids, "blk.1.routed_input", schedule)["blk.1.routed_input"]):
        for e, weight in zip(trace.experts[1][token], trace.weights[1][token], strict=True):
            wanted[e] += weight * np.linalg.norm(down[e] @ (gate[e] @ x / (1 + np.exp(-gate[e] @ x)) * (up[e] @ x)))
    np.testing.assert_allclose(importance(model._engine().runner, [ids, ids], schedule)[1], 2 * wanted, rtol=1e-4)


def test_a_memory_budget_does_not_change_the_ranking(tmp_path, capsys):
    results = []
    for budget in ("off", "1G"):
        assert main([*command(model_path("qwen3moe"), tmp_path / "out.gguf", 6), "--memory-budget", budget]) == 0
        results.append(capsys.readouterr().out)
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("case", "keep", "text", "message"),
    [
        ("llama", 2, TEXT, "no experts"),
        ("mixtral", 0, TEXT, "at least 1"),
        ("mixtral", 999, TEXT, "fewer than the model's"),
        ("mixtral", 1, TEXT, "layer 0 runs"),
        ("deepseek3", 7, TEXT, "expected a multiple of"),
        ("mixtral", 4, "short", "too short"),
    ],
)
def test_what_cannot_be_pruned(case, keep, text, message, tmp_path, capsys):
    assert main(command(model_path(case), tmp_path / "out.gguf", keep, text)) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_table_of_experts_or_an_odd_tensor_is_refused(tmp_path, capsys):
    model = pymoe.load(model_path("mixtral"))
    table = np.tile(np.arange(model.schedule[0], dtype=np.int32), (model.vocab_size, 1))
    for tensors, message in [
        ({"blk.0.ffn_gate_tid2eid.weight": stored(table, "I32")}, "table of token ids"),
        ({"blk.0.ffn_up_exps.extra": stored(np.ones(7, np.float32))}, "ffn_up_exps.extra"),
    ]:
        source = changed("mixtral", tmp_path, lambda _, tensors=tensors: tensors)
        assert main(command(source, tmp_path / "out.gguf", 4)) == 1
        assert message in capsys.readouterr().err and not (tmp_path / "out.gguf").exists()


def test_maverick_s_count_is_kept_for_maverick(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "llama4", replace(ARCHITECTURES["llama4"], telling_expert_count=6))
    assert main(command(model_path("llama4"), tmp_path / "out.gguf", 4)) == 1
    assert "from or to 6 experts" in capsys.readouterr().err
