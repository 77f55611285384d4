"""What to time, in llama-bench's terms."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple


class Case(NamedTuple):
    """Prefill of `n_prompt` tokens, or else decode of `n_gen`, after `n_depth` tokens of context."""

    n_prompt: int
    n_gen: int
    n_depth: int
    n_threads: int
    #: Sequences that are decoded together.
    n_parallel: int = 1
    #: For a sampled reply in place of random tokens: the name of its prompt, and where its drafts come from.
    task: str | None = None
    draft: str | None = None

    @property
    def tokens(self) -> int:
        return self.n_prompt + self.n_gen * self.n_parallel

    @property
    def positions(self) -> range:
        return range(self.n_depth, self.n_depth + self.n_prompt + self.n_gen)

    @property
    def is_plain(self) -> bool:
        """Whether it is one sequence of random tokens, which llama-bench can time too."""
        return self.n_parallel == 1 and not self.task

    @property
    def label(self) -> str:
        name = f"pp{self.n_prompt}" if self.n_prompt else f"{self.task or 'tg'}{self.n_gen}"
        return name + f" x{self.n_parallel}" * (self.n_parallel > 1) + f" @ d{self.n_depth}" * bool(self.n_depth)


@dataclass(frozen=True)
class Plan:
    """The cases for one open model: every combination that applies. A length of 0 is left out."""

    prompts: tuple[int, ...]
    gens: tuple[int, ...]
    depths: tuple[int, ...]
    threads: int
    repetitions: int
    batches: tuple[int, ...] = (1,)
    drafts: tuple[str, ...] = ()
    #: The prompts of replies, by name.
    tasks: Mapping[str, str] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Case]:
        decodes = list(product(filter(None, self.gens), self.batches))
        for depth in self.depths:
            yield from (Case(length, 0, depth, self.threads) for length in self.prompts if length)
            yield from (Case(0, length, depth, self.threads, batch) for length, batch in decodes)
        for task, (length, batch), draft in product(self.tasks, decodes, self.drafts):
            yield Case(0, length, 0, self.threads, batch, task, draft)
