"""The table of operands, and types that are narrower than a byte."""

import inspect

import pytest

from gemm_core import GemmSpec, Plan, gemm, plan_for
from gemm_core.planner.recipe import plain_recipe
from gemm_core.spec.dtypes import DTYPES, DType
from gemm_core.spec.operands import OPERANDS, VECTORS, OperandKind, stored_regions
from gemm_core.spec.regions import Arena, Region, byte_range


@pytest.mark.parametrize("door", [gemm, plan_for, Plan.__call__, Plan.bind])
def test_every_front_door_takes_every_operand(door):
    assert OPERANDS.keys() - {"ends"} <= inspect.signature(door).parameters.keys()


def test_a_new_operand_reaches_the_regions(monkeypatch):
    monkeypatch.setitem(OPERANDS, "shift", OperandKind("n", "int32", "shift", "bias"))
    monkeypatch.setattr("gemm_core.spec.operands.VECTORS", (*VECTORS, "shift"))
    spec = GemmSpec(m=2, n=5, k=3, dtype="fp16", bias=True, layout="col")
    assert stored_regions(spec)["shift"] == Region("shift", 0, "int32", (2,), (1,))
    assert plain_recipe(spec, (), 0).operands["shift"].strides == (0, 0, 1)


def test_regions_count_in_bits(monkeypatch):
    monkeypatch.setitem(DTYPES, "int4", DType("int4", 4, "int", 0, 0, ""))
    region = Arena().take("int4", (3, 10))
    assert (byte_range(region), region.nbytes, region.block((2, 4), (1, 6)).offset) == ((0, 15), 15, 12)  # fmt: skip
