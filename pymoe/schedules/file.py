"""Schedule files: versioned JSON that names its model."""

import json
import os
from collections.abc import Mapping
from typing import Any

from pymoe.errors import ScheduleError
from pymoe.files.atomic import write_whole
from pymoe.files.text import read_text
from pymoe.schedules.schedule import Schedule

VERSION = 1
MAX_FILE_BYTES = 16 << 20
#: Where `pymoe schedule` keeps, in a GGUF file, the counts that were trained and a schedule's other parts.
TRAINED_KEY, SCHEDULE_KEY = "pymoe.trained_expert_used_count", "pymoe.schedule"

# The file's name for each of a schedule's mappings, which it holds as a list with one entry for each block.
_LISTS: dict[str, tuple[str, Any]] = {
    "floors": ("expert_floor", 0),
    "gains": ("expert_gain", 1),
    "banned": ("expert_ban", ()),
    "forced": ("expert_force", ()),
    "sizes": ("expert_size", ()),
}


def to_document(schedule: Schedule) -> dict[str, Any]:
    document = {"version": VERSION, "expert_layers": list(schedule), "expert_rescale": schedule.rescale}
    if schedule.spared:
        document["spared_tokens"] = schedule.spared
    for attribute, (name, neutral) in _LISTS.items():
        if by_layer := getattr(schedule, attribute):
            document[name] = [by_layer.get(layer, neutral) for layer in range(len(schedule))]
    return document


def write_schedule(
    path: str | os.PathLike[str], schedule: Schedule, model: Mapping[str, Any], notes: Mapping[str, Any] | None = None
) -> None:
    """`model` is the runner's `identity`. `notes` are further fields for people, which readers ignore."""
    fields = to_document(schedule) | {"model": dict(model)} | dict(notes or {})
    lines = (f"  {json.dumps(name)}: {json.dumps(value, ensure_ascii=False)}" for name, value in fields.items())
    with write_whole(path) as file:
        file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_schedule(path: str | os.PathLike[str], model: Mapping[str, Any]) -> dict[str, Any]:
    if not os.path.isfile(path):
        raise ScheduleError(f"there is no schedule file {os.fspath(path)!r:.200}")
    if os.path.getsize(path) > MAX_FILE_BYTES:
        raise ScheduleError(f"{path} is over {MAX_FILE_BYTES >> 20} MB, too large for a schedule file")
    return parse_document(read_text(path), os.fspath(path), model)


def parse_document(text: str, where: str, model: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `make_schedule`, which checks their values."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ScheduleError(f"{where} is not a schedule file: {error}") from None
    if not isinstance(document, dict) or not isinstance(document.get("expert_layers"), list):
        raise ScheduleError(f"{where} is not a schedule file: it lacks the list expert_layers")
    if type(document.get("version")) is not int or document["version"] != VERSION:
        raise ScheduleError(f"{where} has version {document.get('version')!r:.20}; this pymoe reads version {VERSION}")
    made_for = document.get("model", {})
    if not isinstance(made_for, dict):
        raise ScheduleError(f"{where} is not a schedule file: its model is not an object")
    # Names differ between converters, and a schedule suits every quantisation of its model.
    for field, ours in model.items():
        if field != "name" and made_for.get(field, ours) != ours:
            raise ScheduleError(
                f"{where} was made for another model, {made_for.get('name', 'unnamed')!r:.80}: "
                f"its {field} is {made_for[field]!r:.60}, and this one's is {ours!r}"
            )
    names = ("expert_layers", "expert_rescale", "spared_tokens", *(name for name, _ in _LISTS.values()))
    return {name: document[name] for name in names if name in document}
