"""Build the Cython modules. Each instruction set's kernels get their own flags; nothing else gets any."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Contraction is off so that results depend on the source alone, not on what the compiler chose to fuse.
C_FLAGS = ["-std=c11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-pthread"]
WARNINGS = ["-Wall", "-Wextra"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86_FLAGS = {
    "avx2": AVX2,
    "avx2_vnni": [*AVX2, "-mavxvnni"],
    "avx512": AVX512,
    "avx512_vnni": [*AVX512, "-mavx512vnni"],
}
ISA_FLAGS = {"scalar": [], **{"x86_64": X86_FLAGS}.get(platform.machine(), {})}

MODULES = {
    "_kernels": ["csrc/dispatch.c", *(f"csrc/isa/{name}.c" for name in ISA_FLAGS)],
    "_runtime": ["csrc/pool.c", "csrc/run.c", "csrc/platform.c", *sorted(glob("csrc/ops/*.c"))],
    "_quantize": sorted(glob("csrc/quantize/*.c")),
}


class ParallelBuild(build_ext):
    """Compile each file with its own flags, on every core."""

    def build_extensions(self) -> None:
        compile_files = self.compiler.compile

        def compile_apart(sources: list[str], extra_postargs: list[str], **options: object) -> list[str]:
            def compile_one(source: str) -> str:
                own = WARNINGS + ISA_FLAGS.get(Path(source).stem, []) if source.startswith("csrc") else []
                return compile_files([source], extra_postargs=extra_postargs + own, **options)[0]

            with ThreadPoolExecutor(os.cpu_count()) as workers:
                return list(workers.map(compile_one, sources))

        self.compiler.compile = compile_apart
        super().build_extensions()


extensions = [
    Extension(
        f"pymoe.{name}",
        [f"pymoe/{name}.pyx", *sources],
        include_dirs=["csrc"],
        depends=glob("csrc/**/*.h", recursive=True),
        extra_compile_args=C_FLAGS,
        extra_link_args=["-pthread"],
        libraries=["m"],
    )
    for name, sources in MODULES.items()
    if os.path.exists(f"pymoe/{name}.pyx")
]
setup(
    ext_modules=cythonize(extensions, build_dir="build", compiler_directives={"language_level": 3}),
    cmdclass={"build_ext": ParallelBuild},
)
