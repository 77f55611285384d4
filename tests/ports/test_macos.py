"""The C, compiled by clang against macOS's headers. Nothing here can run it."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from toolchains import ROOT, build_script, run

#: zig takes features by a processor's name, and not by -march.
CPUS = {"neon": "generic", "neon_dot": "apple_m1", "neon_i8mm": "apple_m2"}

pytestmark = pytest.mark.slow


def test_everything_compiles_for_apple_silicon_without_a_warning(tmp_path):
    pytest.importorskip("ziglang")
    script = build_script("arm64")
    script.ISA_FLAGS |= {isa: [f"-mcpu={cpu}"] for isa, cpu in CPUS.items()}
    jobs = {
        tmp_path / f"{source.replace('/', '-')}-{isa}.o": [source, *flags]
        for sources in script.MODULES.values()
        for source in sources
        for isa, flags in script.variants(source).items()
    }
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-macos.11.0"]
    options = {
        "cwd": ROOT,
        "env": os.environ | {f"ZIG_{kind}_CACHE_DIR": str(tmp_path) for kind in ("LOCAL", "GLOBAL")},
    }
    common = [*zig, *script.C_FLAGS, "-Icsrc", "-Werror", "-c"]
    with ThreadPoolExecutor(os.cpu_count()) as workers:
        list(workers.map(lambda target: run(*common, *jobs[target], "-o", target, **options), jobs))
    run(*zig, "-shared", *jobs, "-o", tmp_path / "pymoe.dylib", **options)
    assert (tmp_path / "pymoe.dylib").read_bytes()[:8].hex() == "cffaedfe0c000001"  # Mach-O, arm64
