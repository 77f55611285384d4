"""What the first release offered still works. That release wrote everything under `stored/`; never rewrite it."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import surface
from command_line import json_output
from golden_models import THRESHOLD, distance, model_path
from live_server import serving

import pymoe

STORED = Path(__file__).parent / "stored"
IDS = [11, 52, 93, 134, 175]
SURFACE, ROUTES, COMMANDS = (json.loads((STORED / f"{n}.json").read_text()) for n in ("surface", "routes", "commands"))
SIZES = {0: [[0.1 * expert, 0.5] for expert in range(8)]}
SCHEDULE = pymoe.Schedule([2] * 4, True, {0: 0.05}, {1: 1.25}, {0: [1]}, {1: [0, 2]}, SIZES, 1)


@pytest.mark.parametrize("case", ["qwen3moe", "gemma4-moe", "deepseek3", "qwen35moe"])
def test_sessions_plain_windowed_latent_and_recurrent(case):
    model = pymoe.load(model_path(case))
    session = model.load_session(STORED / f"{case}.v1")
    assert session.tokens == IDS
    # They may have been written on another instruction set.
    assert distance(session.eval([9]), model.logits([*IDS, 9])[-1]) < THRESHOLD


def test_a_schedule_file_and_a_scheduled_model():
    plain = pymoe.load(model_path("granitemoe"), STORED / "schedule-v1.json")
    scheduled = pymoe.load(STORED / "scheduled.gguf")
    assert plain.schedule == scheduled.schedule == SCHEDULE
    assert np.array_equal(plain.logits(IDS), scheduled.logits(IDS))


@pytest.mark.parametrize("suffix", [".json", ".npz"])
def test_traces_open_and_can_be_saved_again(suffix, tmp_path):
    stored, fresh = pymoe.Trace.read(STORED / f"trace-v1{suffix}"), pymoe.load(model_path("granitemoe")).trace(IDS)
    stored.save(tmp_path / f"again{suffix}")
    for trace in (stored, pymoe.Trace.read(tmp_path / f"again{suffix}")):
        assert (trace.tokens, trace.pieces, trace.prompt_length) == (IDS, fresh.pieces, 5)
        for name in ("experts", "weights", "scores", "router_logits"):
            found, wanted = (np.stack(list(getattr(each, name).values())) for each in (trace, fresh))
            np.testing.assert_allclose(found, wanted, atol=1e-2)


@pytest.mark.parametrize("name", ["model.gguf", "path"])
def test_the_model_cache_is_found(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PYMOE_CACHE", str(tmp_path))
    (entry := tmp_path / "v1/hub/owner/repo/Q4_K_M").mkdir(parents=True)
    if name == "path":
        (entry / name).write_text(str(STORED / "scheduled.gguf"))
    else:
        shutil.copy(STORED / "scheduled.gguf", entry / name)
    assert pymoe.load("owner/repo").schedule == SCHEDULE


@pytest.mark.parametrize("module", ["pymoe", "pymoe.ops", "pymoe.offload"])
def test_names_and_arguments(module):
    if module == "pymoe.offload":
        pytest.importorskip("torch")
    now = surface.names(import_module(module))
    assert SURFACE[module].keys() <= now.keys()
    for name, released in SURFACE[module].items():
        if released is None:
            continue
        positional = [parameter[:2] for parameter in released if parameter[1].startswith("POSITIONAL")]
        assert [parameter[:2] for parameter in now[name][: len(positional)]] == positional, name
        defaults = {parameter: default for parameter, kind, default in now[name] if not kind.startswith("VAR")}
        for parameter, kind, default in released:
            if kind.startswith("VAR"):
                assert kind in [each[1] for each in now[name]], name
            else:
                assert defaults.pop(parameter) == default or default is None, name
        assert None not in defaults.values(), f"{name} has a new argument that is required"


@pytest.mark.parametrize("command", [name.split()[1] for name in SURFACE if " " in name])
def test_flags(command):
    assert SURFACE[f"pymoe {command}"].items() <= surface.flags(command).items()


def fields(value, prefix=""):
    if isinstance(value, list):
        return {field for item in value for field in fields(item, prefix)}
    items = value.items() if isinstance(value, dict) else ()
    return {field for key, item in items for field in {prefix + key, *fields(item, f"{prefix}{key}.")}}


def test_routes_and_their_fields():
    with serving() as live:
        for method, path, body, released in ROUTES:
            response = live.http.request(method, path, json=body)
            assert response.status_code == 200, path
            assert released is None or set(released) <= fields(response.json()), path


@pytest.mark.parametrize(("arguments", "released"), COMMANDS, ids=[arguments[0] for arguments, _ in COMMANDS])
def test_the_fields_that_commands_print(arguments, released, tmp_path):
    words = [{"TEXT": "The tide goes out. " * 200, "OUT": tmp_path / "out"}.get(word, word) for word in arguments]
    assert set(released) <= fields(json_output(words[0], model_path("granitemoe"), *words[1:]))
