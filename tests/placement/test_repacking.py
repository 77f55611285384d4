"""Packed weights give the bits of mapped ones, whenever they are packed and whichever NUMA nodes hold them."""

import time

import numpy as np
import pytest
from golden_models import model_path
from small_models import MODELS, widened

import pymoe
from pymoe import system
from pymoe.engine import threads
from pymoe.files.formats import format_named
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import PendingTensor, rewrite
from pymoe.kernels._kernels import supported
from pymoe.kernels.isa import chosen_kernels
from pymoe.placement import background, choice, copies

TYPES = ("Q4_K", "Q6_K", "Q8_0", "Q5_1")
MXFP4 = model_path("gpt-oss-mxfp4")
NAMES = ["qwen3moe", "gemma4-moe", "deepseek3", "nemotron-puzzle"]


def packs():
    return bool(chosen_kernels().packed_bytes(8, 32, 32))


needs_packing = pytest.mark.skipif(not packs(), reason="this CPU has no packed layout")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The head is the embedding too, and some matrices are halves of a fused one or have ragged rows."""
    folder = tmp_path_factory.mktemp("packing")
    return {name: widened(MODELS[name].but(vocab_size=104), TYPES).write(folder / f"{name}.gguf") for name in NAMES}


def assert_same_logits(model, path):
    ids, session = list(range(30, 50)), model.session()
    wanted = pymoe.load(path, threads=1, repack=False).logits(ids)
    assert np.array_equal(model.logits(ids), wanted)
    assert np.array_equal([session.eval([id]) for id in ids[:3]], wanted[:3])


def held(model):
    return list(model.engine.store._held.values())


@pytest.mark.parametrize("name", NAMES)
def test_logits_are_the_same_whole_and_token_by_token(isa, name, files):
    model = pymoe.load(files[name], threads=1, repack=True)
    assert model.engine.store.is_packed == packs()
    assert_same_logits(model, files[name])


@pytest.mark.parametrize(("count", "nodes"), [(96, 1), (96, 4), (7, 4)])
@pytest.mark.parametrize("name", ["qwen3moe", "nemotron-puzzle"])
def test_many_threads_and_nodes_keep_the_bits(name, count, nodes, files, monkeypatch):
    """The machine is made up: all its nodes have this one's CPUs and memory."""
    monkeypatch.setattr(system, "numa_nodes", lambda: dict.fromkeys(range(nodes), system.usable_cpus()))
    monkeypatch.setattr(threads, "_workers", {})
    for repack in True, False:
        model = pymoe.load(files[name], threads=count, repack=repack)
        assert {len(each.addresses) for each in held(model)} == ({nodes} if repack and packs() else set())
        assert_same_logits(model, files[name])
        assert model.engine.store.workers._pool.nodes == nodes


@needs_packing
def test_a_model_runs_alike_at_every_stage_of_packing(files, monkeypatch):
    monkeypatch.setattr(choice, "LEAST_PACKED_BYTES", 0)
    monkeypatch.setattr(copies, "_TASK_BYTES", 20_000)
    monkeypatch.setattr(choice, "Background", lambda store, mapped, work: chores.append(work))
    chores, path = [], files["qwen3moe"]
    sessions = [
        (model := pymoe.load(path, threads=1, repack=repack, draft="off")).session() for repack in (False, "auto")
    ]
    counts = set()
    for token, _ in enumerate(chores[1]):
        counts.add(len(held(model)))
        if token < 40:
            assert np.array_equal(*(session.eval([token]) for session in sessions))
    assert chores[0] is None and len(counts) > 10
    assert_same_logits(model, path)


@needs_packing
def test_packing_unasked_gives_way_until_the_first_token(files, monkeypatch):
    monkeypatch.setattr(choice, "LEAST_PACKED_BYTES", 0)
    monkeypatch.setattr(background, "_IDLE_SHARE", -1)  # the process always seems busy
    monkeypatch.setattr(background, "_NAP_SECONDS", 0.001)
    model = pymoe.load(files["qwen3moe"], threads=1)
    time.sleep(0.05)
    assert not model.engine.store.is_packed
    model.logits([1])
    deadline = time.monotonic() + 60
    while not model.engine.store.is_packed:
        assert time.monotonic() < deadline
        time.sleep(0.005)


@needs_packing
def test_packing_lets_go_of_the_mapped_pages(files):
    def resident_kilobytes(model):
        start = f"{min(tensor.data.ctypes.data for tensor in model.engine.file.tensors.values()):x}"
        with open("/proc/self/smaps") as maps:
            lines = [line.split() for line in maps]
        places = [n for n, line in enumerate(lines) if line[-1] == str(model.path) and line[0] <= start]
        return next(int(line[1]) for line in lines[places[-1] :] if line[0] == "Rss:")

    if not system._LINUX:
        pytest.skip("Linux only")
    mapped, packed = (pymoe.load(files["qwen3moe"], threads=1, repack=repack) for repack in (False, True))
    for model in mapped, packed:
        model.engine.store.wait_until_loaded()
    assert resident_kilobytes(packed) < 0.7 * resident_kilobytes(mapped)


@pytest.mark.skipif("avx2" not in supported(), reason="needs AVX2")
def test_only_what_fits_is_packed(files, tmp_path, monkeypatch):
    """IQ2_XS grows when it is packed for AVX2."""
    monkeypatch.setenv("PYMOE_ISA", "avx2")
    monkeypatch.setattr(choice, "LEAST_PACKED_BYTES", 0)
    file, format, path = ModelFile(files["qwen3moe"]), format_named("IQ2_XS"), tmp_path / "m.gguf"
    shapes = {name: tensor.shape for name, tensor in file.tensors.items() if "up_exps" in name}
    blocks = np.random.default_rng(0).integers(0, 256, (np.prod(*{*shapes.values()}) // 256, 74), np.uint8)
    blocks[:, :2] = np.float16([1e-3]).view(np.uint8)
    rewrite(file, path, None, {name: PendingTensor(format, shape, lambda: [blocks]) for name, shape in shapes.items()})

    def load(available, **options):
        monkeypatch.setattr(system, "available_memory", lambda: int(available))
        model = pymoe.load(path, threads=1, memory_budget="off", **options)
        model.engine.store.wait_until_loaded()
        assert not model.engine.store.is_packed or model.engine.store.weight_bytes <= 0.9 * available
        return model

    stored, whole = (load(1e9, repack=repack).engine.store.weight_bytes for repack in (False, True))
    some = load((stored + whole) / 2 / 0.7)
    assert stored < some.engine.store.weight_bytes < whole == load(1e9).engine.store.weight_bytes
    assert not load(1.2 * stored).engine.store.is_packed
    with pytest.raises(pymoe.InputError, match="repacking takes"):
        load(stored, repack=True)
    assert_same_logits(some, path)


def test_an_unknown_setting_is_named():
    with pytest.raises(pymoe.InputError, match="repack is 'yes'; expected True, False or 'auto'"):
        pymoe.load(MXFP4, repack="yes")
