"""Every kind of op with more threads than cores. test_sanitizers.py runs this under ThreadSanitizer."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from golden_models import SPARSE, model_path
from small_models import MODELS, widened

import pymoe
from pymoe.system import cpu_limit

THREADS = cpu_limit() + 3


@pytest.mark.parametrize("name", ["gpt-oss", "scout", "deepseek3", "nemotron-puzzle", "qwen35moe", "quantised"])
def test_many_threads_give_the_logits_of_one(name, tmp_path, monkeypatch):
    small = widened(MODELS["qwen3moe"], ("Q4_K", "Q8_0")) if name == "quantised" else MODELS[name]
    # Past the first page of the cache, threads share a query's spans.
    path, ids = small.write(tmp_path / "m.gguf"), small.ids(40 if name == "quantised" else 270)
    wanted = pymoe.load(path, threads=1).logits(ids)
    session = pymoe.load(path, threads=THREADS).session()
    for start, end in ((0, -9), (-9, -4), (-4, -3), (-3, -2), (-2, -1)):
        assert np.array_equal(session.eval(ids[start:end]), wanted[end - 1])
        time.sleep(0.01)  # long enough for the threads to fall asleep


@pytest.mark.parametrize("case", SPARSE[:3:2])
def test_an_index_ranked_in_parts_picks_what_one_thread_does(case):
    ids = np.random.default_rng(0).integers(20, 300, 2100 if "dsa" in case else 140).tolist()
    (session := pymoe.load(model_path(case), threads=THREADS).session()).eval(ids[:-1])
    assert np.array_equal(session.eval(ids[-1:]), pymoe.load(model_path(case), threads=1).session().eval(ids))


def test_callers_share_a_pool_and_pools_come_and_go(tmp_path):
    small = MODELS["olmoe"]
    path, ids = small.write(tmp_path / "m.gguf"), small.ids(9)
    with ThreadPoolExecutor(4) as callers:
        found = list(callers.map(lambda n: pymoe.load(path, threads=THREADS + n % 2).logits(ids), range(12)))
    assert all(np.array_equal(logits, found[0]) for logits in found)
