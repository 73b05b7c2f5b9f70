"""Relayout: transpose int8 and fp8 operands so that both run along k, as their kernels need."""

from gemm_core.remedies.recipe import Recipe, Situation


def relayout(situation: Situation) -> Recipe | None:
    severity = situation.severity("bad-layout")
    wanted = severity == "warning" and situation.effort != "direct"
    # Padding copies anyway, and helps only the good layout.
    padding = severity is not None and situation.severity("misaligned") == "error"
    if not (severity == "error" or wanted or padding):
        return None
    recipe, spec = situation.recipe, situation.multiply
    return recipe._replace(
        copy_a=recipe.copy_a if spec.trans_a == "N" else "N",
        copy_b=recipe.copy_b if spec.trans_b == "T" else "T",
    )
