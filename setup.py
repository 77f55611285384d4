"""Build the Cython modules. Kernel files are compiled once for each instruction set; nothing else gets such flags."""

import os
import platform
import sys
import sysconfig
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Contraction is off so that results depend on the source alone, not on what the compiler chose to fuse.
C_FLAGS = ["-std=c11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-pthread"]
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
MACHINE_FLAGS = {"x86_64": X86_FLAGS, "aarch64": ARM_FLAGS, "arm64": ARM_FLAGS}
MACHINE = sysconfig.get_platform().rsplit("-", 1)[-1]
if MACHINE.startswith("universal"):  # one set of flags cannot serve two architectures, so build for this Mac's alone
    MACHINE = platform.machine()
    os.environ.setdefault("ARCHFLAGS", f"-arch {MACHINE}")
    os.environ.setdefault("_PYTHON_HOST_PLATFORM", f"macosx-11.0-{MACHINE}")
if MACHINE not in MACHINE_FLAGS:
    print(f"warning: pymoe has only scalar kernels for {MACHINE}, which are about four times slower", file=sys.stderr)
ISA_FLAGS = {"scalar": ["-DPM_PORTABLE"], **MACHINE_FLAGS.get(MACHINE, {})}

MODULES = {
    "_kernels": ["csrc/dispatch.c", *sorted(glob("csrc/kernels/*.c"))],
    "_runtime": ["csrc/bandwidth.c", "csrc/pool.c", "csrc/run.c", *sorted(glob("csrc/ops/*.c"))],
    "_quantize": sorted(glob("csrc/quantize/*.c")),
}


def variants(source: str) -> dict[str, list[str]]:
    """The flags for each copy of a source file, by the folder that its object goes in."""
    if Path(source).parent == Path("csrc/kernels"):
        further = GRID_FLAGS if "avx512_vnni" in ISA_FLAGS and Path(source).stem == "grid_formats" else {}
        return {isa: [*OWN_FLAGS, *flags, f"-DPM_ISA={isa}"] for isa, flags in (ISA_FLAGS | further).items()}
    if source == "csrc/dispatch.c":
        listed = " ".join(f"each({isa})" for isa in ISA_FLAGS)
        return {"": [*OWN_FLAGS, f"-DPM_ISAS(each)={listed}", *(f"-DPM_HAS_{isa}" for isa in ISA_FLAGS)]}
    return {"": OWN_FLAGS if source.startswith("csrc") else []}


class ParallelBuild(build_ext):
    """Compile each file with its own flags, on every core."""

    def build_extensions(self) -> None:
        compile_files: Callable[..., list[str]] = self.compiler.compile

        def compile_apart(sources: list[str], output_dir: str, extra_postargs: list[str], **rest: object) -> list[str]:
            def compile_one(job: tuple[str, str, list[str]]) -> str:
                source, folder, flags = job
                to = os.path.join(output_dir, folder)
                return compile_files([source], output_dir=to, extra_postargs=extra_postargs + flags, **rest)[0]

            jobs = [(source, *variant) for source in sources for variant in variants(source).items()]
            with ThreadPoolExecutor(os.cpu_count()) as workers:
                return list(workers.map(compile_one, jobs))

        self.compiler.compile = compile_apart
        super().build_extensions()


def main() -> None:
    extensions = [
        Extension(
            f"pymoe.kernels.{name}",
            [f"pymoe/kernels/{name}.pyx", *sources],
            include_dirs=["csrc"],
            depends=glob("csrc/**/*.h", recursive=True),
            extra_compile_args=C_FLAGS,
            extra_link_args=["-pthread"],
            libraries=["m"],
        )
        for name, sources in MODULES.items()
    ]
    setup(
        ext_modules=cythonize(extensions, build_dir="build", compiler_directives={"language_level": 3}),
        cmdclass={"build_ext": ParallelBuild},
    )


if __name__ == "__main__":
    main()
