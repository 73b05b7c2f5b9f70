"""A way to cut a product into tiles, and the launches of product.cu that follow from it."""

from pathlib import Path
from typing import Literal, NamedTuple

from gemm_core.backends.cuda.launcher import Launcher, most_strips, pieces
from gemm_core.backends.cuda.nvrtc import THREADS, Kernel
from gemm_core.backends.tiled.boxes import Box, box_for
from gemm_core.runtime.executable import Executable, Scalar, Slot, Word
from gemm_core.runtime.steps import Multiply, bias_stride, row_major_slots
from gemm_core.spec import GemmSpec, Stored, stored
from gemm_core.spec.dtypes import DTYPES, DType, sum_dtype
from gemm_core.spec.int4 import COLUMNS, Packing
from gemm_core.spec.regions import round_up

SOURCE = Path(__file__).with_name("kernels") / "product.cu"
# What a multiprocessor of any GPU that we target has at least.
_REGISTERS, _MOST_THREADS, _MOST_BLOCKS = 2**16, 1024, 16
WARP = 32
Core = Literal["Fma", "Mma", "Direct", "Int4"]


class Tiling(NamedTuple):
    """cores.cuh's `Tile` says what the fields mean. They are for the row layout."""

    core: Core
    matrices: int
    m: int
    n: int
    k: int
    part_m: int
    part_n: int
    slices: int = 1
    threads: int = 128
    stages: int = 1
    # The most blocks that share one sum.
    splits: int = 1

    @property
    def parts(self) -> int:
        down, across = pieces(self.m, self.part_m), pieces(self.n, self.part_n)
        return self.matrices * self.slices * down * across

    @property
    def is_direct(self) -> bool:
        """Whether its inputs skip shared memory."""
        return self.core in ("Direct", "Int4")

    @property
    def lanes(self) -> int:
        """The threads that work on one part."""
        return 1 if self.core == "Fma" else WARP

    @property
    def rounds(self) -> int:
        return pieces(self.parts * self.lanes, self.threads)

    @property
    def sums(self) -> int:
        """Those that one thread holds."""
        rows = self.part_m if self.core == "Fma" else round_up(self.part_m, 16)
        return self.rounds * rows * self.part_n // self.lanes

    @property
    def adding_slices(self) -> int:
        """The instructions with which a thread adds up the slices' sums, and stores them."""
        results = pieces(self.matrices * self.m * self.n, self.threads)
        return results * (2 * self.slices + 40) * (self.slices > 1)

    def multiplying(self, sums: DType) -> float:
        """The instructions of one part for one tile, each weighted by the time that it takes."""
        down, across, depth = self.part_m, self.part_n, self.k // self.slices
        if self.core == "Fma":
            products = down * across * (2 if sums.kind == "complex" else 1)
            return depth * (products + 2 * (down + across)) * sums.size / 4
        down, across = pieces(down, 16), across // 8
        if self.is_direct:
            return depth / 16 * 6 * down * across
        return depth / 16 * (2 * down * across + 4 * down + 2 * across)


class Tiled:
    """A row-major spec, cut by a tiling."""

    def __init__(self, spec: GemmSpec, tiling: Tiling) -> None:
        self.spec, self.tiling = spec, tiling
        self.span = round_up(pieces(spec.k, tiling.splits), tiling.k)
        self.splits, self.steps = pieces(spec.k, self.span), self.span // tiling.k
        self.down, self.across = pieces(spec.m, tiling.m), pieces(spec.n, tiling.n)
        self.blocks = pieces(spec.batch, tiling.matrices) * self.splits * self.down * self.across
        if spec.grouped == "m":
            self.down = most_strips(spec, tiling.m)
            self.blocks = self.down * self.across
        self._loops = spec.k > tiling.k or spec.grouped == "k"
        self.stages = tiling.stages if self._loops else 1

        a, b, out = stored(spec)
        self._sum_dtype = sum_dtype(spec.out_dtype)
        size = DTYPES[self._sum_dtype].size
        sums = out._replace(dtype=self._sum_dtype, itemsize=size, ld=spec.n)
        self._sums = sums = sums._replace(stride=int(spec.m) * spec.n)
        self._split_stride = round_up(spec.batch * sums.stride, 16)
        self.workspace_bytes = self.splits * self._split_stride * size * (self.splits > 1)

        self.a, self.b = self._input(a, tiling.m), self._input(b, tiling.n)
        shape = tiling.matrices * tiling.slices, tiling.m, tiling.n
        if tiling.slices > 1:
            alone = sums._replace(lines=tiling.m, width=tiling.n, ld=tiling.n, stride=16)
            self.results = box_for(alone, 1, 16, shape, "Fma")
        else:
            target, alignment = (sums, 16) if self.splits > 1 else (out, spec.alignment)
            self.results = box_for(target, spec.batch, alignment, shape, "out", bool(spec.grouped))
        inputs = sum(box.nbytes * (self.stages + box.is_skewed) for box in (self.a, self.b))
        self.shared_bytes = max(inputs * (not tiling.is_direct), self.results.nbytes)

    def _input(self, matrix: Stored, rows: int) -> Box:
        spec, tiling = self.spec, self.tiling
        shape = (rows, tiling.k) if matrix.width_name == "k" else (tiling.k, rows)
        box = tiling.matrices, *shape
        return box_for(matrix, spec.batch, spec.alignment, box, tiling.core, bool(spec.grouped))

    @property
    def registers(self) -> int:
        """About those that a thread needs."""
        tiling = self.tiling
        words = tiling.sums * DTYPES[self._sum_dtype].size // 4
        operands = {
            "Fma": words // tiling.rounds,
            "Mma": words // 4,
            "Direct": (tiling.m + tiling.n) * tiling.k // (2 * tiling.threads),
            "Int4": 4 * tiling.m + tiling.n * (4 + 128 // (self.spec.int4_group or 128)) // 4,
        }
        return words + operands[tiling.core] + 44

    @property
    def resident(self) -> int:
        """The blocks that a multiprocessor's registers are to have room for."""
        most = min(_REGISTERS // self.registers, _MOST_THREADS) // self.tiling.threads
        return max(min(most, _MOST_BLOCKS, 2**18 // self.shared_bytes), 1)

    @staticmethod
    def _as_input(box: Box, along_k: bool, op: str, readers: int, stride: int) -> str:
        return f"Input<{box}, {along_k:d}, {op == 'C':d}, {readers == 1 and stride != 0:d}>"

    def _output(self) -> str:
        spec = self.spec
        activation = (spec.activation or "none").upper()
        return f"Output<{spec.out_dtype}, {spec.accumulate:d}, {spec.bias:d}, {activation}>"

    def kernels(self) -> list[Kernel]:
        spec, tiling = self.spec, self.tiling
        numbers = *tiling[1:9], self.stages, int(self._loops), self.resident
        a = self._as_input(self.a, spec.trans_a == "N", spec.trans_a, self.across, spec.stride_a)
        b = self._as_input(self.b, spec.trans_b != "N", spec.trans_b, self.down, spec.stride_b)
        group = f", {spec.int4_group}" if spec.int4_group else ""
        core = f"{tiling.core}<Tile<{', '.join(map(str, numbers))}>, {a}, {b}{group}>"
        output = self._output() if self.splits == 1 else f"Output<{self._sum_dtype}, 0, 0, NONE>"
        grouping = f"ALONG_{spec.grouped.upper()}" if spec.grouped else "UNGROUPED"
        instance = f"product<{core}, {self.results}, {output}, {grouping}>"
        kernels = [Kernel(SOURCE, instance, False, tiling.threads, self.shared_bytes)]
        if self.splits > 1:
            kernels.append(Kernel(SOURCE, f"add_splits<{self._output()}, {self._team}>"))
        return kernels

    @property
    def _team(self) -> int:
        return 64 if self.splits > 64 else 8 if self.splits > 8 else 1

    def executable(self, step: Multiply, launcher: Launcher) -> Executable:
        """The step's own spec may be column-major."""
        spec, slots = self.spec, row_major_slots(step)

        def matrices(data: Slot, matrix: Stored) -> tuple[Word, ...]:
            return data, matrix.stride if spec.batch > 1 else 0, matrix.ld, matrix.span(spec.batch)

        def output(where: tuple[Word, ...], *scalars: int | str) -> tuple[Word | Scalar, ...]:
            bias = slots.get("bias", 0), bias_stride(step)
            return *where, *bias, *(Scalar(each, "complex128") for each in scalars)

        a, b, out = (matrices(slots[each.name], each) for each in stored(spec))
        if spec.int4_group:
            row_of_tiles = 4 * Packing(spec.k, spec.n, spec.int4_group).tiles.strides[0]
            b = slots["b"], 0, row_of_tiles // (COLUMNS * DTYPES[spec.dtype].size), 0
        final = output(out, step.alpha, step.beta)
        partial = output(matrices(Slot("workspace"), self._sums), 1, 0)
        product, *rest = self.kernels()
        sizes = spec.batch, spec.m, spec.n, spec.k
        grid = self.down, self.across, self.splits, self.span, self._split_stride
        ends = slots.get("ends", 0), spec.batch, spec.k if spec.grouped == "k" else spec.m
        fields = *a, *b, *(partial if rest else final), *sizes, *grid, *ends
        launches = [launcher.launch(product, self.blocks, fields)]
        for kernel in rest:
            sizes = spec.batch, spec.m, int(spec.m), spec.n
            fields = Slot("workspace"), *final, *sizes, self.splits, self._split_stride
            blocks = pieces(spec.batch * self._sums.stride, THREADS // self._team)
            launches.append(launcher.launch(kernel, blocks, fields))
        return Executable(tuple(launches), workspaces=(self.workspace_bytes,) if rest else ())
