"""Other builds of the C, with the sources and flags that setup.py gives."""

import importlib.util
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def need(*tools):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(missing)}; .ci/run names the packages")


def run(*command, **options):
    """The output of a command that must succeed."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert done.returncode == 0, f"{' '.join(map(str, command))} ended with {done.returncode}:\n{done.stdout}"
    return done.stdout


def build_script(machine):
    """setup.py as a module, as it is on Linux on such a machine."""
    spec = importlib.util.spec_from_file_location("setup", ROOT / "setup.py")
    script = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        patch.setenv("_PYTHON_HOST_PLATFORM", f"linux-{machine}")
        spec.loader.exec_module(script)
    return script


def build_guest(compiler, machine, isas, folder):
    """Link guest.c with the runtime and some instruction sets' kernels. A warning is an error."""
    script = build_script(machine)
    script.ISA_FLAGS = {isa: script.ISA_FLAGS[isa] for isa in isas}
    sources = [*script.MODULES["_kernels"], *script.MODULES["_runtime"], "tests/ports/guest.c"]
    jobs = {
        folder / f"{source.replace('/', '-')}-{isa}.o": [source, *flags, "-Wno-unused-function"]
        for source in sources
        for isa, flags in script.variants(source).items()
    }
    common = [*compiler, *script.C_FLAGS, "-Icsrc", "-fPIC", "-Werror", "-c"]
    with ThreadPoolExecutor(os.cpu_count()) as workers:
        list(workers.map(lambda target: run(*common, *jobs[target], "-o", target, cwd=ROOT), jobs))
    run(*compiler, "-static-pie", "-pthread", *jobs, "-lm", "-o", folder / "guest")
    return folder / "guest"
