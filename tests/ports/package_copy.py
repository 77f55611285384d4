"""A copy of the package and its tests, to build in some other way."""

import os
import shutil
import sys

from toolchains import ROOT, run

BUILD = """
import sys, setup
{changes}
sys.argv[1:] = ["-q", "build_ext", "--inplace"]
setup.C_FLAGS += ["-O0"]  # Cython's code stays plain, and quick to compile
setup.OWN_FLAGS += ["-O1"]
setup.main()
"""
TEST = """
import os, sys, pytest, pymoe
assert pymoe.__file__.startswith(os.getcwd())
{changes}
sys.exit(pytest.main(["-q", "-x", "--capture=sys", "-p", "no:cacheprovider", "--basetemp=temporary", *sys.argv[1:]]))
"""


class PackageCopy:
    def __init__(self, folder):
        for name in ("pymoe", "csrc", "tests"):
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
        for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
            shutil.copy2(ROOT / name, folder)
        # Cython's output is the same for every build. It is made again if it is out of date.
        for generated in ROOT.glob("build/pymoe/kernels/*.c"):
            (folder / "build/pymoe/kernels").mkdir(parents=True, exist_ok=True)
            shutil.copy2(generated, folder / "build/pymoe/kernels")
        self.folder = folder
        #: The words of a command that starts the interpreter.
        self.launcher = []

    def build(self, changes, **variables):
        """`changes` is code that alters the module `setup`."""
        self._run([], BUILD.format(changes=changes), CC="gcc", **variables)

    def python(self, code, *arguments, **variables):
        return self._run(self.launcher, code, *arguments, **variables)

    def test(self, *arguments, changes="", **variables):
        """Run pytest, after the code `changes`."""
        assert " passed" in self.python(TEST.format(changes=changes), *arguments, **variables)

    def _run(self, launcher, code, *arguments, **variables):
        plain = {name: value for name, value in os.environ.items() if name not in ("PYMOE_ISA", "PYTHONPATH")}
        return run(*launcher, sys.executable, "-c", code, *arguments, cwd=self.folder, env=plain | variables)
