"""The recipe that the rewrite passes amend, and what they are told.

All passes amend one recipe, which then becomes a schedule. So they compose, an operand that needs
two of them is copied once, and one limit covers all scratch.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple, Protocol

from gemm_core.backend import BaseBackend
from gemm_core.environment import Environment
from gemm_core.findings import Finding
from gemm_core.runtime.steps import Step
from gemm_core.spec import GemmSpec, in_layout, is_gated
from gemm_core.spec.operands import OPERANDS, regions_of
from gemm_core.spec.regions import Region, Regions

# The passes that are for speed alone. "direct" has none. "pad" and "peel" realign in that way, and
# "pad" also splits float32. "copy_one" realigns only the smaller input, for a backend that can read
# the other. "auto" has the rest, and lets the planner weigh those three against it.
Effort = Literal["auto", "direct", "pad", "peel", "copy_one"]


class Schedule(Protocol):
    """The steps that compute one spec."""

    @property
    def specs(self) -> tuple[GemmSpec, ...]:
        """Those of its multiplies, the largest first."""

    @property
    def multiplies(self) -> int:
        """How many there are."""

    @property
    def scratch_bytes(self) -> int: ...

    def steps(self) -> Iterator[Step]: ...


class Recipe(NamedTuple):
    """How to compute a row-major spec in panels. The defaults make one direct call."""

    spec: GemmSpec
    operands: Regions
    scratch_limit: int
    # "N" or "T": multiply a copy that is stored that way. None: use the operand in place.
    copy_a: str | None = None
    copy_b: str | None = None
    # Multiply into scratch, and move the result from there.
    copy_out: bool = False
    # The types of the multiplies, where they differ from the spec's.
    dtype: str | None = None
    sum_dtype: str | None = None
    compute: str | None = None
    # Copies are padded to multiples of these m, n and k.
    multiples: tuple[int, int, int] = (1, 1, 1)
    # No multiply has a larger batch, m, n or k.
    largest: tuple[int, int, int, int] | None = None
    # The axes that no block may cut, as letters.
    uncut: str = ""
    own_epilogue: bool = False
    # ReLU alone is ours. It commutes with rounding, so it can work on out in place.
    own_relu: bool = False
    # The copies of quantised operands have their plain values.
    unpack: bool = False
    split: bool = False
    peel: bool = False

    def copying(self, *names: str) -> "Recipe":
        """With the named matrices copied, in the layout that they have unless one is chosen."""
        return self._replace(
            copy_a=self.copy_a or (self.spec.trans_a.replace("C", "T") if "a" in names else None),
            copy_b=self.copy_b or (self.spec.trans_b.replace("C", "T") if "b" in names else None),
            copy_out=self.copy_out or "out" in names,
        )


def plain_recipe(
    spec: GemmSpec, views: Iterable[Region], scratch_limit: int, whole_sums: bool = False
) -> Recipe:
    """`views` are the matrices that BLAS strides cannot express, and that must be copied."""
    operands = regions_of(spec) | {view.buffer: view for view in views}
    copied = [view.buffer for view in views]
    if spec.layout == "col":
        spec = in_layout(spec, "row")
        operands = {name: operands[OPERANDS[name].mirror].transposed() for name in operands}
        copied = [OPERANDS[name].mirror for name in copied]
    uncut = "n" * is_gated(spec) + "k" * whole_sums
    # A fused epilogue sees plain float32 sums whatever was asked for, and so must a separate one.
    compute = "fp32" if whole_sums and spec.compute in ("fp16", "fp32_split", "int32") else None
    return Recipe(spec, operands, scratch_limit, compute=compute, uncut=uncut).copying(*copied)


class PassContext(NamedTuple):
    """Where planning stands: the recipe so far, the specs of its multiplies, and their findings."""

    recipe: Recipe
    specs: tuple[GemmSpec, ...]
    findings: list[Finding]
    env: Environment
    effort: Effort
    # The first of the backends.
    lead: BaseBackend
    # The findings that bind these backends, for another spec.
    check: Callable[[GemmSpec], list[Finding]]
    # For each backend that may be used, the codes of its objections to a spec; lazily.
    obstacles: Callable[[GemmSpec], Iterator[set[str]]]

    @property
    def multiply(self) -> GemmSpec:
        """The largest."""
        return self.specs[0]

    def severity(self, code_or_bug: str) -> str | None:
        found = {each.severity for each in self.findings if code_or_bug in (each.code, each.bug)}
        return next((level for level in ("error", "warning", "info") if level in found), None)

    def supported(self, spec: GemmSpec) -> bool:
        return not all(self.obstacles(spec))

    def supported_once_copied(self, spec: GemmSpec) -> bool:
        """Whether a backend takes it, if need be after `relayout` and `realign`."""
        return any(codes <= {"bad-layout", "misaligned"} for codes in self.obstacles(spec))
