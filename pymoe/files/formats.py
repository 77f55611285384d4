"""The ways in which GGUF stores a row of numbers."""

from dataclasses import dataclass

from pymoe.errors import InputError


@dataclass(frozen=True)
class Format:
    """A row is a run of blocks, each holding `block` values in `block_bytes` bytes. `id` is GGML's type id."""

    id: int
    name: str
    block: int
    block_bytes: int

    def row_bytes(self, columns: int) -> int:
        if columns % self.block:
            raise InputError(f"a row of {columns} values is not a whole number of {self.name} blocks of {self.block}")
        return columns // self.block * self.block_bytes


# The gguf package's table lacks the newest types, and importing it would double the time that NumPy takes.
FORMATS: dict[int, Format] = {
    format.id: format
    for format in (
        Format(0, "F32", 1, 4),
        Format(1, "F16", 1, 2),
        Format(2, "Q4_0", 32, 18),
        Format(3, "Q4_1", 32, 20),
        Format(6, "Q5_0", 32, 22),
        Format(7, "Q5_1", 32, 24),
        Format(8, "Q8_0", 32, 34),
        Format(9, "Q8_1", 32, 36),
        Format(10, "Q2_K", 256, 84),
        Format(11, "Q3_K", 256, 110),
        Format(12, "Q4_K", 256, 144),
        Format(13, "Q5_K", 256, 176),
        Format(14, "Q6_K", 256, 210),
        Format(15, "Q8_K", 256, 292),
        Format(16, "IQ2_XXS", 256, 66),
        Format(17, "IQ2_XS", 256, 74),
        Format(18, "IQ3_XXS", 256, 98),
        Format(19, "IQ1_S", 256, 50),
        Format(20, "IQ4_NL", 32, 18),
        Format(21, "IQ3_S", 256, 110),
        Format(22, "IQ2_S", 256, 82),
        Format(23, "IQ4_XS", 256, 136),
        Format(24, "I8", 1, 1),
        Format(25, "I16", 1, 2),
        Format(26, "I32", 1, 4),
        Format(27, "I64", 1, 8),
        Format(28, "F64", 1, 8),
        Format(29, "IQ1_M", 256, 56),
        Format(30, "BF16", 1, 2),
        Format(34, "TQ1_0", 256, 54),
        Format(35, "TQ2_0", 256, 66),
        Format(39, "MXFP4", 32, 17),
        Format(40, "NVFP4", 64, 36),
        Format(41, "Q1_0", 128, 18),
        Format(42, "Q2_0", 64, 18),
        Format(43, "F8_E4M3", 1, 1),
    )
}
_BY_NAME = {format.name: format for format in FORMATS.values()}


def format_named(name: str) -> Format:
    """The format called `name`, such as Q4_K, in any case."""
    if name.upper() not in _BY_NAME:
        raise InputError(f"unknown tensor type {name!r}; the types are {', '.join(_BY_NAME)}")
    return _BY_NAME[name.upper()]
