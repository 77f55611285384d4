"""Running another engine's llama-bench, and reading its times."""

import json
import os
import re
import shlex
import shutil
import statistics
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pymoe.benchmark.plan import Case, Plan
from pymoe.errors import InputError, PymoeError

_HELP_SECONDS = 30


class Peer:
    """`command` is a path, with any flags after it. It is split as a shell would, but no shell runs it."""

    def __init__(self, command: str) -> None:
        self.name = command.strip()
        try:
            words = [command] if os.path.isfile(command) else shlex.split(command)
        except ValueError as error:
            raise InputError(f"cannot read the peer {command!r}: {str(error).lower()}") from None
        if not words or not (program := shutil.which(os.path.expanduser(words[0]))):
            raise InputError(f"the peer {command!r} is no program that can be run; expected the path of a llama-bench")
        self._program, self._flags = program, words[1:]
        usage = self._run(["--help"], _HELP_SECONDS)
        options = set(re.findall(r"(?<![\w-])-\w+", usage.stdout + usage.stderr))
        self._has_depth, self._has_gp = "-d" in options, "-gp" in options

    def check(self, plan: Plan) -> None:
        if any(case.n_gen and case.n_depth for case in plan) and not (self._has_depth or self._has_gp):
            raise InputError(f"the peer {self.name} has neither -d nor -gp, so it cannot time decode at a depth")

    def derives(self, case: Case) -> bool:
        """Without -d, prefill at a depth is the time for depth and prompt together, less that for the depth."""
        return bool(case.n_prompt and case.n_depth and not self._has_depth)

    def seconds(self, model: Path, plan: Plan) -> dict[Case, list[float]]:
        """Each repetition of each case, from one process."""
        common = ["-m", str(model), "-t", _joined(plan.threads), "-r", str(plan.repetitions), "-o", "json"]
        result = self._run([*common, *self._lengths(plan), *self._flags])
        if result.returncode:
            lines = result.stderr.strip().splitlines() or ["no message"]
            reason = next((line for line in lines if "error" in line.lower()), lines[-1])
            raise PymoeError(f"the peer {self.name} failed with status {result.returncode}: {reason:.200}")
        found = self._fastest_settings(result.stdout)

        def reported(case: Case) -> list[float]:
            if case not in found:
                raise PymoeError(f"the peer {self.name} reported no time for {case.label} at -t {case.n_threads}")
            return found[case]

        def difference(case: Case) -> list[float]:
            whole, before = (Case(n, 0, 0, case.n_threads) for n in (case.positions.stop, case.n_depth))
            return [longer - shorter for longer, shorter in zip(reported(whole), reported(before), strict=False)]

        return {case: difference(case) if self.derives(case) else reported(case) for case in plan}

    def _lengths(self, plan: Plan) -> list[str]:
        if self._has_depth:
            return ["-p", _joined(plan.prompts), "-n", _joined(plan.gens), "-d", _joined(plan.depths)]
        prompts = [length for case in plan if case.n_prompt for length in (case.n_depth, case.positions.stop) if length]
        flags = ["-p", _joined(prompts), "-n", _joined(plan.gens if 0 in plan.depths else ())]
        for pair in dict.fromkeys(f"{case.n_depth},{case.n_gen}" for case in plan if case.n_gen and case.n_depth):
            flags += ["-gp", pair]
        return flags

    def _fastest_settings(self, output: str) -> dict[Case, list[float]]:
        """Flags such as `-fa 0,1` give several rows for a case, of which the fastest counts."""
        found: dict[Case, list[float]] = {}
        for row in _objects(output):
            with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
                case = Case(int(row["n_prompt"]), int(row["n_gen"]), int(row.get("n_depth", 0)), int(row["n_threads"]))
                if case.n_prompt and case.n_gen and not self._has_depth:  # -gp, which times only the decode
                    case = Case(0, case.n_gen, case.n_prompt, case.n_threads)
                seconds = [case.tokens / speed for speed in row.get("samples_ts") or [row["avg_ts"]]]
                found[case] = min(seconds, found.get(case, seconds), key=statistics.median)
        return found

    def _run(self, arguments: list[str], timeout: float | None = None) -> subprocess.CompletedProcess[str]:
        command = [self._program, *arguments]
        try:
            return subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=timeout
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise PymoeError(f"cannot run the peer {self.name}: {error}") from None


def _joined(numbers: Iterable[int]) -> str:
    return ",".join(map(str, dict.fromkeys(numbers))) or "0"


def _objects(output: str) -> Iterator[dict[str, Any]]:
    """Some builds print notes between the rows, so that the whole is not JSON."""
    for opening in re.finditer(r"\{", output):
        with suppress(ValueError):
            yield json.JSONDecoder().raw_decode(output, opening.start())[0]
