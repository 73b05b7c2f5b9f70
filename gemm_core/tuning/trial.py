"""A trial: random operands for a spec, on which decisions are verified and timed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gemm_core import registry
from gemm_core.compiler import compile_decision
from gemm_core.environment import Environment
from gemm_core.errors import OperandError
from gemm_core.planner.decision import Decision
from gemm_core.runtime import interpreter
from gemm_core.runtime.devices import Memory
from gemm_core.spec import GemmSpec, format_of, has_product
from gemm_core.spec.activations import activate
from gemm_core.spec.dtypes import DTYPES, FP8
from gemm_core.spec.operands import MATRICES, SCALES, regions_of, stored_regions
from gemm_core.spec.regions import SCRATCH, Region, as_numpy, byte_range

LARGEST_TRIAL = 8 * 2**30  # bytes of operands, which are made on the host
_SAMPLED = 24  # rows, columns and matrices that are checked in full
_PERIOD = 1_000_003  # A prime, so that no two rows of the random data repeat in step.
_CHUNK = 2**22  # elements converted to float64 at a time
_ROUNDING = {
    "float16": 2**-11,
    "bfloat16": 2**-8,
    "float64": 2**-53,
    "complex128": 2**-53,
    "int32": 0,
}


class Outcome(NamedTuple):
    error: float  # relative to float64, in the Frobenius norm
    tolerance: float
    seconds: float

    @property
    def verified(self) -> bool:
        return self.error <= self.tolerance


def tolerance(spec: GemmSpec) -> float:
    """A few roundings of the result, and of the sums as their errors add up at random."""
    if spec.out_dtype == "int32":
        return 0.0
    sums = {"fp16": 2**-11, "fp64": 2**-53}.get(spec.compute, 2**-24)
    inputs = 2**-10 if spec.compute == "tf32" or spec.dtype in FP8 else 0
    # Tensor cores truncate, so part of their error grows with k itself.
    drift = sums * spec.k / 16 if spec.compute != "fp16" else 0
    return float(
        2 * _ROUNDING.get(spec.out_dtype, 2**-24) + inputs + 4 * sums * (spec.k**0.5 + 1) + drift
    )


class Trial:
    """Its memory is its own, so no caller's `out` is touched, and beta applies to nobody twice."""

    def __init__(self, spec: GemmSpec, env: Environment) -> None:
        if needed := format_of(spec):
            raise OperandError(f"a spec with {needed} can be checked, but not timed or tuned")
        self._spec = spec
        self._gpu = registry.gpus().device(env.device) if env.has_gpu else None
        self._device = self._gpu or registry.cpu()
        regions = stored_regions(spec)
        nbytes = sum(byte_range(region)[1] for region in regions.values())
        if max(spec.batch, spec.m, spec.n, spec.k) > LARGEST_TRIAL and not has_product(spec):
            raise OperandError(f"{spec} is empty, but has a size that is too large for a trial")
        if nbytes > LARGEST_TRIAL:
            raise OperandError(
                f"{spec} has {nbytes / 2**30:,.1f} GiB of operands, "
                f"and a trial takes at most {LARGEST_TRIAL // 2**30} GiB"
            )
        generator = np.random.default_rng(0)
        self._host = {name: _random(region, spec.k, generator) for name, region in regions.items()}
        self._beta = int(spec.accumulate)
        if not spec.accumulate:  # So that an element that is not written shows.
            self._host["out"][:] = -(2**31) if spec.out_dtype == "int32" else np.nan
        self._picks = [_sample(extent, generator) for extent in regions_of(spec)["out"].shape]
        self._expected = self._reference()
        self._memory: dict[str, Memory] = {}
        self._addresses: dict[str, int] = {}
        with self._device.activate():
            for name, data in self._host.items():
                # No better aligned than the spec promises.
                loose = name in MATRICES and spec.alignment < 16
                skew = max(spec.alignment, data.itemsize) if loose else 0
                self._memory[name] = self._allocate(data.nbytes + skew)
                self._addresses[name] = self._memory[name].address + skew
                self._put(name)

    def _allocate(self, nbytes: int) -> Memory:
        return self._gpu.allocate(nbytes) if self._gpu else self._device.scratch(nbytes, 0)

    def _on_host(self, name: str) -> np.ndarray[Any, Any]:
        data = self._host[name]
        return as_numpy(Region(name, 0, data.dtype.name, data.shape, (1,)), self._addresses[name])

    def _put(self, name: str) -> None:
        data = self._host[name]
        if self._gpu:
            self._gpu.upload(self._addresses[name], data.ctypes.data, data.nbytes, 0)
        else:
            self._on_host(name)[:] = data

    def _ready(self, decision: Decision) -> Callable[[int], None]:
        executable = compile_decision(decision, self._device)[1]
        scratch, scalars = (
            self._allocate(executable.scratch_bytes),
            {"alpha": 1, "beta": self._beta},
        )
        return lambda stream: interpreter.run(
            executable,
            self._gpu,
            {**self._addresses, **scalars, SCRATCH: scratch.address, "stream": stream},
        )

    def verify(self, decision: Decision) -> Outcome:
        """Run it once. The outcome has no time."""
        with self._device.activate():
            work = self._ready(decision)
            self._put("out")
            work(0)
            if self._gpu:
                result = np.empty_like(self._host["out"])
                self._gpu.download(result.ctypes.data, self._addresses["out"], result.nbytes, 0)
            else:
                result = self._on_host("out")
        out = as_numpy(regions_of(self._spec)["out"], result.ctypes.data, result)
        return Outcome(self._error(out), tolerance(self._spec), 0.0)

    def run(self, decision: Decision) -> Outcome:
        """Verify it, and time it."""
        outcome = self.verify(decision)
        with self._device.activate():
            return outcome._replace(seconds=self._device.seconds(self._ready(decision)))

    def _strips(self) -> list[tuple[int, Any, Any]]:
        """Whole rows and whole columns of out, the first and the last among them."""
        matrices, rows, columns = self._picks
        everything = slice(None)
        return [
            (index, strip[0], strip[1])
            for index in matrices
            for strip in ((rows, everything), (everything, columns))
        ]

    def _reference(self) -> list[np.ndarray[Any, Any]]:
        spec = self._spec
        wide = np.complex128 if DTYPES[spec.dtype].kind == "complex" else np.float64

        views = {
            name: as_numpy(region, self._host[name].ctypes.data)
            for name, region in regions_of(spec).items()
        }
        a, b, out = (views[name] for name in MATRICES)
        depth, expected = max(1, _CHUNK // max(spec.m, spec.n, 1)), []
        for index, rows, columns in self._strips():
            rows, columns = _both_halves(rows, out, 1, a), _both_halves(columns, out, 2, b)
            total = np.zeros(
                (a[index, :, :0][rows].shape[0], b[index, :0][:, columns].shape[1]), wide
            )
            for start in range(0, spec.k, depth):
                x = a[index, :, start : start + depth][rows].astype(wide)
                y = b[index, start : start + depth][:, columns].astype(wide)
                total += (x.conj() if spec.trans_a == "C" else x) @ (
                    y.conj() if spec.trans_b == "C" else y
                )
            for name in SCALES if spec.scaling else ():
                total *= views[name][index, rows][:, columns]
            for addend in (out if spec.accumulate else None, views.get("bias")):
                if addend is not None:
                    total += addend[index, rows][:, columns].astype(wide)
            by_rows = spec.layout == "row"
            activated = activate(total if by_rows else total.T, spec.activation)
            expected.append(activated if by_rows else activated.T)
        return expected

    def _error(self, result: np.ndarray[Any, Any]) -> float:
        unwritten = result == -(2**31) if self._spec.out_dtype == "int32" else ~np.isfinite(result)
        if unwritten.any():
            return float("inf")
        wrong = size = 0.0
        for (index, rows, columns), expected in zip(self._strips(), self._expected, strict=True):
            actual = result[index, rows][:, columns].astype(expected.dtype)
            wrong += float(np.linalg.norm(actual - expected)) ** 2
            # Each result is of size one, unless its terms happened to cancel.
            size += max(float(np.linalg.norm(expected)) ** 2, expected.size / 4)
        return float((wrong / size) ** 0.5) if size else 0.0


def _both_halves(picks: Any, out: Any, axis: int, factor: Any) -> Any:
    """The rows or columns of a factor that make those of out, which swiglu may have halved."""
    half = out.shape[axis]
    if isinstance(picks, slice) or half == factor.shape[axis]:
        return picks
    return [*picks, *(each + half for each in picks)]


def _sample(extent: int, generator: np.random.Generator) -> list[int]:
    if extent <= _SAMPLED:
        return list(range(extent))
    return sorted({0, extent - 1, *generator.integers(extent, size=_SAMPLED - 2).tolist()})


def _random(region: Region, k: int, generator: np.random.Generator) -> np.ndarray[Any, Any]:
    """A flat buffer for the region, with values that keep the results near one."""
    dtype = DTYPES[region.dtype]
    count = byte_range(region)[1] // dtype.size
    period = min(count, _PERIOD)
    values: Any = generator.standard_normal(period)
    if region.buffer in SCALES:
        values = generator.uniform(0.5, 1, period)
    elif dtype.kind == "int":
        values = generator.integers(-3, 4, period)
    elif dtype.kind == "complex":
        values = values + 1j * generator.standard_normal(period)
    if region.buffer in ("a", "b") and dtype.kind != "int":
        values = values * max(k, 1) ** -0.25
    return np.resize(values.astype(dtype.numpy), count)
