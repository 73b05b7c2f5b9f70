"""Turns a recipe into steps, in blocks small enough for the scratch limit."""

from collections.abc import Iterable, Iterator
from math import gcd

from gemm_core.planner.blocks import Block, Grid
from gemm_core.planner.recipe import Recipe
from gemm_core.planner.split import SplitScratch
from gemm_core.planner.unpacking import block_scales, unpacking
from gemm_core.runtime.steps import Copy, CopyPair, Epilogue, Multiply, Step
from gemm_core.spec import GemmSpec, derive, format_of, has_epilogue, has_product, is_gated
from gemm_core.spec.alignment import ALIGNMENT
from gemm_core.spec.dtypes import DTYPES, sum_dtype
from gemm_core.spec.operands import SCALE_BLOCK, SCALES, regions_of, vectors_of
from gemm_core.spec.regions import Arena, Region, round_up

_SMALLEST_BLOCK = 16


class _Layout:
    """Where the sums go, and what lies in scratch, for blocks of one size."""

    def __init__(self, recipe: Recipe, block: Block) -> None:
        spec = recipe.spec
        self.recipe, self.block = recipe, block
        in_pieces = block.k < spec.k
        # Whatever follows the multiplies sees unrounded sums, as it would inside cuBLAS.
        exact = (
            recipe.own_epilogue
            or in_pieces
            or (recipe.copy_out and (spec.accumulate or has_epilogue(spec)))
        )
        asked_for_fp16 = (recipe.compute or spec.compute) == "fp16"
        self.sum_dtype = recipe.sum_dtype or (
            sum_dtype(spec.out_dtype) if exact and not asked_for_fp16 else spec.out_dtype
        )
        moved = recipe.copy_out or self.sum_dtype != spec.out_dtype
        self.epilogue = (
            recipe.own_epilogue
            or (has_epilogue(spec) and (moved or in_pieces))
            or (moved and (spec.accumulate or self.sum_dtype != spec.out_dtype))
        )
        self.staged = moved or (self.epilogue and (spec.accumulate or is_gated(spec)))

        self.arena = Arena()
        batch, m, n, k = self.padded(block)
        depth = 3 * k if recipe.split else k
        self.a = self._panel(recipe.operands["a"], recipe.copy_a, recipe.dtype, batch, m, depth)
        self.b = self._panel(recipe.operands["b"], recipe.copy_b, recipe.dtype, batch, depth, n)
        self.out = self._panel(
            recipe.operands["out"], "N" if self.staged else None, self.sum_dtype, batch, m, n
        )
        self.split = SplitScratch(self.arena, *block[:3], spec.k) if recipe.split else None

    def padded(self, block: Block) -> Block:
        m, n, k = self.recipe.multiples
        return Block(block.batch, round_up(block.m, m), round_up(block.n, n), round_up(block.k, k))

    def _panel(
        self, source: Region, op: str | None, dtype: str | None, batch: int, rows: int, cols: int
    ) -> Region | None:
        if op is None:
            return None
        dtype = dtype or source.dtype
        lines, width = (rows, cols) if op == "N" else (cols, rows)
        size = DTYPES[dtype].size
        # Long lines start on a cache line, which both our kernels and cuBLAS's prefer.
        ld = round_up(width * size, 128 if width * size >= 1024 else 16) // size
        # An operand that the batch shares is copied once. Split scales it anew for each product.
        shared = source.strides[0] == 0 and batch > 1 and not self.recipe.split
        panel = self.arena.take(dtype, (1 if shared else batch, lines, width), (lines * ld, ld, 1))
        if shared:
            panel = panel._replace(strides=(0, ld, 1))
        return panel if op == "N" else panel.transposed()


def _fit(recipe: Recipe, whole: Block) -> _Layout:
    """The layout of the largest blocks that fit, or of the smallest if none does."""
    block = Block(*map(min, whole, recipe.largest)) if recipe.largest else whole
    # A backend finds scales and tiles by the whole n and k. Unpacking must start on one of them.
    uncut = recipe.uncut + "nk" * bool(format_of(recipe.spec) and not recipe.unpack)
    smallest = SCALE_BLOCK if recipe.unpack else _SMALLEST_BLOCK
    block = block._replace(**{axis: getattr(whole, axis) for axis in uncut})
    while (layout := _Layout(recipe, block)).arena.size > recipe.scratch_limit:
        if block.batch > 1:
            block = block._replace(batch=-(-block.batch // 2))
            continue
        copied = {
            "m": layout.a or layout.out,
            "n": layout.b or layout.out,
            "k": layout.a or layout.b,
        }
        axes = [axis for axis in copied if copied[axis] and getattr(block, axis) > smallest]
        if not (axes := [axis for axis in axes if axis not in uncut]):
            break
        axis = max(axes, key=lambda axis: getattr(block, axis))
        extent, size = getattr(whole, axis), getattr(block, axis)
        pieces = -(-extent // size)
        # Equal pieces: twice as many while far over the limit, and then a few more at a time.
        pieces += pieces if layout.arena.size > 2 * recipe.scratch_limit else 1 + pieces // 8
        granule = 256 if size > 2048 else smallest
        smaller = min(round_up(-(-extent // pieces), granule), (size - 1) // granule * granule)
        block = block._replace(**{axis: smaller})
    return layout


def _shaped(panel: Region, batch: int, rows: int, cols: int) -> Region:
    return panel._replace(shape=(batch if panel.strides[0] else 1, rows, cols))


def _copy(source: Region, panel: Region | None) -> Copy | None:
    return panel and Copy(source._replace(shape=(panel.shape[0], *source.shape[1:])), panel)


def _refill(held: dict[int, Step], *fills: Step | None) -> list[Step]:
    """Fill each panel, unless it holds the same from the block before."""
    changed = {index: fill for index, fill in enumerate(fills) if fill and held.get(index) != fill}
    held |= changed
    copies = [fill for fill in changed.values() if isinstance(fill, Copy)]
    return [CopyPair(*copies)] if len(copies) == 2 else list(changed.values())


class Panels:
    """The schedule of a recipe: for each block of out, copy, multiply along k, and finish."""

    def __init__(self, recipe: Recipe) -> None:
        spec = recipe.spec
        self._recipe = recipe
        whole = Block(spec.batch, spec.m, spec.n, spec.k)
        self._layout = layout = _fit(recipe, whole)
        self.scratch_bytes = layout.arena.size
        self._grid = Grid(whole, layout.block)
        self._alignment = self._common_alignment()
        self.multiplies = self._grid.count
        self._specs = {size: self._spec(size) for size in self._grid.sizes()}
        self.specs = tuple(dict.fromkeys(self._specs.values()))

    def _common_alignment(self) -> int:
        recipe, layout = self._recipe, self._layout
        steps = [
            size if size < extent else 0
            for size, extent in zip(layout.block, self._grid.whole, strict=True)
        ]
        batch, m, n, k = steps
        alignment = ALIGNMENT
        for panel, source, moves in (
            (layout.a, recipe.operands["a"], (batch, m, k)),
            (layout.b, recipe.operands["b"], (batch, k, n)),
            (layout.out, recipe.operands["out"], (batch, m, n)),
        ):
            if panel is None:
                size = DTYPES[source.dtype].size
                offsets = [
                    move * stride * size for move, stride in zip(moves, source.strides, strict=True)
                ]
                alignment = gcd(alignment, recipe.spec.alignment, *offsets)
        return alignment

    def _spec(self, size: Block) -> GemmSpec:
        recipe, layout, spec = self._recipe, self._layout, self._recipe.spec
        batch, m, n, k = layout.padded(size)
        a, b, out = (
            layout.a or recipe.operands["a"],
            layout.b or recipe.operands["b"],
            layout.out or recipe.operands["out"],
        )
        trans_a, trans_b = recipe.copy_a or spec.trans_a, recipe.copy_b or spec.trans_b
        fused = not layout.epilogue
        # No epilogue can apply block scales, so the multiply has them unless they are unpacked.
        has_scales = not recipe.unpack if spec.scaling == "block" else fused
        return derive(
            spec,
            m=m,
            n=n,
            k=3 * k if recipe.split else k,
            batch=batch,
            dtype=a.dtype,
            b_dtype=b.dtype,
            out_dtype=out.dtype,
            compute=recipe.compute or spec.compute,
            trans_a=trans_a,
            trans_b=trans_b,
            lda=a.strides[1 if trans_a == "N" else 2],
            ldb=b.strides[1 if trans_b == "N" else 2],
            ldc=out.strides[1],
            stride_a=a.strides[0],
            stride_b=b.strides[0],
            stride_c=out.strides[0],
            alignment=self._alignment,
            accumulate=layout.block.k < spec.k or (fused and spec.accumulate),
            bias=fused and spec.bias,
            activation=spec.activation if fused and not recipe.own_relu else None,
            scaling=spec.scaling if has_scales else None,
            int4_group=None if recipe.unpack else spec.int4_group,
        )

    def steps(self) -> Iterator[Step]:
        held: dict[int, Step] = {}
        whole, block = self._grid.whole, self._layout.block
        for start, size in Grid(whole, Block(block.batch, block.m, block.n, whole.k)):
            yield from self._block_steps(start, size, held)

    def _block_steps(self, start: Block, size: Block, held: dict[int, Step]) -> Iterator[Step]:
        recipe, layout = self._recipe, self._layout
        a = recipe.operands["a"].block((start.batch, start.m, 0), (size.batch, size.m, size.k))
        b = recipe.operands["b"].block((start.batch, 0, start.n), (size.batch, size.k, size.n))
        width = size.n >> is_gated(recipe.spec)
        out = recipe.operands["out"].block(start[:3], (size.batch, size.m, width))
        sums = layout.out._replace(shape=size[:3]) if layout.out else out
        vectors = {
            name: vector.block(start[:3], size[:3])
            for name, vector in vectors_of(recipe.operands).items()
            if name not in SCALES or recipe.spec.scaling != "block"
        }
        # An epilogue of ours applies the caller's alpha, beta and vectors; else the multiplies do.
        alpha, beta = (1, 0) if layout.epilogue else ("alpha", "beta")
        fused = {} if layout.epilogue else vectors

        if layout.split:
            yield from layout.split.measure(a, b)
        for offset, k in self._grid.pieces(3):
            piece = size._replace(k=k)
            spec, padded = self._specs[piece], layout.padded(piece)
            a_piece = a.block((0, 0, offset), (size.batch, size.m, k))
            b_piece = b.block((0, offset, 0), (size.batch, k, size.n))
            a_panel = layout.a and _shaped(layout.a, size.batch, padded.m, spec.k)
            b_panel = layout.b and _shaped(layout.b, size.batch, spec.k, padded.n)
            if layout.split and a_panel and b_panel:
                yield from layout.split.halve(a_piece, b_piece, offset, a_panel, b_panel)
            else:
                copies = _copy(a_piece, a_panel), _copy(b_piece, b_panel)
                corner = start._replace(k=offset)
                fills = unpacking(recipe, corner, piece, *copies) if recipe.unpack else copies
                yield from _refill(held, *fills)
            operands = {"a": a_panel or a_piece, "b": b_panel or b_piece, "out": sums, **fused}
            if spec.scaling == "block":
                operands |= block_scales(recipe, start, piece)
            yield Multiply(spec, operands, alpha, 1 if offset else beta)

        if layout.epilogue:
            exponents = layout.split.exponents(*size[:3]) if layout.split else {}
            yield Epilogue(sums, out, vectors | exponents, recipe.spec.activation)
        elif layout.staged:
            yield Copy(sums, out)
        elif recipe.own_relu:
            yield Epilogue(out, out, {}, "relu", 1, 0)


class Direct:
    """One multiply; or none, if there is nothing to sum. (Some cuBLAS versions crash on k = 0.)"""

    scratch_bytes = 0

    def __init__(self, spec: GemmSpec, views: Iterable[Region] = ()) -> None:
        self._spec, self._views = spec, views
        self.specs: tuple[GemmSpec, ...] = (spec,) if has_product(spec) else ()
        self.multiplies = len(self.specs)

    def steps(self) -> Iterator[Step]:
        spec = self._spec
        operands = regions_of(spec) | {view.buffer: view for view in self._views}
        if self.specs:
            yield Multiply(spec, operands)
        elif spec.batch and spec.m and spec.n:
            if spec.layout == "col":  # The step takes swiglu's halves to lie side by side.
                operands = {name: region.transposed() for name, region in operands.items()}
            yield Epilogue(None, operands["out"], vectors_of(operands), spec.activation)
