"""The one list of test models. A family joins by its folder, and a draft head by its name in `draft_heads`."""

from draft_heads import BORN_WITH_HEADS, HEADS, MORE_HEADS, with_head
from golden_models import ALL_CASES, model_path

_MARK = "+head"

EVERY_MODEL = ALL_CASES + [case + _MARK for case in HEADS + MORE_HEADS if case not in BORN_WITH_HEADS]


def has_head(name):
    return name.endswith(_MARK) or name in BORN_WITH_HEADS


def model_files(name, folder):
    """The model's path, and its draft head's if that has a file of its own. Either may be written into `folder`."""
    return with_head(name.removesuffix(_MARK), folder) if name.endswith(_MARK) else (model_path(name), None)
