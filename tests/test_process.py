"""pymoe inside someone else's process: threads, forks, signals, closing and lack of memory."""

import copy
import gc
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from golden_models import CASES, model_path

import pymoe
from pymoe.engine.threads import Workers

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
IDS = list(range(40, 70))
# A thread count that no other test's model can still be using.
THREADS = 11


def python(code, *arguments, **environment):
    root = Path(pymoe.__file__).parents[1]
    command = [sys.executable, "-c", textwrap.dedent(code), *arguments]
    done = subprocess.run(command, env=os.environ | environment, cwd=root, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode()


def tasks():
    return set(os.listdir("/proc/self/task"))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def pause_at_run(monkeypatch):
    """Calls a function inside the n-th entry to the runtime from now, once that has run."""

    def arrange(number, function):
        run, calls = Workers.run, iter(range(1, 1 << 30))

        def counted(*arguments):
            result = run(*arguments)
            if next(calls) == number:
                function()
            return result

        monkeypatch.setattr(Workers, "run", counted)

    return arrange


def test_eight_threads_on_three_models_give_one_thread_s_logits():
    """Set PYMOE_SOAK_SECONDS to keep it up for longer."""
    cases = {"gemma4-moe": 2, "qwen35moe": 2, "deepseek3": 3}
    models = [pymoe.load(model_path(case), threads=threads) for case, threads in cases.items()]
    jobs = [(model, count, model.logits(IDS, count)) for model in models for count in (None, 0, 1, 4)]
    deadline = time.monotonic() + float(os.environ.get("PYMOE_SOAK_SECONDS", 0))

    def work(seed):
        random, rounds = np.random.default_rng(seed), 0
        while (rounds := rounds + 1) <= 6 or time.monotonic() < deadline:
            model, count, wanted = jobs[random.integers(len(jobs))]
            session = model.session(count)
            for end in [*sorted(random.choice(range(1, len(IDS)), 4, replace=False)), len(IDS)]:
                assert np.array_equal(session.eval(IDS[len(session) : end]), wanted[end - 1])
            assert np.array_equal(model.logits(IDS, count), wanted)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_session_refuses_a_second_thread_and_is_unharmed(pause_at_run):
    model, refused = pymoe.load(model_path("olmoe")), []
    session, wanted = model.session(), model.logits(IDS)[-1]
    with ThreadPoolExecutor(1) as pool:
        pause_at_run(1, lambda: refused.append(pool.submit(session.eval, [1]).exception(30)))
        assert np.array_equal(session.eval(IDS), wanted)
    assert isinstance(refused[0], pymoe.PymoeError) and "another thread" in str(refused[0])


@pytest.mark.parametrize("case", ["gemma4-moe", "nemotron-puzzle"])
@pytest.mark.parametrize(("tokens", "run"), [(300, 1), (1100, 2)])
def test_ctrl_c_leaves_the_session_as_it_was(case, tokens, run, pause_at_run, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    model = pymoe.load(model_path(case), ctx_size=2000)
    session, wanted = model.session(), model.logits(IDS)[-1]
    session.eval(IDS[:20])
    pause_at_run(run, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        session.eval([7] * tokens)
    assert session.tokens == IDS[:20]
    assert np.array_equal(session.eval(IDS[20:]), wanted)


def test_steps_shrink_deep_in_a_context_so_that_ctrl_c_never_waits_long(monkeypatch):
    model, ids = pymoe.load(model_path("granitemoe"), threads=1, ctx_size=2000), [7, 8, 9] * 400
    wanted, runner, sizes = model.logits(ids), model._engine().runner, []
    monkeypatch.setattr("pymoe.engine.runner.STAGE_WORK", 100 * 512 * runner._position_work)
    step = runner.step
    monkeypatch.setattr(runner, "step", lambda pieces, *rest: sizes.append(len(pieces[0].ids)) or step(pieces, *rest))
    assert np.array_equal(model.logits(ids), wanted)
    assert sizes[:3] == [512, 100, 83]


def test_a_forked_child_goes_on_even_if_another_thread_was_in_a_step():
    code = """
        import os, signal, sys, threading, numpy as np, pymoe
        model = pymoe.load(sys.argv[1], threads=3)
        ids, session, done = list(range(30)), model.session(), threading.Event()
        wanted = model.logits(ids)[-1]
        session.eval(ids[:20])

        def keep_busy():
            while not done.is_set():
                model.logits(ids)

        threading.Thread(target=keep_busy).start()
        statuses = []
        for _ in range(4):
            if not (child := os.fork()):
                signal.alarm(60)
                same = np.array_equal(session.eval(ids[20:]), wanted)
                model.close()
                os._exit(not same)
            statuses.append(os.waitpid(child, 0)[1])
        done.set()
        print(statuses, np.array_equal(session.eval(ids[20:]), wanted))
    """
    assert python(code, model_path("qwen35moe")) == "[0, 0, 0, 0] True\n"


def test_any_thread_of_a_forked_child_generates_even_if_another_thread_was_generating(tmp_path):
    code = """
        import asyncio, os, signal, sys, threading, pymoe
        from concurrent.futures import ThreadPoolExecutor
        model = pymoe.load(sys.argv[1], threads=2, ctx_size=100_000, cache_dir=sys.argv[2])
        ask = dict(prompt=list(range(30)), max_tokens=4, temperature=0)
        wanted, (endless,) = model.generate(**ask), model.submit([[40]], ignore_eos=True)
        (busy := threading.Thread(target=endless.result)).start()
        while endless.usage.completion_tokens < 3:
            busy.join(0.005)
        if not (child := os.fork()):
            signal.alarm(60)
            found = [ThreadPoolExecutor(1).submit(model.generate, **ask).result(), asyncio.run(model.agenerate(**ask))]
            model.close()
            os._exit(found != [wanted] * 2)
        endless.close()
        print(os.waitpid(child, 0)[1])
    """
    assert python(code, model_path("qwen35moe"), tmp_path) == "0\n"


def test_a_thread_loads_and_generates_after_the_main_thread_has_returned(tmp_path):
    code = """
        import asyncio, sys, threading, pymoe

        def work():
            threading.main_thread().join()
            for options in {"memory_budget": "20M"}, {"repack": True}, {}:
                with pymoe.load(sys.argv[1], threads=2, cache_dir=sys.argv[2], **options) as model:
                    reply = asyncio.run(model.agenerate(list(range(30)), 4, response_format={"type": "json_object"}))
                    print(reply.usage.cached_tokens)

        threading.Thread(target=work).start()
    """
    assert python(code, model_path("qwen3moe"), tmp_path).split() == ["0", "29", "29"]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_copies_and_pickles_keep_their_settings_and_go_their_own_way(duplicate, tmp_path, monkeypatch):
    monkeypatch.chdir(model_path("qwen35moe").parent)
    model = pymoe.load("model.gguf", threads=1, cache_type_k="q8_0", chat_template="{{ messages[0].content }}")
    model.schedule, model.ctx_size = model.make_schedule(1, ban={0: [2]}), 99
    monkeypatch.chdir(tmp_path)
    (session := model.session()).eval(IDS[:20])
    other, other_session, wanted = duplicate(model), duplicate(session), model.logits(IDS)
    assert (other.schedule, other.ctx_size, other.chat_template) == (model.schedule, 99, model.chat_template)
    assert np.array_equal(other_session.eval(IDS[20:]), wanted[-1]) and session.tokens == IDS[:20]
    model.schedule = 2
    model.close()
    assert np.array_equal(other.logits(IDS), wanted)


@linux_only
@pytest.mark.parametrize("case", CASES)
def test_closing_frees_the_map_and_the_threads_at_once(case, tmp_path, no_collector):
    path, before = shutil.copy(model_path(case), tmp_path), tasks()
    model = pymoe.load(path, threads=THREADS)
    session = model.session()
    session.eval(IDS)
    model.generate("a", 2)
    assert path in Path("/proc/self/maps").read_text() and len(tasks() - before) >= THREADS - 1
    model.close()
    assert path not in Path("/proc/self/maps").read_text()
    eventually(lambda: tasks() <= before)
    for use in (lambda: session.eval([1]), lambda: model.logits([1]), model.session):
        with pytest.raises(pymoe.PymoeError, match="closed"):
            use()


def test_closing_lets_a_step_that_is_under_way_finish(pause_at_run):
    model = pymoe.load(model_path("gpt-oss"), ctx_size=600)
    wanted = model.logits(IDS * 20)
    pause_at_run(1, model.close)
    assert np.array_equal(model.logits(IDS * 20), wanted)


@linux_only
def test_idle_threads_sleep():
    before = tasks()
    with pymoe.load(model_path("olmoe"), threads=THREADS) as model:
        model.logits(IDS)
        model._engine().store.wait_until_loaded()
        eventually(lambda: len(tasks() - before) == THREADS - 1)

        def activity():
            lines = [
                Path(f"/proc/self/task/{task}/status").read_text().splitlines() for task in sorted(tasks() - before)
            ]
            return [line for status in lines for line in status if "State" in line or "ctxt_switches" in line]

        eventually(lambda: not any("running" in line for line in activity()))
        asleep = activity()
        time.sleep(0.1)
        assert activity() == asleep


@linux_only
def test_loading_and_closing_leaks_nothing():
    """Set PYMOE_SOAK_CYCLES for more cycles."""
    code = """
        import gc, os, sys, pymoe
        gc.disable()

        def cycle(times):
            for _ in range(times):
                with pymoe.load(sys.argv[1], threads=3) as model:
                    model.generate("a", 2)
            kilobytes = next(int(line.split()[1]) for line in open("/proc/self/status") if "RssAnon" in line)
            return kilobytes, len(os.listdir("/proc/self/fd")), open("/proc/self/maps").read().count(sys.argv[1])

        before, after = cycle(10), cycle(int(os.environ.get("PYMOE_SOAK_CYCLES", 30)))
        print(*(late - early for early, late in zip(before, after)))
    """
    kilobytes, descriptors, maps = map(int, python(code, model_path("nemotron-puzzle")).split())
    assert (descriptors, maps) == (0, 0)
    assert kilobytes < 2000


@linux_only
@pytest.mark.skipif("san" in os.environ.get("LD_PRELOAD", ""), reason="sanitizers need address space")
def test_lack_of_memory_is_a_memory_error_and_passes():
    code = """
        import resource, sys, numpy as np, pymoe
        ids = list(range(30))
        with pymoe.load(sys.argv[1], threads=1) as model:
            wanted = model.logits(ids)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        for spare in (0, 0.5, 2, 6, 12, 24, 48, 64, 70, 76, 82, 96, 1000):
            resource.setrlimit(resource.RLIMIT_AS, (used + int(spare * 2**20), hard))
            try:
                print(np.array_equal(pymoe.load(sys.argv[1], threads=16).logits(ids), wanted))
            except MemoryError:
                print("MemoryError")
    """
    outcomes = python(code, model_path("qwen35moe")).split()
    assert (outcomes[0], outcomes[-1]) == ("MemoryError", "True")
    assert "False" not in outcomes


def test_python_s_memory_for_a_prompt_grows_by_a_few_words_a_token():
    model, peaks = pymoe.load(model_path("gemma4-moe"), ctx_size=6000), []
    model.logits(IDS)
    for length in (600, 6000):
        tracemalloc.start()
        model.session().eval([7] * length)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 100 * 5400


def test_paths_with_spaces_and_other_scripts_in_the_c_locale(tmp_path):
    (folder := tmp_path / "My Models (Модели 模型)").mkdir()
    path = shutil.copy(model_path("olmoe"), folder / "модель [1].gguf")
    code = "import sys; from pymoe.cli.main import main; sys.exit(main(sys.argv[1:]))"
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    (prompt := folder / "вопрос.txt").write_text("héllo", "utf-8")
    python(code, "convert", path, "-o", copy := folder / "копия.gguf", "--type", "F32", **ascii_only)
    found = python(code, "run", copy, "-f", prompt, "--raw", "-n", "2", "--json", **ascii_only)
    assert json.loads(found)["prompt_tokens"] == pymoe.load(path).tokenize("héllo")


def test_a_text_model_imports_nothing_for_features_that_it_does_not_use():
    code = f"""if True:
        import sys, pymoe
        pymoe.load({str(model_path("granitemoe"))!r}, threads=1).generate("Hi", max_tokens=1)
        print(*sys.modules)"""
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"gguf", "PIL", "pymoe.vision", "pymoe.adapters.peft", "pymoe.placement.mpi"}.intersection(imported)
