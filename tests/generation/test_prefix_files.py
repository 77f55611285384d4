"""Prefixes in `cache_dir`. A model that is opened anew stands for another process."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from golden_models import KINDS, SPARSE, model_path
from prompts import GREEDY, alone, begin, ids, load

import pymoe
from pymoe.generation.prefix_files import PrefixFiles

PROMPT = ids(530)


def ask(folder, prompt=PROMPT, case="qwen3moe", settings=None, **options):
    with load(case, cache_dir=folder, **settings or {}) as model:
        (stream := begin(model, prompt, **options)).result()
    return stream


def stored(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.name != "lock")


@pytest.mark.parametrize("case", KINDS + SPARSE)
def test_another_process_resumes_a_prompt_and_its_next_turn_with_the_same_bits(case, tmp_path):
    first = ask(tmp_path, case=case).result()
    again = ask(tmp_path, case=case)
    assert again.result().logprobs == first.logprobs
    assert again.reuse.cached == again.reuse.restored >= len(PROMPT) - 17
    later = ask(tmp_path, prompt := PROMPT + first.tokens + ids(9, 1), case)
    assert later.reuse.restored == len(PROMPT) + 3 and later.result().logprobs == alone(case, prompt)


@pytest.mark.parametrize("length", [20, 256, 300, 520])
def test_plain_attention_resumes_anywhere_and_reads_only_what_memory_lacks(length, tmp_path):
    ask(tmp_path)
    with load(cache_dir=tmp_path) as model:
        for prompt, cached in ([*PROMPT[:length], 5, 6], length), ([*PROMPT, 5], 530):
            (stream := begin(model, prompt)).result()
            assert stream.result().logprobs == alone("qwen3moe", prompt)
            assert stream.reuse.cached == (520 if (length, cached) == (520, 530) else cached)


def test_nothing_is_used_under_another_routing_salt_or_setting(tmp_path):
    ask(tmp_path, cache_salt="a")
    others = [{"cache_salt": "b"}, {"cache_salt": None}, {"experts": 1}, {"cache_prompt": False}, {"case": "olmoe"}]
    others += [{"settings": {"cache_type_k": "f16"}}, {"settings": {"override_kv": {"qwen3moe.rope.freq_base": 99.0}}}]
    assert [ask(tmp_path, **{"cache_salt": "a"} | options).reuse.shared for options in others] == [0] * len(others)
    assert ask(tmp_path, cache_salt="a").reuse.restored == 529


def test_nothing_is_used_once_the_model_or_pymoe_has_changed(tmp_path, monkeypatch):
    def cached():
        with pymoe.load(path, threads=1, cache_dir=tmp_path / "cache") as model:
            return model.generate(PROMPT[:50], 1).usage.cached_tokens

    path = shutil.copy(model_path("qwen3moe"), tmp_path)
    assert (cached(), cached()) == (0, 49)
    os.utime(path, (1, 1))
    assert (cached(), cached()) == (0, 49)
    monkeypatch.setattr("pymoe.generation.prefix_files.__version__", "99")
    assert cached() == 0


def test_only_what_was_asked_for_is_stored_and_only_its_owner_can_read_it(tmp_path):
    ask(tmp_path / "new", cache_prompt=False)
    assert not stored(tmp_path)
    ask(tmp_path / "new")
    assert len(stored(tmp_path)) == 3
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("case", ["qwen3moe", "qwen35moe"])
def test_a_damaged_file_is_never_used_and_is_written_again(case, tmp_path):
    prompt = PROMPT[:270]
    wanted, files = ask(tmp_path, prompt, case, count=1).result().logprobs, stored(tmp_path)
    whole = {path: path.read_bytes() for path in files}
    for path in files:
        data, other = whole[path], whole[files[files.index(path) - 1]]
        flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in (13, 23, 40, len(data) - 9)]
        for damaged in [*flipped, data[:-5], data + b"\0", b"", other]:
            for each in files:
                each.write_bytes(damaged if each == path else whole[each])
            stream = ask(tmp_path, prompt, case, count=1)
            assert stream.result().logprobs == wanted
            assert stream.reuse.cached == 0 or path.read_bytes() == damaged  # in which case another file served
    assert ask(tmp_path, prompt, case, count=1).reuse.cached > 250


def test_the_folder_keeps_to_its_size_and_the_least_recently_used_go_first(tmp_path):
    ask(tmp_path, [1, *PROMPT[:300]])
    size = sum(path.stat().st_blocks * 512 for path in stored(tmp_path))
    settings = {"cache_dir_size": size * 5 // 2}
    cached = [ask(tmp_path, [first, *PROMPT[:300]], settings=settings).reuse.cached for first in (2, 1, 3, 1, 2)]
    assert cached == [0, 300, 0, 300, 0]
    assert sum(path.stat().st_size for path in stored(tmp_path)) <= size * 5 // 2
    before = stored(tmp_path)
    with pytest.warns(RuntimeWarning, match="not stored.*cache_dir_size is"):
        ask(tmp_path, ids(1000, 1), settings=settings)
    assert stored(tmp_path) == before


def test_a_disk_that_is_nearly_full_is_left_to_others(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=10**9))
    with pytest.warns(RuntimeWarning, match="nearly full"):
        assert ask(tmp_path).result().logprobs == alone("qwen3moe", PROMPT)
    assert not stored(tmp_path)


ACCIDENTS = {
    # At the second file, which is whole but has yet to get its name.
    "kill": "import itertools; calls, replace = itertools.count(), os.replace\n"
    "os.replace = lambda *paths: os.kill(os.getpid(), 9) if next(calls) else replace(*paths)",
    "no room": "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))",
}


@pytest.mark.parametrize("accident", ACCIDENTS)
def test_a_write_that_is_killed_or_runs_out_of_room_loses_nothing_else(accident, tmp_path):
    ask(tmp_path)
    before, other = stored(tmp_path), ids(530, 1)
    code = f"""import os, pymoe
model = pymoe.load({str(model_path("qwen3moe"))!r}, threads=1, cache_dir={str(tmp_path)!r})
{ACCIDENTS[accident]}
print(model.generate({other}, 4, **{GREEDY}).tokens)"""
    done = subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True, timeout=120)
    wanted = alone("qwen3moe", other)
    if accident == "kill":
        assert done.returncode == -signal.SIGKILL and any(path.suffix == ".partial" for path in stored(tmp_path))
    else:
        assert (done.returncode, done.stdout) == (0, f"{[token.id for token in wanted]}\n")
        assert "not stored" in done.stderr and stored(tmp_path) == before
    assert ask(tmp_path).reuse.restored == 529
    assert ask(tmp_path, other).result().logprobs == wanted
    assert ask(tmp_path, other).reuse.restored == 529
    assert not any(path.suffix == ".partial" for path in stored(tmp_path))


def test_generation_goes_on_while_the_disk_stalls(tmp_path, monkeypatch):
    may_write, write = threading.Event(), PrefixFiles._write_file
    monkeypatch.setattr(PrefixFiles, "_write_file", lambda *given: may_write.wait(60) and write(*given))
    with load(cache_dir=tmp_path) as model:
        first = begin(model, PROMPT).result()
        begin(model, [*PROMPT[:520], 5, 6], 20).result()  # which must not write over the page that waits
        assert not stored(tmp_path)
        may_write.set()
    assert ask(tmp_path).result().logprobs == first.logprobs


def test_models_that_share_a_small_folder_evict_each_other_and_stay_right(tmp_path):
    prompts = [[first, *PROMPT[:300]] for first in range(4)]
    wanted = [alone("qwen3moe", prompt) for prompt in prompts]

    def work(start):
        with load(cache_dir=tmp_path, cache_ram=0, cache_dir_size="600K") as model:
            for number in range(start, start + 8):
                assert begin(model, prompts[number % 4]).result().logprobs == wanted[number % 4]

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))
    assert 0 < sum(path.stat().st_size for path in stored(tmp_path)) <= 600 << 10


def test_the_folder_may_be_deleted_at_any_time(tmp_path):
    with load(cache_dir=tmp_path / "cache") as model:
        shutil.rmtree(tmp_path / "cache")
        begin(model, PROMPT).result()
    assert ask(tmp_path / "cache").reuse.restored == 529


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_dir": __file__}, "it is a file"),
        ({"cache_dir": ""}, "expected the path"),
        ({"cache_dir_size": "1G"}, "without cache_dir"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(pymoe.InputError, match=message):
        load(**options)
