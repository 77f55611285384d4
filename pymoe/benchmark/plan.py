"""What to time, in llama-bench's terms."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Case(NamedTuple):
    """Prefill of `n_prompt` tokens, or else decode of `n_gen`, after `n_depth` tokens of context."""

    n_prompt: int
    n_gen: int
    n_depth: int
    n_threads: int

    @property
    def tokens(self) -> int:
        return self.n_prompt + self.n_gen

    @property
    def positions(self) -> range:
        return range(self.n_depth, self.n_depth + self.tokens)

    @property
    def label(self) -> str:
        name = f"pp{self.n_prompt}" if self.n_prompt else f"tg{self.n_gen}"
        return f"{name} @ d{self.n_depth}" if self.n_depth else name


@dataclass(frozen=True)
class Plan:
    """Each prompt length and each decode length, at every depth and thread count. A length of 0 is left out."""

    prompts: tuple[int, ...]
    gens: tuple[int, ...]
    depths: tuple[int, ...]
    threads: tuple[int, ...]
    repetitions: int

    def __iter__(self) -> Iterator[Case]:
        for threads in self.threads:
            for depth in self.depths:
                yield from (Case(length, 0, depth, threads) for length in self.prompts if length)
                yield from (Case(0, length, depth, threads) for length in self.gens if length)
