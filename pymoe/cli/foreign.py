"""llama.cpp's flags that pymoe lacks. Each passes with a note or is refused by name, and none is read as another."""

import argparse
import re
from typing import Any

#: By the reason: flags that cannot change what a model says. `=` marks those with a value, `?` an optional one.
_WITHOUT_EFFECT = {
    "pymoe runs on the CPU alone": """
        -ngl= --gpu-layers= --n-gpu-layers= -ngld= -cmoe --cpu-moe -ncmoe= --n-cpu-moe= -ot= --override-tensor= -sm=
        --split-mode= -ts= --tensor-split= -mg= --main-gpu= -dev= --device= -devd= -otd= -cmoed -ncmoed= -ncffn=
        -nkvo? --no-kv-offload? -kvo --no-op-offload -nopo? -fit? --fit? -fitc= --fit-ctx= -fitt= --fit-target=
    """,
    "pymoe always works that way": """
        --jinja -fa? --flash-attn? -cb --cont-batching -kvu --kv-unified --metrics --slots --no-context-shift
        --embedding --embeddings --rerank --reranking --cache-prompt
        --no-display-prompt --mmap? -fmoe? -mla= -st --single-turn
    """,
    "pymoe chooses that itself": """
        -b= --batch-size= -ub= --ubatch-size= -tb= --threads-batch= -td= -tbd= --no-mmap --mlock -mmp= -lm=
        --load-mode= --numa= --prio= --poll= --cache-reuse= --swa-full -ctxcp= --ctx-checkpoints= -cms= -sps=
        --no-warmup --warmup -amb= --keep= --threads-http= -to= --timeout= -ctkd= -ctvd=
    """,
    "drafts are on, and pymoe chooses their length": """
        --spec-type= --draft-max= --draft-min= --draft-p-min= --spec-draft-n-max= --spec-draft-n-min=
        --spec-draft-p-min=
    """,
    "pymoe has one style of output": """
        -co? --color? -v --verbose -lv= --log-disable --no-perf --perf --simple-io --no-mmproj
        -mli --multiline-input
    """,
    "`pymoe chat` holds conversations, and `pymoe run` answers once": "-cnv --conversation -i --interactive -if",
}
#: Flags that pass only with the values that say what pymoe does anyway, such as those that turn a sampler off.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "--xtc-probability": (0.0,),
    "--typical": (1.0,),
    "--typical-p": (1.0,),
    "--mirostat": (0.0,),
    "--top-nsigma": (-1.0,),
    "--yarn-ext-factor": (-1.0,),
    "--yarn-attn-factor": (-1.0, 1.0),
    "--reasoning-format": ("auto", "deepseek"),
}
#: What may follow a flag whose value is optional. Any other word is the model.
_SWITCH = re.compile(r"on|off|auto|true|false|enabled|disabled|[0-9,]+")
_REFUSED = """
    -ag -bf -bs -cl -dr -e -embd -gan -gaw -hfd -hff -hfrd -hft -jf -lcd -lcs -lzm -mm -mmu -mu -no-kvu -nocb -npl
    -npp -ns -ntg -oe -pg -pps -ptc -rpc -sp --special --lora --mmproj --lora-scaled --grammar --grammar-file
    --chat-template --no-jinja --prompt-cache --pooling --context-shift --kl-divergence
    --kl-divergence-base --hellaswag
"""
_INSTEAD = {
    "--chat-template": "--chat-template-file",
    "--kl-divergence": "--against",
    "--kl-divergence-base": "--against",
    "-hff": "-hf OWNER/REPO:TYPE",
    "-pg": "-d",
}


class _Foreign(argparse.Action):
    """`const` is the reason why it has no effect, or None if it would have one."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        if self.const is None or (flag in _NEUTRAL and values not in _NEUTRAL[flag]):
            instead = f"; use {_INSTEAD[flag]}" if flag in _INSTEAD else ""
            parser.error(f"{flag} is a flag of llama.cpp that pymoe does not support{instead}")
        if self.nargs == "?" and values and not _SWITCH.fullmatch(values):
            namespace.named_models = [*namespace.named_models, values]  # the flag had no value, and the model came next
        namespace.passed = {**namespace.passed, flag: self.const}


def add_foreign_flags(parser: argparse.ArgumentParser) -> None:
    """After the command's own, which keep their meaning."""

    def add(flag: str, **options: Any) -> None:
        if flag not in parser._option_string_actions:
            parser.add_argument(flag, action=_Foreign, help=argparse.SUPPRESS, dest=argparse.SUPPRESS, **options)

    parser.set_defaults(passed={})
    for reason, flags in _WITHOUT_EFFECT.items():
        for flag in flags.split():
            add(flag.rstrip("=?"), nargs={"=": None, "?": "?"}.get(flag[-1], 0), const=reason)
    for flag, values in _NEUTRAL.items():
        add(flag, type=type(values[0]), const="pymoe always works that way")
    for flag in _REFUSED.split():
        add(flag, nargs="*")


def passed_note(args: argparse.Namespace) -> str:
    flags: dict[str, list[str]] = {}
    for flag, reason in getattr(args, "passed", {}).items():
        flags.setdefault(reason, []).append(flag)
    return "; ".join(f"{', '.join(some)} ({reason})" for reason, some in flags.items())
