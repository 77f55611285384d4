"""`pymoe inspect`, held to what the gguf package reads."""

import math
from functools import cache

import gguf
import pytest
from command_line import json_output, output
from golden_models import ALL_CASES, model_path

from pymoe.benchmark import forecast
from pymoe.engine.program import Program


@pytest.mark.parametrize("case", ALL_CASES)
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


@pytest.fixture
def estimate(monkeypatch):
    """On a made-up machine, where each thread multiplies 1e9 weights a second for one token, and 8e9 for many."""
    monkeypatch.setattr(
        forecast, "_seconds_per_product", lambda format, tokens, machine: 1e-9 / machine.threads / min(tokens, 8)
    )
    return lambda case, *flags: json_output("inspect", model_path(case), "--estimate", *flags)["quantizations"][0]


@pytest.mark.parametrize("case", ALL_CASES)
def test_an_estimate_counts_the_context_the_threads_and_prefill(case, estimate):
    short, long, wide = (
        estimate(case, "-c", size, "-t", threads) for size, threads in ((16, 1), (1 << 20, 1), (16, 4))
    )
    assert long["tokens_per_second"] == short["tokens_per_second"] == pytest.approx(wide["tokens_per_second"] / 4)
    assert long["full_tokens_per_second"] < long["tokens_per_second"] / 2
    assert long["full_prefill_tokens_per_second"] < long["prefill_tokens_per_second"] / 2
    assert short["prefill_tokens_per_second"] > 2 * short["tokens_per_second"]


def test_an_estimate_of_decode_is_the_time_for_a_token_s_weights(estimate):
    row = estimate("mixtral", "-t", 1, "-lec", 1)
    assert row["tokens_per_second"] == pytest.approx(1e9 / (row["bytes_per_token"] / 2) / 1.15, rel=0.02)  # in BF16
    assert "Estimates for -t 3" in output("inspect", model_path("mixtral"), "--estimate", "-t", 3)


@pytest.mark.parametrize("repack", [0, 1])
def test_the_probes_run(repack, monkeypatch):
    monkeypatch.setattr(forecast, "_PROBE_BYTES", 1 << 20)
    monkeypatch.setattr(forecast, "_seconds_per_product", cache(forecast._seconds_per_product.__wrapped__))
    (row,) = json_output("inspect", model_path("gpt-oss-mxfp4"), "--estimate", "--repack", repack)["quantizations"]
    assert [0 < speed < math.inf for name, speed in row.items() if name.endswith("per_second")] == [True] * 4


def test_the_summary_says_whether_fewer_experts_are_rescaled():
    assert "1, rescaled" in output("inspect", model_path("olmoe"), "-lec", 1)
    assert "1, plain top-k" in output("inspect", model_path("olmoe"), "-lec", 1, "--no-expert-rescale")


def test_a_name_s_control_characters_are_shown_as_text():
    assert "a\\x1b[2J\\nb" in output("inspect", model_path("llama"), "--override-kv", "general.name=str:a\x1b[2J\nb")
