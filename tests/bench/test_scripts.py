"""Each script under bench/ runs to its end, at a tiny size. What it measures is not judged."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
from encoders import Encoder
from golden_checkpoints import unpack_checkpoint
from golden_models import model_path

ROOT = Path(__file__).parents[2]
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])


class Run(NamedTuple):
    #: The script and its arguments.
    line: str
    #: A pattern for what it prints at its end, or for the name of a file that it writes.
    result: str
    #: Programs or modules.
    needs: str = ""
    launcher: str = ""

    @property
    def script(self):
        return self.line.split()[0]


RUNS = [
    Run("adapter {model} -n 2", "a step takes"),
    Run("compare --model Tiny={model} --rows threads -p 2 -n 0 -t 1 -r 1 --results r.json --page p.md", "Prefill 2"),
    Run("drafts {model} -n 4 -r 1", r"\d"),
    Run("drafts {model} -md {model} --acceptance 0.8 -n 4 -r 1", r"0\.8.*\d"),
    Run("embeddings {encoder} -f {text} --passages 4 --words 4 -t 1 -r 1", r"pymoe +\| +[\d,.]+ \|"),
    Run("frontier {model} --prose {text} --budgets 200K --chunks 1 -c 32 --chart c.svg", r"KL \d"),
    Run("full_size gemma4-assistant random.gguf --layers 1", r"random\.gguf"),
    Run("generation {model} -t 1 -n 4 -r 1", "Median tokens a second"),
    Run("head {model} {text} --positions 20", "running ahead"),
    Run("instructions --format Q8_0", r"\| Q8_0 \| \d", "aarch64-linux-gnu-gcc qemu-aarch64 qemu-x86_64"),
    Run("kernels --isa scalar --format Q8_0", r"\| Q8_0 \| \d"),
    Run("offload quality {model} --budget 20M -f {text} -t 1 -n 4 --leads 0.5", r"KL \d"),
    Run("offload speed {model} --budget 20M -t 1 -n 2 -p 2", "peak"),
    Run("offload_torch offload:float32:Q8_0 --checkpoint {checkpoint} -t 1 -n 2 -r 1", r"Q8_0 \| \d", "torch"),
    Run("packing {model} -t 1 -p 2 -n 2 -r 1", "the peak is"),
    Run("prune_quality {model} -f {text} --keep 6 --chunks 1 -c 32 --seeds 1 -t 1", r"seed 0 \| \d"),
    Run("quality_curve {model} --prose {text} --budgets 0.5 --chunks 1 -c 32 -t 1 --chart c.svg", "Rounding alone"),
    Run("quantised_routing {model} {model} -f {text} --chunks 1 -c 32 -t 1", r"replayed \| 0\.0000"),
    Run("ranks {model} --rounds 1", "estimate for", "mpi4py mpiexec", launcher="mpiexec -n 2"),
    Run("replay {model} --threads 2 8 --steps 1 --depth 2", r" 8 \| +\d"),
    Run("restart {model} -f {text} -p 300 -n 2 -t 1", "299 of them restored"),
    Run("scaling {model} --scale 0.002", r"\| Calibration \|"),
    Run("serve load {model} -t 1 --requests 12 --clients 2", "resident MB"),
    Run("serve speed {model} -t 1 -n 4 -r 1", "8 streams"),
]


def test_every_script_has_a_run():
    assert {run.script for run in RUNS} == {path.stem for path in ROOT.glob("bench/*.py")}


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.script)
def test_a_script_runs(run, tmp_path):
    if missing := [name for name in run.needs.split() if not (shutil.which(name, path=PATH) or find_spec(name))]:
        pytest.skip(f"needs {' and '.join(missing)}")
    inputs = {"model": model_path("granitemoe"), "text": ROOT / "pymoe/quality/calibration.txt"}
    inputs["checkpoint"] = unpack_checkpoint("granitemoe", tmp_path / "checkpoint")
    (inputs["checkpoint"] / "chat_template.jinja").write_text("{{ messages[0].content }}")
    inputs["encoder"] = Encoder("bert").write(tmp_path / "encoder")
    words = [word.format(**inputs) for word in f"bench.{run.line}".split()]
    command = [*run.launcher.split(), sys.executable, "-m", *words]
    environment = os.environ | {"PATH": PATH, "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    environment["PYMOE_CACHE"] = str(tmp_path / "cache")
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    # At this size a target for speed or memory means nothing.
    assert done.returncode == 0 or ("MISSED" in done.stdout and "Traceback" not in done.stderr), done.stderr
    assert re.search(run.result, done.stdout + " ".join(os.listdir(tmp_path))), done.stdout
