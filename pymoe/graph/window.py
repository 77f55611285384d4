"""Which earlier positions a layer attends to."""

from dataclasses import dataclass

from pymoe.kernels._runtime import SPAN


@dataclass(frozen=True)
class Window:
    """The last `size` positions, or with `chunked` those in the same chunk of that size. A size of 0 sees all."""

    size: int = 0
    chunked: bool = False
    #: Positions for each entry. The last of them stores it.
    stride: int = 1

    @property
    def page(self) -> int:
        """The positions in one page of the cache."""
        return SPAN * self.stride

    def pages(self, length: int) -> range:
        """The pages of a sequence of that length that its next token will see."""
        return range(self.first_seen(length) // self.page, -(-length // self.page))

    def first_seen(self, position: int) -> int:
        if not self.size:
            return 0
        return position // self.size * self.size if self.chunked else max(position - self.size + 1, 0)
