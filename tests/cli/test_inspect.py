"""`pymoe inspect`, held to what the gguf package reads."""

import gguf
import pytest
from command_line import json_output, output
from golden_models import CASES, model_path

from pymoe.engine.program import Program


@pytest.mark.parametrize("case", CASES)
def test_facts_are_the_file_s_and_nothing_runs(case, monkeypatch):
    monkeypatch.delattr(Program, "run")
    reader, facts = gguf.GGUFReader(model_path(case)), json_output("inspect", model_path(case))
    assert facts["architecture"] == reader.fields["general.architecture"].contents()
    assert len(facts["schedule"]) == facts["block_count"]
    assert [tuple(tensor.values()) for tensor in facts["tensors"]] == [
        (tensor.name, tensor.tensor_type.name, tensor.shape[::-1].tolist(), tensor.n_bytes) for tensor in reader.tensors
    ]
    text = output("inspect", model_path(case), "--tensors")
    assert all(tensor.name in text for tensor in reader.tensors)
    assert ("trained with" in text) == (facts["expert_count"] > 0)


@pytest.mark.parametrize("case", ["mixtral", "granitemoe", "gpt-oss-mxfp4"])
@pytest.mark.parametrize("count", [0, 2, 8])
def test_bytes_per_token_follow_the_schedule(case, count, monkeypatch):
    tensors = gguf.GGUFReader(model_path(case)).tensors
    sizes = {tensor.name: tensor.n_bytes for tensor in tensors if len(tensor.shape) > 1 and "bias" not in tensor.name}
    experts = sum(size for name, size in sizes.items() if "_exps" in name)
    embedding = sizes["token_embd.weight"]
    others = sum(sizes.values()) - experts + embedding // 320 - embedding * ("output.weight" in sizes)
    facts = json_output("inspect", model_path(case), "-lec", count)
    assert facts["expert_bytes_per_token"] == experts * count // 8
    assert facts["bytes_per_token"] == others + experts * count // 8


def test_a_name_s_control_characters_are_shown_as_text():
    assert "a\\x1b[2J\\nb" in output("inspect", model_path("llama"), "--override-kv", "general.name=str:a\x1b[2J\nb")
