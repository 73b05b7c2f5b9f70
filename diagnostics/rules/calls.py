"""Codes for faults in how a call is made. No spec has them, so no rule looks for them."""

from gemm_core.diagnostics.rules.text import MANUAL, RuleText
from gemm_core.protocols import Rule

RULES: tuple[Rule, ...] = ()
_CHECK = "gemm-doctor check -m 64 -n 64 -k 64 --dtype fp32 --gpu A100"
TEXTS = (
    RuleText(
        "bad-argument",
        "An argument is illegal, or the routine has no place for it.",
        "cuBLAS answers INVALID_VALUE. The usual cause in hand-written calls is a leading "
        "dimension that was worked out for row-major matrices.",
        f"{_CHECK} --batch 8 --backend sgemm_ex",
        "Correct the argument, or use a backend that takes it.",
        (MANUAL,),
    ),
    RuleText(
        "wrong-device",
        "The memory is on one device, and the work was sent to another.",
        "A cuBLAS handle belongs to the GPU that was current when it was made, and NumPy can "
        "reach only the host.",
        f"{_CHECK} --backend numpy",
        "Move the arrays, or select their device before the call.",
        (MANUAL,),
    ),
)
