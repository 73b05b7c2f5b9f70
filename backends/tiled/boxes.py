"""Lays a tile of a matrix out in shared memory, as staging.cuh's `Box` takes it."""

from math import gcd
from typing import Literal, NamedTuple

from gemm_core.backends.cuda.launcher import pieces
from gemm_core.spec import Stored

RunKind = Literal["LINE", "MATRIX", "TILE"]
_VECTOR = 16


class Box(NamedTuple):
    """The fields are its template's arguments."""

    dtype: str
    matrices: int
    lines: int
    width: int
    run: RunKind
    line_pitch: int
    matrix_pitch: int
    alignment: int
    nbytes: int

    def __str__(self) -> str:
        return f"Box<{', '.join(map(str, self))}>"

    @property
    def runs(self) -> int:
        return {"LINE": self.matrices * self.lines, "MATRIX": self.matrices, "TILE": 1}[self.run]

    @property
    def is_skewed(self) -> bool:
        """As an input: whether it needs a second box, to be shifted into."""
        return self.alignment < 4


def box_for(
    matrix: Stored,
    batch: int,
    alignment: int,
    shape: tuple[int, int, int],
    role: str,
    grouped: bool = False,
) -> Box:
    """For `shape` matrices, lines and elements of `matrix`, whose address has this alignment.

    `role` is "out", or the core that reads it. Tensor cores need lines on multiples of 16 bytes.
    A `grouped` tile may start on any line.
    """
    (matrices, lines, width), size = shape, matrix.itemsize
    if not matrix.stride:
        matrices = 1
    # A result is packed as it is written, so its tile may be wider than it.
    is_whole = width >= matrix.width if role == "out" else width == matrix.width and role != "Mma"
    # For each kind of run that is possible: its length, and the distances between the runs' starts.
    across_batch = matrix.stride * (batch > 1)
    along_line = width * (matrix.width > width)
    runs: dict[RunKind, tuple[int, ...]] = {
        "LINE": (width, along_line, matrix.ld * (matrix.lines > 1), across_batch)
    }
    if is_whole and not grouped and (matrix.ld == matrix.width or matrix.lines == 1):
        runs["MATRIX"] = lines * width, lines * matrix.ld * (matrix.lines > lines), across_batch
        is_exact = (lines, width, lines * width) == (matrix.lines, matrix.width, matrix.stride)
        if is_exact and matrices > 1:
            runs["TILE"] = (matrices * lines * width,) * 2
    # Short runs can be padded against bank conflicts, so the shortest in whole vectors is taken.
    whole = [run for run, counts in runs.items() if gcd(*counts) * size % _VECTOR == 0]
    run = whole[0] if whole else list(runs)[-1]
    length, *distances = runs[run]
    alignment = max(gcd(alignment, _VECTOR, *(each * size for each in distances)), size)

    has_room_to_shift = alignment < (_VECTOR if role == "out" else 4)
    vectors = pieces(length * size, _VECTOR) + has_room_to_shift
    per_vector = _VECTOR // size
    # With an odd number of vectors between them, eight runs lie in eight different banks.
    line_pitch = (vectors | 1) * per_vector if run == "LINE" else width
    if run == "TILE":
        matrix_pitch, nbytes = lines * width, vectors * _VECTOR
    else:
        vectors = ((vectors | 1) * lines if run == "LINE" else vectors) | 1
        matrix_pitch, nbytes = vectors * per_vector * (matrices > 1), matrices * vectors * _VECTOR
    return Box(
        matrix.dtype, matrices, lines, width, run, line_pitch, matrix_pitch, alignment, nbytes
    )
