"""Build the Cython modules. Kernel files are compiled once for each instruction set; nothing else gets such flags."""

import os
import platform
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Contraction is off so that results depend on the source alone, not on what the compiler chose to fuse.
C_FLAGS = ["-std=c11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
# Python's own flags make signed overflow wrap, which costs address arithmetic in every loop.
OWN_FLAGS = ["-Wall", "-Wextra", "-fno-wrapv"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86_FLAGS = {
    "avx2": AVX2,
    "avx2_vnni": [*AVX2, "-DPM_AVX_VNNI"],
    "avx512": AVX512,
    "avx512_vnni": [*AVX512, "-mavx512vnni"],
}
# One file gets a further copy, which avx512_vnni takes where the CPU allows.
GRID_FLAGS = {"avx512_vbmi": [*X86_FLAGS["avx512_vnni"], "-mavx512vbmi", "-mgfni"]}
# On Arm, gcc moves loads up before it allocates registers, and tiles then spill. Clang has no such pass.
NEON = ["-fno-schedule-insns", "-Wno-ignored-optimization-argument"]
ARM_FLAGS = {
    "neon": [*NEON, "-march=armv8-a"],
    "neon_dot": [*NEON, "-march=armv8.2-a+dotprod"],
    "neon_i8mm": [*NEON, "-march=armv8.2-a+dotprod+i8mm"],
}
MACHINE_FLAGS = {"x86_64": X86_FLAGS, "amd64": X86_FLAGS, "aarch64": ARM_FLAGS, "arm64": ARM_FLAGS}
MACHINE = sysconfig.get_platform().rsplit("-", 1)[-1]
if MACHINE.startswith("universal"):  # one set of flags cannot serve two architectures, so build for this Mac's alone
    MACHINE = platform.machine()
    os.environ.setdefault("ARCHFLAGS", f"-arch {MACHINE}")
    os.environ.setdefault("_PYTHON_HOST_PLATFORM", f"macosx-11.0-{MACHINE}")
if MACHINE not in MACHINE_FLAGS:
    print(f"warning: pymoe has only scalar kernels for {MACHINE}, which are about four times slower", file=sys.stderr)
ISA_FLAGS = {"scalar": ["-DPM_PORTABLE"], **MACHINE_FLAGS.get(MACHINE, {})}

# One wheel then serves every later Python. Earlier ones, and those without the GIL, lack that interface's buffers.
IS_STABLE = sys.version_info >= (3, 11) and not sysconfig.get_config_var("Py_GIL_DISABLED")
# MSVC lacks the vector types that the kernels are written with. The package ziglang has a clang, and needs no SDK.
WINDOWS_COMPILER = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu", "-fno-sanitize=undefined"]
IS_WINDOWS = sysconfig.get_platform().startswith("win")
# Its headers and import library. To build on another system, name a copy, and set _PYTHON_HOST_PLATFORM=win-amd64.
WINDOWS_PYTHON = Path(os.environ.get("PYMOE_WINDOWS_PYTHON", sys.base_prefix))

MODULES = {
    "_kernels": ["csrc/dispatch.c", *sorted(glob("csrc/kernels/*.c"))],
    "_runtime": ["csrc/bandwidth.c", "csrc/pool.c", "csrc/run.c", "csrc/system.c", *sorted(glob("csrc/ops/*.c"))],
    "_quantize": sorted(glob("csrc/quantize/*.c")),
}


def variants(source: str) -> dict[str, list[str]]:
    """The flags for each copy of a source file, by the folder that its object goes in."""
    if Path(source).parent == Path("csrc/kernels"):
        further = GRID_FLAGS if "avx512_vnni" in ISA_FLAGS and Path(source).stem == "grid_formats" else {}
        return {isa: [*OWN_FLAGS, *flags, f"-DPM_ISA={isa}"] for isa, flags in (ISA_FLAGS | further).items()}
    if Path(source).name == "dispatch.c":
        listed = " ".join(f"each({isa})" for isa in ISA_FLAGS)
        return {"": [*OWN_FLAGS, f"-DPM_ISAS(each)={listed}", *(f"-DPM_HAS_{isa}" for isa in ISA_FLAGS)]}
    return {"": OWN_FLAGS if source.startswith("csrc") else []}


class ParallelBuild(build_ext):
    """Compile each file with its own flags, on every core."""

    def get_ext_filename(self, name: str) -> str:
        return os.path.join(*name.split(".")) + ".pyd" if IS_WINDOWS and IS_STABLE else super().get_ext_filename(name)

    def build_extension(self, extension: Extension) -> None:
        module = Path(self.get_ext_fullpath(extension.name))
        newest = max(map(os.path.getmtime, [*extension.sources, *extension.depends]))
        if not self.force and module.exists() and module.stat().st_mtime > newest:
            return
        jobs = [(source, *variant) for source in extension.sources for variant in variants(source).items()]
        with ThreadPoolExecutor(os.cpu_count()) as workers:
            objects = list(workers.map(lambda job: self._compile(*job), jobs))
        module.parent.mkdir(parents=True, exist_ok=True)
        if IS_WINDOWS:
            python = Path(WINDOWS_PYTHON, "libs", f"python3{'' if IS_STABLE else sys.version_info.minor}.lib")
            library = Path(self.build_temp, f"{module.stem}.dll")  # apart, since the linker leaves more beside it
            subprocess.run([*WINDOWS_COMPILER, "-shared", "-s", *objects, python, "-o", library], check=True)
            self.copy_file(str(library), str(module))
        else:
            self.compiler.link_shared_object(objects, str(module), libraries=["m"], extra_postargs=["-pthread"])

    def _compile(self, source: str, folder: str, own_flags: list[str]) -> str:
        folder, flags = os.path.join(self.build_temp, folder), [*C_FLAGS, *own_flags, "-Icsrc"]
        flags += ["-DPy_LIMITED_API=0x030B0000"] * (IS_STABLE and not source.startswith("csrc"))
        if not IS_WINDOWS:
            return self.compiler.compile([source], output_dir=folder, extra_postargs=[*flags, "-pthread"])[0]
        (target := Path(folder, source).with_suffix(".obj")).parent.mkdir(parents=True, exist_ok=True)
        flags += [f"-I{WINDOWS_PYTHON / 'include'}", "-DMS_WIN64"]
        subprocess.run([*WINDOWS_COMPILER, *flags, "-c", source, "-o", target], check=True)
        return str(target)


def main() -> None:
    headers = glob("csrc/**/*.h", recursive=True)
    extensions = [
        Extension(
            f"pymoe.kernels.{name}", [f"pymoe/kernels/{name}.pyx", *sources], depends=headers, py_limited_api=IS_STABLE
        )
        for name, sources in MODULES.items()
    ]
    setup(
        ext_modules=cythonize(extensions, build_dir="build", compiler_directives={"language_level": 3}),
        cmdclass={"build_ext": ParallelBuild},
        options={"bdist_wheel": {"py_limited_api": "cp311"}} if IS_STABLE else {},
    )


if __name__ == "__main__":
    main()
