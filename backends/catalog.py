"""The built-in backends, highest priority first."""

from gemm_core.backend import BaseBackend
from gemm_core.backends.cpu.backend import NumpyBackend
from gemm_core.backends.cublas.classic import GemmEx, Legacy, SgemmEx
from gemm_core.backends.cublas.lt import Lt
from gemm_core.backends.cublas.syrk import Syrk
from gemm_core.backends.hopper.backend import Hopper, Triangle
from gemm_core.backends.tiled.backend import Grouped, Int4, Invariant, TiledBackend

BACKENDS: tuple[BaseBackend, ...] = (
    Lt("lt", 80),
    GemmEx("gemm_ex", 70),
    GemmEx("gemm_ex_64", 60),
    SgemmEx("sgemm_ex", 50),
    SgemmEx("sgemm_ex_64", 40),
    Legacy("legacy", 30),
    Legacy("legacy_64", 20),
    Syrk("syrk", 15),
    TiledBackend("tiny", 14),
    TiledBackend("small", 13),
    TiledBackend("decode", 12),
    TiledBackend("thin", 11),
    Hopper("hopper", 10),
    Triangle("triangle", 9),
    Invariant("invariant", 8),
    Grouped("grouped", 7),
    Int4("int4", 6),
    NumpyBackend("numpy", 0),
)
