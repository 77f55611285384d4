"""Other tests once more, on copies of the package that are built with gcc's sanitizers."""

import os
import platform
import shutil
import sys
from pathlib import Path

import pytest
from toolchains import ROOT, need, run

from pymoe.kernels._kernels import supported

BUILD = """
import sys, setup
isas, flags, sys.argv[1:] = sys.argv[1].split(), sys.argv[2:], ["-q", "build_ext", "--inplace"]
setup.ISA_FLAGS = {isa: setup.ISA_FLAGS[isa] for isa in isas}
setup.C_FLAGS += ["-O0"]  # Cython's code stays plain, and quick to compile
setup.OWN_FLAGS += ["-O1", "-g1", *flags]
setup.main()
"""
# AddressSanitizer knows where an allocation ends, but not where a mapping does.
TEST = """
import sys, numpy, pytest, pymoe.system
assert pymoe.system.__file__.startswith(sys.argv[1])
pymoe.system.reserve = lambda size, huge=True: numpy.zeros(size, numpy.uint8)
sys.exit(pytest.main(["-q", "-x", "--capture=sys", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""
OVERRUN = """
import numpy
from pymoe import ops
ops.dequantize(numpy.lib.stride_tricks.as_strided(numpy.zeros(34 * 63, numpy.uint8), [34 * 64]), "Q8_0")
"""
OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0:redzone=64:quarantine_size_mb=16:malloc_context_size=0",
    "TSAN_OPTIONS": "halt_on_error=1",
    "OPENBLAS_NUM_THREADS": "1",
}
ATTENTION = "tests/models/test_attention.py"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


class SanitizedCopy:
    def __init__(self, folder, library, isas, *flags):
        need("gcc")
        library = run("gcc", f"-print-file-name={library}").strip()
        if not Path(library).is_absolute():
            pytest.skip(f"needs gcc's {library}")
        for name in ("pymoe", "csrc", "tests"):
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
        for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
            shutil.copy2(ROOT / name, folder)
        # Cython's output is the same for every build. It is made again if it is out of date.
        for generated in ROOT.glob("build/pymoe/kernels/*.c"):
            (folder / "build/pymoe/kernels").mkdir(parents=True, exist_ok=True)
            shutil.copy2(generated, folder / "build/pymoe/kernels")
        plain = {name: value for name, value in os.environ.items() if name not in ("PYMOE_ISA", "PYTHONPATH")}
        building = plain | {"CC": "gcc", "LDFLAGS": " ".join(flags)}
        run(sys.executable, "-c", BUILD, " ".join(isas), *flags, cwd=folder, env=building)
        self.folder, self.settings = folder, [f"LD_PRELOAD={library}", *map("=".join, OPTIONS.items())]
        self.environment = plain

    def python(self, *arguments):
        command = [*_fixed_addresses(), "env", *self.settings, sys.executable, "-c", *arguments]
        return run(*command, cwd=self.folder, env=self.environment)

    def test(self, *arguments):
        assert " passed" in self.python(TEST, self.folder, f"--basetemp={self.folder / 'temporary'}", *arguments)


def _fixed_addresses():
    """Older sanitizers cannot start where addresses are as random as recent kernels make them."""
    command = ["setarch", platform.machine(), "-R"]
    try:
        run(*command, "true")
    except (OSError, AssertionError):
        return []
    return command


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    flags = "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-sanitize-address-use-after-scope"
    isas = dict.fromkeys(["scalar", supported()[-1]])
    return SanitizedCopy(tmp_path_factory.mktemp("address"), "libasan.so", isas, *flags)


def test_an_overrun_in_a_kernel_is_caught(checked):
    with pytest.raises(AssertionError, match="heap-buffer-overflow"):
        checked.python(OVERRUN)


@pytest.mark.parametrize(
    "tests",
    [
        ["tests/kernels", "-k", "not (every_count or each_pick or threads_and_strides)"],
        ["tests/models/test_golden.py", "tests/models/test_reference.py", "-k", "logits_match or odd_sizes"],
        [ATTENTION, "-k", "(sliding or values) and not (i16-q8_0 or f16-f16)"],
        ["tests/models/test_sparse.py", "tests/families", "-k", "not scalar and (pool or (by_token and (4 or 5)))"],
    ],
    ids=["kernels", "models", "attention", "sparse"],
)
def test_no_bad_addresses_and_nothing_undefined(checked, tests):
    checked.test(*tests)


def test_no_races(tmp_path):
    copy = SanitizedCopy(tmp_path, "libtsan.so", supported()[-1:], "-fsanitize=thread")
    assert all(b"__tsan_write" in module.read_bytes() for module in tmp_path.glob("pymoe/kernels/_[kr]*.so"))
    copy.test("tests/ports/crowded.py")
