"""Models shared among MPI ranks."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from subprocess import PIPE

import numpy as np
import pytest
from golden_models import CASES, MOE_CASES, THRESHOLD, distance, expected, model_path, threshold
from hypothesis import given
from hypothesis import strategies as st
from ranks import BRANCHING_CASES, branches
from small_models import MODELS

import pymoe
from pymoe.cli.main import main
from pymoe.files.model_file import ModelFile
from pymoe.placement.mpi.shares import portions

HERE = Path(__file__).parent
MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}")
needs_mpi = pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="needs the extra `mpi`")
PYMOE = (sys.executable, "-m", "pymoe")
#: Sums in another order differ in their last bits, which the 16-bit cache can round either way.
REORDERED = 1e-3


def launch(*arguments, **variables):
    paths = os.pathsep.join(map(str, (Path(pymoe.__file__).parents[1], HERE.parent / "support")))
    environment = os.environ | {"PYTHONPATH": paths} | variables
    command = [MPIEXEC, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=PIPE, stderr=PIPE, text=True)


def mpiexec(*arguments, **variables):
    with launch(*arguments, **variables) as job:
        try:
            output = job.communicate(timeout=300)
        finally:
            job.kill()
    return subprocess.CompletedProcess(arguments, job.returncode, *output)


def altered(target, name, value):
    tensor = ModelFile(shutil.copy(model_path("qwen3moe"), target)).tensors[name]
    with open(target, "r+b") as file:
        file.seek(tensor.offset)
        file.write(value * 4)
    return target


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Five K-quant blocks to an expert, which leaves some over for two ranks and for three."""
    keys = {"block_count": 1, "embedding_length": 256, "expert_count": 5, "expert_feed_forward_length": 5 * 256}
    return MODELS["gpt-oss"].but(keys, types=("Q4_K", "Q6_K")).write(tmp_path_factory.mktemp("wide") / "wide.gguf")


@pytest.fixture(scope="module", params=[(2, 32), (3, 8)], ids="{0[0]} ranks, blocks of {0[1]}".format)
def found(request, tmp_path_factory, wide):
    folder = tmp_path_factory.mktemp("ranks")
    shutil.copy(wide, folder)
    altered(folder / "damaged.gguf", "blk.1.ffn_gate_inp.weight", b"\xff")
    ranks, block = request.param
    result = mpiexec("-n", ranks, sys.executable, "-m", "mpi4py", HERE / "ranks.py", folder, block)
    assert result.returncode == 0, result.stderr
    with np.load(folder / "found.npz") as arrays:
        return dict(arrays)


@needs_mpi
@pytest.mark.parametrize("case", CASES)
def test_golden_logits(found, case):
    for key in ["logits"] + ["schedule_logits"] * (case in MOE_CASES):
        assert distance(found[f"{case}/{key}"], expected(case)[key]) <= threshold(case)
    assert np.array_equal(found[f"{case}/pieces"], found[f"{case}/logits"][44:])


@needs_mpi
def test_quantised_experts_are_cut_between_blocks(found, monkeypatch):
    wanted = pymoe.load(model_path("gpt-oss-mxfp4")).logits(expected("gpt-oss-mxfp4")["tokens"])
    assert distance(found["quantised/logits"], wanted) < THRESHOLD


@needs_mpi
def test_blocks_that_are_left_over_count_once_with_their_biases(found, wide):
    assert distance(found["wide/routed"], pymoe.load(wide).tap(range(9), "blk.0.routed")["blk.0.routed"]) < 1e-5


@needs_mpi
@pytest.mark.parametrize("case", BRANCHING_CASES)
def test_forks_rewinds_and_mixed_steps(found, case):
    assert distance(found[f"{case}/branches"], branches(pymoe.load(model_path(case)), case)) < REORDERED


@needs_mpi
def test_ranks_stay_in_step_after_an_error(found):
    assert "router of layer 1" in str(found["damaged/error"])
    assert distance(found["damaged/afterwards"], pymoe.load(model_path("qwen3moe")).logits([1, 2, 3], 0)) < REORDERED


@needs_mpi
def test_ctrl_c_waits_for_the_end_of_the_step(found):
    wanted = pymoe.load(model_path("qwen35moe")).logits([1, 2, 3, 4, 5])[-1]
    assert distance(found["interrupted/afterwards"], wanted) < REORDERED


@needs_mpi
def test_run_writes_the_same_text(capsys):
    command = "run", str(model_path("qwen3moe")), "--raw", "-p", "Hello", "-n", "8", "--temp", "0", "--json"
    assert main(command) == 0
    shared = json.loads(mpiexec("-n", 2, *PYMOE, *command, "--distributed").stdout)
    assert shared["tokens"] == json.loads(capsys.readouterr().out)["tokens"] != []


@needs_mpi
def test_serve_answers_from_its_prefix_cache_and_ends_on_ctrl_c():
    httpx, model = pytest.importorskip("httpx"), pymoe.load(model_path("qwen3moe"))
    with launch("-n", 2, *PYMOE, "serve", model.path, "--port", 0, "--distributed") as job:
        try:
            url = job.stderr.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            for prompt, count in ("Hello there", 3), ("Hello then", 3), ("Hello there", 1):
                request = {"prompt": prompt, "max_tokens": 5, "temperature": 0, "expert_layers": count}
                reply = httpx.post(f"{url}/v1/completions", json=request, timeout=60, trust_env=False).json()
                assert reply["choices"][0]["text"] == model.generate(prompt, 5, temperature=0, expert_layers=count).text
                assert bool(reply["usage"]["prompt_tokens_details"]["cached_tokens"]) == (prompt == "Hello then")
        finally:
            job.send_signal(signal.SIGINT)
        assert (
            all(line.startswith("POST ") for line in job.communicate(timeout=60)[1].splitlines()) and not job.returncode
        )


@needs_mpi
def test_bench_prints_once():
    flags = "-p", "8", "-n", "2", "-d", "3", "-r", "2", "--json", "--distributed"
    result = mpiexec("-n", 2, *PYMOE, "bench", model_path("qwen3moe"), *flags)
    assert [(row["n_prompt"], row["n_gen"]) for row in json.loads(result.stdout)] == [(8, 0), (0, 2)]
    assert result.returncode == 0


@needs_mpi
@pytest.mark.parametrize(("exists", "message"), [(True, "differs in its weights"), (False, "other.gguf")])
def test_ranks_must_hold_the_same_model(tmp_path, exists, message):
    other = altered(tmp_path / "other.gguf", "blk.0.ffn_up_exps.weight", b"\1") if exists else tmp_path / "other.gguf"
    first, second = (("-n", 1, *PYMOE, "bench", path, "--distributed") for path in (model_path("qwen3moe"), other))
    result = mpiexec(*first, ":", *second)
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert result.stderr.startswith("pymoe: error: rank 1 on ") and message in result.stderr


@needs_mpi
@pytest.mark.parametrize("how", ["SIGKILL", "SIGSTOP"])
def test_a_lost_rank_ends_the_job(how):
    result = mpiexec("-n", 2, sys.executable, HERE / "ranks.py", how, PYMOE_MPI_TIMEOUT="1")
    assert result.returncode != 0 and "opened" in result.stdout and "answered" not in result.stdout
    causes = "rank 1 on .* has not answered for 1 s" + "|signal 9|exit code: 9" * (how == "SIGKILL")
    assert re.search(causes, result.stdout + result.stderr, re.IGNORECASE)


@pytest.mark.parametrize(
    ("timeout", "message"), [("", "pip install 'pymoe-runtime[mpi]'"), ("nan", "PYMOE_MPI_TIMEOUT")]
)
def test_errors_before_mpi_starts(monkeypatch, capsys, timeout, message):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setenv("PYMOE_MPI_TIMEOUT", timeout)
    assert main(["bench", str(model_path("qwen3moe")), "--distributed"]) == 1
    assert message in capsys.readouterr().err


@given(st.integers(1, 12), st.integers(1, 20), st.integers(1, 9), st.integers(0, 99))
def test_every_block_has_one_rank_and_ranks_hold_alike(blocks, experts, ranks, turn):
    held = [
        [
            (expert, block)
            for width, starts in portions(32 * blocks, 32, experts, rank, ranks, turn)
            for expert, start in starts.items()
            for block in range(start // 32, (start + width) // 32)
        ]
        for rank in range(ranks)
    ]
    everything = Counter((expert, block) for expert in range(experts) for block in range(blocks))
    assert Counter(pair for pairs in held for pair in pairs) == everything
    assert max(map(len, held)) - min(map(len, held)) <= 1
