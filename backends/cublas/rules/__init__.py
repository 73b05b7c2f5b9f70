"""What would happen to a direct cuBLAS call. Each file has its rules, and their codes' texts."""

from gemm_core.backend import Rule
from gemm_core.backends.cublas.rules import (
    accuracy,
    known_bugs,
    layout,
    machine,
    sizes,
    speed,
    types,
)

_FILES = (machine, types, sizes, known_bugs, layout, speed, accuracy)
RULES: tuple[Rule, ...] = tuple(rule for file in _FILES for rule in file.RULES)
TEXTS = tuple(text for file in _FILES for text in file.TEXTS)
