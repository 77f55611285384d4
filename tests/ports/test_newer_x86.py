"""The tests of kernels and models for AVX-512 and VNNI, on any CPU with AVX2.

A copy of the kernels is compiled for AVX2 alone, against stand-ins for the newer instructions. That checks their
logic, though not what a compiler makes of it for the real ones. Sets that this CPU has are left to the ordinary tests,
unless the variable PYMOE_STAND_INS is `all`.
"""

import os
import re
import shutil
from pathlib import Path

import pytest
from package_copy import PackageCopy
from toolchains import ROOT, build_script, need, run

from pymoe.kernels._kernels import supported

STAND_INS = Path(__file__).with_name("stand_ins")
NEWER = ["avx2_vnni", "avx512", "avx512_vnni"]
FLAGS = ["-mavx2", "-mfma", "-mf16c", "-Wno-psabi"]
NEWER_INSTRUCTION = r"%zmm|%k[0-7]|mm(1[6-9]|[23]\d)\b|\bvpdp|gf2p8"
#: Of the tests that take the `isa` fixture: their files, and words in their names.
SELECTIONS = {
    "kernels": (["kernels"], "test"),
    "reference models": (["models/test_golden.py", "families"], "logits_match"),
    "odd sizes": (["models/test_reference.py"], "gemma4-moe or gpt-oss or deepseek3 or nemotron or qwen35moe"),
    "attention": (["models/test_attention.py"], "full-i16-i16 or sliding-f16-f16 or chunks-i16-q8 or keys-q8"),
    "pools": (["models/test_sparse.py"], "pools"),
}


def runs_natively(isa):
    """With all of its code: avx512_vnni has further kernels for CPUs with VBMI."""
    features = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    return isa in supported() and (isa != "avx512_vnni" or "avx512vbmi" in features)


ISAS = [isa for isa in NEWER if os.environ.get("PYMOE_STAND_INS") == "all" or not runs_natively(isa)]

pytestmark = [
    pytest.mark.skipif("avx2" not in supported(), reason="needs AVX2"),
    pytest.mark.skipif(not ISAS, reason="this CPU runs every set itself; PYMOE_STAND_INS=all uses stand-ins anyway"),
]


def without_assembly(source):
    """An instruction becomes a call of its stand-in, and a barrier holds its vector in memory."""

    def call(statement):
        if "xgetbv" in statement[0]:  # the system saves every register
            return "low = high = ~0u;"
        template = re.search(r'"(\w+) (%\d(?:, %\d)*)"', statement[0])
        if not template:
            return statement[0].replace('"+v"', '"+m"')
        parts = re.split(r"[:,](?![^()]*\))", statement[1][statement[1].index(":") + 1 :])
        operands = [part[part.index("(") :].strip() for part in parts]
        return f"{template[1]}({', '.join(operands[int(n)] for n in reversed(re.findall(r'[0-9]', template[2])))});"

    return re.sub(r"__asm__[ a-z]*\((.*?)\);", call, source, flags=re.S)


def pretending(flags, header):
    """Flags that select the same code as `flags` do, but let the compiler use nothing beyond AVX2."""
    newer = [flag for flag in flags if flag.startswith("-m") and flag not in FLAGS]
    # The last has the effect that it has under the sanitizers: kernels are not inlined, and so compile quickly.
    names = [*(flag.removeprefix("-m").upper() for flag in newer), "SANITIZE_THREAD"]
    header.write_text("".join(f"#define __{name}__ 1\n" for name in names))
    kept = [flag for flag in flags if flag not in newer]
    return [*kept, *FLAGS, "-include", "csrc/intrinsics.h", "-include", str(header)]


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    need("gcc")
    simde = pytest.importorskip("simde_py").get_include()
    copy, script = PackageCopy(folder := tmp_path_factory.mktemp("stand-ins")), build_script("x86_64")
    for source in set((folder / "csrc").rglob("*.[ch]")) - {folder / "csrc/kernels/staged_tiles.h"}:  # plain AVX2's
        source.write_text(without_assembly(source.read_text()))
    shutil.copytree(STAND_INS, folder / "csrc", dirs_exist_ok=True)
    for module in (ROOT / "pymoe/kernels").glob("*.so"):
        if not module.name.startswith("_kernels."):
            shutil.copy(module, folder / "pymoe/kernels")
    # Precompiled, since SIMDe takes longer to read than a kernel does to compile.
    flags = [*script.C_FLAGS, *script.OWN_FLAGS, *FLAGS, "-O1", "-fPIC", "-DNDEBUG", "-isystem", simde]
    run("gcc", *flags, "csrc/intrinsics.h", cwd=folder)
    sets, further = (
        {isa: pretending(flags, folder / f"{isa}.h") for isa, flags in table.items()}
        for table in ({isa: script.ISA_FLAGS[isa] for isa in ISAS}, script.GRID_FLAGS)
    )
    changes = f"setup.ISA_FLAGS, setup.GRID_FLAGS = {sets}, {further}\n"
    changes += "setup.MODULES = {'_kernels': setup.MODULES['_kernels']}\n"
    copy.build(changes + f"setup.OWN_FLAGS += ['-isystem', {simde!r}]")
    return copy


def test_the_copy_offers_the_newer_sets_and_has_none_of_their_instructions(copy):
    need("objdump")
    assert copy.python("from pymoe.kernels._kernels import supported; print(*supported())").split() == ISAS
    assert sorted(build_script("x86_64").ISA_FLAGS) == sorted(["scalar", "avx2", *NEWER])
    real, standing_in = (next(root.glob("pymoe/kernels/_kernels.*.so")) for root in (ROOT, copy.folder))
    assert re.search(NEWER_INSTRUCTION, run("objdump", "-d", real))
    assert not re.search(NEWER_INSTRUCTION, run("objdump", "-d", standing_in))


@pytest.mark.parametrize("name", SELECTIONS)
def test_every_newer_set(copy, name):
    files, names = SELECTIONS[name]
    copy.test(*(f"tests/{file}" for file in files), "-k", f"avx and ({names})")


@pytest.mark.skipif("avx512_vnni" not in ISAS, reason="this CPU runs avx512_vnni itself")
def test_grids_without_vbmi(copy):
    copy.test("tests/kernels", "-k", "avx512_vnni and IQ", LACKS_VBMI="1")
