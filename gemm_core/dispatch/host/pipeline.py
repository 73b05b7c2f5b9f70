"""Multiplies host arrays on a GPU, with upload, GEMM and download overlapped."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from itertools import chain, count, pairwise
from typing import Any

from gemm_core.compiler import compile_decision
from gemm_core.config import SMALLEST_SCRATCH_LIMIT, settings
from gemm_core.dispatch.host.staging import Fence, Staging, finish, worth_threads
from gemm_core.dispatch.host.threads import shielded
from gemm_core.dispatch.host.tiling import TiledOperand, Tiling, choose_tiling, tiled_operands
from gemm_core.errors import OutOfMemoryError
from gemm_core.planner.blocks import Block
from gemm_core.planner.decision import Choice, Decision, decide
from gemm_core.planner.recipe import plain_recipe
from gemm_core.planner.report import enforce
from gemm_core.runtime import interpreter
from gemm_core.runtime.devices import Gpu, Memory
from gemm_core.runtime.executable import Executable, Slots
from gemm_core.runtime.steps import Epilogue
from gemm_core.spec import derive
from gemm_core.spec.dtypes import Number
from gemm_core.spec.operands import regions_of, vectors_of
from gemm_core.spec.regions import SCRATCH, Region, as_numpy
from gemm_core.tuning.cache import tuned_choice

# What is free differs from call to call, and a product this small is not tiled anew for that.
_SURELY_FREE = 16 * 2**20
_SHARE_OF_FREE_MEMORY = 0.8
# Up to here, memory comes from our pool, which keeps it for the next call.
_POOLED = 128 * 2**20
# The note on any exception that came after the first download.
PARTLY_WRITTEN = "A part of out may have been written."


class _Tiles:
    """A tiling, with the executable and the final step for each size of tile."""

    def __init__(self, pipeline: "Pipeline", budget: int | None) -> None:
        recipe, request, gpu = pipeline.recipe, pipeline.request, pipeline.gpu
        scratch = None if budget is None else max(budget // 8, SMALLEST_SCRATCH_LIMIT)
        self.tiling = tiling = choose_tiling(recipe, budget and scratch and budget - scratch)
        a, b = pipeline.operands["a"], pipeline.operands["b"]
        self.executables: dict[Block, Executable] = {}
        self.finishes: dict[Block, Executable] = {}
        for size in tiling.sizes():
            spec = derive(
                recipe.spec, **size._asdict(), alignment=16,
                trans_a="NT"[a.turned], trans_b="NT"[b.turned], lda=None, ldb=None, ldc=None,
                stride_a=0 if a.axes[0] is None else None,
                stride_b=0 if b.axes[0] is None else None, stride_c=None,
                accumulate=recipe.spec.accumulate or tiling.in_pieces,
            )  # fmt: skip
            if tiling.sums is not None:
                regions = regions_of(derive(spec, scaling=None))
                spec = derive(
                    spec,
                    out_dtype=tiling.sum_dtype,
                    bias=False,
                    activation=None,
                    ldc=None,
                    stride_c=None,
                )
                sums = regions_of(spec)["out"]._replace(buffer="sums")
                step = Epilogue(sums, regions["out"], vectors_of(regions), recipe.spec.activation)
                self.finishes[size] = Executable(tuple(gpu.compile(step)))
            limit = min(scratch or request.scratch_limit, request.scratch_limit)
            tile = request._replace(spec=spec, views=(), reserved=0, scratch_limit=limit)
            decision = enforce(decide(tile, tuned_choice(tile) or Choice()), quietly=True)
            self.executables[size] = compile_decision(decision, gpu)[1]
        self.nbytes = tiling.nbytes + max(each.scratch_bytes for each in self.executables.values())
        if budget is not None and self.nbytes > budget:
            raise OutOfMemoryError(f"the GPU is full: no tile fits in {budget:,} bytes")


class _Buffers:
    """One operand's buffers on the GPU, which its tiles take in turn."""

    def __init__(self, operand: TiledOperand, addresses: list[int]) -> None:
        self.operand, self.addresses = operand, addresses
        self.index = -1
        self.holds: Region | None = None
        # What must be over before each buffer is written again.
        self.fences: list[Fence | None] = [None] * len(addresses)
        self.drains: list[list[Future[None]]] = [[] for _ in addresses]

    def take(self, part: Region) -> int:
        self.index, self.holds = (self.index + 1) % len(self.addresses), part
        return self.index


class Pipeline:
    """Runs a decision for a GPU on host addresses."""

    def __init__(self, decision: Decision, gpu: Gpu, repeats: bool) -> None:
        """`repeats` if one call runs it several times, for the matrices of a batch."""
        self.request, self.gpu, self._repeats = decision.request, gpu, repeats
        spec, views = self.request.spec, self.request.views
        self.recipe = plain_recipe(spec, views, 0, self.request.needs_fixed_order)
        self.operands = tiled_operands(self.recipe)
        self._roomy = choose_tiling(self.recipe, None)
        self._latest: tuple[int | None, _Tiles] | None = None

    def _tiles(self) -> _Tiles:
        """For the memory that is free now, unless a budget is set below that."""
        budget, wanted = settings.device_budget, self._roomy.nbytes + settings.scratch_limit
        if self._roomy.nbytes > _SURELY_FREE:
            free = int(self.gpu.free_bytes() * _SHARE_OF_FREE_MEMORY)
            budget = min(budget or free, free)
        if budget is not None and budget >= wanted:
            budget = None
        latest = self._latest
        if latest is None or latest[0] != budget:
            latest = self._latest = budget, _Tiles(self, budget)
        return latest[1]

    def reserve(self, slots: Slots) -> None:
        """Fail now, before out is written, if the memory cannot be had."""
        with self.gpu.activate():
            self.gpu.allocate(self._tiles().nbytes)

    def run(self, slots: Slots) -> None:
        """The slot "owners" keeps the host's memory alive, should the run outlast its caller."""
        with self.gpu.activate(), self.gpu.outside_capture():
            tiles = self._tiles()
        threaded, writes = worth_threads(self._roomy.nbytes), [True] * self._repeats
        work = partial(self._run, tiles, slots.copy(), threaded, writes)
        try:
            with reporting(tiles.tiling.count) as advance:
                shielded(work, advance) if threaded else work(advance)
        except BaseException as problem:
            if writes:
                problem.add_note(PARTLY_WRITTEN)
            raise

    def _run(
        self, tiles: _Tiles, slots: Slots, threaded: bool, writes: list[bool],
        advance: Callable[[], object],
    ) -> None:  # fmt: skip
        gpu = self.gpu
        # In a list, so that a traceback's frames cannot keep it alive.
        memory: list[Memory] = []
        try:
            with gpu.activate(), gpu.outside_capture(), Staging(gpu, threaded) as moves:
                if tiles.nbytes <= _POOLED:
                    memory.append(gpu.scratch(tiles.nbytes, 0))
                    gpu.synchronize(0)
                else:
                    memory.append(gpu.allocate(tiles.nbytes))
                run = _Run(self, tiles, moves, slots, memory[0].address)
                run.stream(slots["alpha"], slots["beta"], advance, writes)
        finally:
            memory.clear()


class _Run:
    def __init__(
        self, pipeline: Pipeline, tiles: _Tiles, staging: Staging, hosts: Slots, base: int
    ) -> None:
        self.gpu, self.tiles, self.staging, self.hosts = pipeline.gpu, tiles, staging, hosts
        self.tiling: Tiling = tiles.tiling
        self.base = base
        buffers = {
            name: _Buffers(operand, [base + offset for offset in self.tiling.offsets[name]])
            for name, operand in pipeline.operands.items()
        }
        self.out, self.inputs = buffers.pop("out"), list(buffers.values())

    def _on_host(self, operand: TiledOperand, part: Region) -> Any:
        return as_numpy(part.transposed() if operand.turned else part, self.hosts[part.buffer])

    def _fetch(self, step: tuple[Block, Block] | None) -> tuple[list[int], list[Future[None]]]:
        """Start to upload what a step needs and the GPU lacks. Returns each input's buffer."""
        moves = []
        for buffers in self.inputs if step else ():
            assert step
            part = buffers.operand.part(*step)
            if part != buffers.holds:
                index = buffers.take(part)
                tile = self._on_host(buffers.operand, part)
                moves += self.staging.upload(
                    tile, part, buffers.addresses[index], buffers.fences[index]
                )
        return [buffers.index for buffers in self.inputs], moves

    def stream(
        self, alpha: Number, beta: Number, advance: Callable[[], object], writes: list[bool]
    ) -> None:
        """`writes` gets an item before out is first written."""
        tiling, out, stream = self.tiling, self.out, self.staging.stream
        slots: Slots = {"stream": stream, SCRATCH: self.base + tiling.nbytes}
        slots["sums"] = self.base + (tiling.sums or 0)
        ahead = self._fetch(next(iter(tiling)))
        for step, following in pairwise(chain(tiling, [None])):
            assert step
            (start, size), (indices, moves), ahead = step, ahead, self._fetch(following)
            if start.k == 0:
                part = out.operand.part(start, size)
                tile, index = self._on_host(out.operand, part), out.take(part)
                finish(out.drains[index])
                slots["out"] = out.addresses[index]
                if beta != 0:
                    moves += self.staging.upload(tile, part, out.addresses[index], None)
            finish(moves)
            for buffers, index in zip(self.inputs, indices, strict=True):
                slots[buffers.operand.name] = buffers.addresses[index]

            last = start.k + size.k == tiling.whole.k
            # Sums that are kept apart meet beta only as they are finished.
            apart = tiling.sums is not None
            changes = {"alpha": alpha, "beta": 1 if start.k else 0 if apart else beta}
            changes["out"] = slots["sums" if apart else "out"]
            interpreter.run(self.tiles.executables[size], self.gpu, slots | changes)
            if apart and last:
                scalars = {"alpha": 1, "beta": beta}
                interpreter.run(self.tiles.finishes[size], self.gpu, slots | scalars)

            done = self.gpu.fence(stream)
            for buffers, index in zip(self.inputs, indices, strict=True):
                buffers.fences[index] = done
            if last:
                writes.append(True)
                out.drains[out.index] = self.staging.download(tile, slots["out"], done)
            advance()
        for drain in out.drains:
            finish(drain)


@contextmanager
def reporting(total: int) -> Iterator[Callable[[], object]]:
    """Gives the function to call after each step."""
    progress = settings.progress
    if not progress or total == 1:
        yield lambda: None
    elif progress is True:
        from rich.console import Console  # Slow to import, and seldom needed.
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("gemm", total=total)
            yield lambda: bar.advance(task)
    else:
        done = count(1)
        yield lambda: progress(next(done), total)
