"""Realign: pad or peel misaligned extents and addresses, where that is needed or pays."""

from gemm_core.alignment import Misalignment, misalignments
from gemm_core.costs import copy_time, gemm_time, margin, matrix_bytes
from gemm_core.remedies.peel import Peeled, can_peel
from gemm_core.remedies.recipe import Recipe, Situation
from gemm_core.spec import has_epilogue

# Padding an extent means copying the two matrices that have it.
_SHARED_BY = {"m": ("a", "out"), "n": ("b", "out"), "k": ("a", "b")}
_SHORTEST_PEELING = 12  # microseconds


def realign(situation: Situation) -> Recipe | None:
    severity, effort = situation.severity("misaligned"), situation.effort
    if severity is None or (severity != "error" and effort == "direct"):
        return None
    recipe, spec = situation.recipe, situation.multiply
    if recipe.peel:
        return None
    if severity == "error":
        return _pad(
            recipe, [fault for each in situation.multiplies for fault in misalignments(each)]
        )
    faults = misalignments(spec)
    padded = _pad(recipe, faults)
    if effort == "pad":
        return padded

    aligned = gemm_time(spec)
    padded_time = aligned + _added_copy_time(situation, padded)
    best, best_time = padded, padded_time
    # Peeling saves the copy of out, but its edges take at least as long as a launch or two.
    promising = effort == "peel" or padded_time - aligned > _SHORTEST_PEELING
    if promising and all(fault.matrix == "out" for fault in faults) and can_peel(recipe):
        peeled = Peeled(recipe)
        # It multiplies the leading dimensions, which can break a limit of its own.
        findings = [finding for each in peeled.specs for finding in situation.check(each)]
        if all(finding.severity != "error" for finding in findings):
            if effort == "peel":
                return recipe._replace(peel=True)
            if (peeled_time := peeled.time()) < padded_time:
                best, best_time = recipe._replace(peel=True), peeled_time
    direct = gemm_time(spec, min(fault.aligned_bytes for fault in faults))
    return best if direct > best_time * margin(situation.env) else None


def _pad(recipe: Recipe, faults: list[Misalignment]) -> Recipe:
    multiples = dict(zip("mnk", recipe.multiples, strict=True))
    copied = {fault.matrix for fault in faults}
    for fault in faults:
        if fault.field in multiples:
            multiples[fault.field] = max(multiples[fault.field], fault.multiple)
            copied.update(_SHARED_BY[fault.field])
    return recipe.copying(*copied)._replace(
        multiples=(multiples["m"], multiples["n"], multiples["k"])
    )


def _added_copy_time(situation: Situation, padded: Recipe) -> float:
    recipe, spec = situation.recipe, situation.multiply
    nbytes = matrix_bytes(spec)
    if spec.accumulate or has_epilogue(spec):
        nbytes["out"] *= 2  # The sums then travel unrounded.
    # One launch copies both inputs, and another the result.
    inputs = nbytes["a"] * (padded.copy_a != recipe.copy_a) + nbytes["b"] * (
        padded.copy_b != recipe.copy_b
    )
    result = nbytes["out"] * (padded.copy_out and not (recipe.copy_out or recipe.own_epilogue))
    return sum(copy_time(each) for each in (inputs, result) if each)
