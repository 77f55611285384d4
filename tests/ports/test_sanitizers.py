"""Other tests once more, on copies of the package that are built with gcc's sanitizers."""

import platform
import sys
from pathlib import Path

import pytest
from package_copy import PackageCopy
from toolchains import need, run

from pymoe.kernels._kernels import supported

# AddressSanitizer knows where an allocation ends, but not where a mapping does.
NO_MAPPINGS = """
import numpy, pymoe.system
pymoe.system.reserve = lambda size, huge=True: numpy.zeros(size, numpy.uint8)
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

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]


def sanitized_copy(folder, library, isas, *flags):
    need("gcc")
    library = run("gcc", f"-print-file-name={library}").strip()
    if not Path(library).is_absolute():
        pytest.skip(f"needs gcc's {library}")
    copy = PackageCopy(folder)
    changes = f"setup.ISA_FLAGS = {{isa: setup.ISA_FLAGS[isa] for isa in {isas}}}\n"
    copy.build(changes + f"setup.OWN_FLAGS += {['-g1', *flags]}", LDFLAGS=" ".join(flags))
    copy.launcher = [*_fixed_addresses(), "env", f"LD_PRELOAD={library}", *map("=".join, OPTIONS.items())]
    return copy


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
    isas = ["scalar", supported()[-1]]
    return sanitized_copy(tmp_path_factory.mktemp("address"), "libasan.so", isas, *flags)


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
    checked.test(*tests, changes=NO_MAPPINGS)


def test_no_races(tmp_path):
    copy = sanitized_copy(tmp_path, "libtsan.so", supported()[-1:], "-fsanitize=thread")
    assert all(b"__tsan_write" in module.read_bytes() for module in tmp_path.glob("pymoe/kernels/_[kr]*.so"))
    copy.test("tests/ports/crowded.py", changes=NO_MAPPINGS)
