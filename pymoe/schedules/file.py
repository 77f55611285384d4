"""Reading schedule files: versioned JSON that names its model."""

import difflib
import json
import os
import warnings
from collections.abc import Mapping
from typing import Any

from pymoe.errors import ScheduleError
from pymoe.files.text import read_text
from pymoe.schedules.schedule import FILE_LISTS, VERSION

MAX_FILE_BYTES = 16 << 20
#: Where `pymoe schedule` keeps, in a GGUF file, the counts that were trained and a schedule's other parts.
TRAINED_KEY, SCHEDULE_KEY = "pymoe.trained_expert_used_count", "pymoe.schedule"
#: The counts, where the architecture's own key keeps the trained ones for other engines.
COUNTS_KEY = "pymoe.expert_layers"


class Stored(dict[str, Any]):
    """A stored schedule, as arguments for `ScheduleRules.make`, which checks their values."""


def read_schedule(path: str | os.PathLike[str], model: Mapping[str, Any]) -> Stored:
    if not os.path.isfile(path):
        raise ScheduleError(f"there is no schedule file {os.fspath(path)!r:.200}")
    if os.path.getsize(path) > MAX_FILE_BYTES:
        raise ScheduleError(f"{path} is over {MAX_FILE_BYTES >> 20} MB, too large for a schedule file")
    return parse_document(read_text(path), os.fspath(path), model)


def parse_document(text: str, where: str, model: Mapping[str, Any]) -> Stored:
    """`where` names the text in errors. A schedule that was made for another `model` is refused."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ScheduleError(f"{where} is not a schedule file: {error}") from None
    stored = _fields(document, where, model)
    if (prompt := stored.get("prompt_schedule")) is not None:
        stored["prompt_schedule"] = _fields(prompt, f"the prompt_schedule of {where}", model)
        if "prompt_schedule" in stored["prompt_schedule"]:
            raise ScheduleError(f"the prompt_schedule of {where} has a prompt_schedule itself")
    return stored


def _fields(document: Any, where: str, model: Mapping[str, Any]) -> Stored:
    if not isinstance(document, dict) or not isinstance(document.get("expert_layers"), list):
        raise ScheduleError(f"{where} is not a schedule file: it lacks the list expert_layers")
    if type(document.get("version")) is not int or not 1 <= document["version"] <= VERSION:
        raise ScheduleError(f"{where} has version {document.get('version')!r:.20}; this pymoe reads up to {VERSION}")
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
    names: tuple[str, ...] = ("expert_layers", "expert_rescale", "spared_tokens", "prompt_schedule")
    names += tuple(name for name, _ in FILE_LISTS.values())
    for key in document.keys() - names:  # others may keep notes in the file, so this is no error
        if like := difflib.get_close_matches(key.lower(), names, 1, 0.5 if key.startswith("expert") else 0.75):
            warnings.warn(f"{where} has the key {key!r:.60}, which has no effect; was {like[0]} meant?", stacklevel=2)
        elif key.startswith(("expert", "prompt_expert")) or key in ("floor", "rescale", "ban", "force", "gain", "bias"):
            warnings.warn(
                f"{where} has the key {key!r:.60}, which has no effect; expected {', '.join(names)}", stacklevel=2
            )
    # A stored schedule that does not ask for rescaling is plain top-k.
    given = {name: document[name] for name in names if document.get(name) is not None}
    return Stored({"expert_rescale": False} | given)
