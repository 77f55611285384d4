"""Running another engine's llama-bench, and reading its times."""

import json
import os
import re
import shutil
import statistics
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pymoe.benchmark.plan import Case, Plan
from pymoe.errors import InputError, PymoeError
from pymoe.system import split_command

_HELP_SECONDS = 30
#: The fields of llama-bench's rows that hold results. Any other that varies within a test is a setting.
_RESULT = re.compile(r"seconds|test_time|.*_(ns|ts)")


class Report(NamedTuple):
    """A peer's fastest setting in one test."""

    seconds: Sequence[float]
    #: The fields in which it differs from the others that were tried, such as `flash_attn=1 repack=0`.
    best_setting: str | None = None
    version: str | None = None
    type_k: str | None = None
    type_v: str | None = None


class Peer:
    """`command` is a path, with any flags after it. It is split as a shell would, but no shell runs it."""

    def __init__(self, command: str) -> None:
        self.name = command.strip()
        try:
            words = [command] if os.path.isfile(command) else split_command(command)
        except ValueError as error:
            raise InputError(f"cannot read the peer {command!r}: {str(error).lower()}") from None
        if not words or not (program := shutil.which(os.path.expanduser(words[0]))):
            raise InputError(f"the peer {command!r} is no program that can be run; expected the path of a llama-bench")
        self._program, self._flags = program, words[1:]
        usage = self._run(["--help"], _HELP_SECONDS)
        options = set(re.findall(r"(?<![\w-])-\w+", usage.stdout + usage.stderr))
        self._has_depth, self._has_gp = "-d" in options, "-gp" in options

    def check(self, plan: Plan) -> None:
        if any(case.n_gen and case.n_depth and case.is_plain for case in plan) and not (
            self._has_depth or self._has_gp
        ):
            raise InputError(f"the peer {self.name} has neither -d nor -gp, so it cannot time decode at a depth")

    def derives(self, case: Case) -> bool:
        """Without -d, prefill at a depth is the time for depth and prompt together, less that for the depth."""
        return bool(case.n_prompt and case.n_depth and not self._has_depth)

    def run(self, model: Path, plan: Plan, cache_types: Sequence[str]) -> dict[Case, Report]:
        """Each case that llama-bench has, from one process."""
        if not (cases := [case for case in plan if case.is_plain]):
            return {}
        common = ["-m", str(model), "-t", str(plan.threads), "-r", str(plan.repetitions), "-o", "json"]
        result = self._run([*common, *self._lengths(cases), *self._cache_flags(cache_types), *self._flags])
        if result.returncode:
            lines = result.stderr.strip().splitlines() or ["no message"]
            reason = next((line for line in lines if "error" in line.lower()), lines[-1])
            raise PymoeError(f"the peer {self.name} failed with status {result.returncode}: {reason:.200}")
        found = self._rows_by_case(result.stdout)

        def reported(case: Case) -> Report:
            if case not in found:
                raise PymoeError(f"the peer {self.name} reported no time for {case.label} at -t {case.n_threads}")
            return _fastest(found[case])

        def difference(case: Case) -> Report:
            whole, before = (reported(Case(n, 0, 0, case.n_threads)) for n in (case.positions.stop, case.n_depth))
            return whole._replace(seconds=[a - b for a, b in zip(whole.seconds, before.seconds, strict=False)])

        return {case: difference(case) if self.derives(case) else reported(case) for case in cases}

    def _lengths(self, cases: list[Case]) -> list[str]:
        if self._has_depth:
            prompts, gens, depths, *_ = zip(*cases, strict=True)
            return ["-p", _joined(filter(None, prompts)), "-n", _joined(filter(None, gens)), "-d", _joined(depths)]
        ends = [length for case in cases if case.n_prompt for length in (case.n_depth, case.positions.stop) if length]
        flags = ["-p", _joined(ends), "-n", _joined(case.n_gen for case in cases if case.n_gen and not case.n_depth)]
        for pair in (f"{case.n_depth},{case.n_gen}" for case in cases if case.n_gen and case.n_depth):
            flags += ["-gp", pair]
        return flags

    def _cache_flags(self, types: Sequence[str]) -> list[str]:
        """Our cache types, unless the peer has flags of its own for them. Its default, f16, is the match for i16."""
        flags = []
        for part, type in zip("kv", types, strict=True):
            if type != "i16" and not {f"-ct{part}", f"--cache-type-{part}"} & set(self._flags):
                flags += [f"-ct{part}", type]
        return flags

    def _rows_by_case(self, output: str) -> dict[Case, list[dict[str, Any]]]:
        """Flags such as `-fa 0,1` give several for a case. Each gets its `seconds`."""
        found: dict[Case, list[dict[str, Any]]] = {}
        for row in _objects(output):
            with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
                case = Case(int(row["n_prompt"]), int(row["n_gen"]), int(row.get("n_depth", 0)), int(row["n_threads"]))
                if case.n_prompt and case.n_gen and not self._has_depth:  # -gp, which times only the decode
                    case = Case(0, case.n_gen, case.n_prompt, case.n_threads)
                row["seconds"] = [case.tokens / speed for speed in row.get("samples_ts") or [row["avg_ts"]]]
                found.setdefault(case, []).append(row)
        return found

    def _run(self, arguments: list[str], timeout: float | None = None) -> subprocess.CompletedProcess[str]:
        command = [self._program, *arguments]
        try:
            return subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=timeout
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise PymoeError(f"cannot run the peer {self.name}: {error}") from None


def _fastest(rows: list[dict[str, Any]]) -> Report:
    best = min(rows, key=lambda row: statistics.median(row["seconds"]))
    varied = [name for name in best if not _RESULT.fullmatch(name) and any(row.get(name) != best[name] for row in rows)]
    setting = " ".join(f"{name}={int(best[name]) if isinstance(best[name], bool) else best[name]}" for name in varied)
    version = f"{best.get('build_commit', '')} ({best['build_number']})" if "build_number" in best else None
    types = (str(best[name]) if name in best else None for name in ("type_k", "type_v"))
    return Report(best["seconds"], setting or None, version, *types)


def _joined(numbers: Iterable[int]) -> str:
    return ",".join(map(str, dict.fromkeys(numbers))) or "0"


def _objects(output: str) -> Iterator[dict[str, Any]]:
    """Some builds print notes between the rows, so that the whole is not JSON."""
    for opening in re.finditer(r"\{", output):
        with suppress(ValueError):
            yield json.JSONDecoder().raw_decode(output, opening.start())[0]
