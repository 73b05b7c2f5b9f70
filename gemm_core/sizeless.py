"""Remembers the checks that look at a GEMM's types and options, and never at its sizes."""

from collections.abc import Callable, Iterable
from functools import wraps
from operator import itemgetter
from typing import Any, TypeVar

from gemm_core.caches import Cache
from gemm_core.environment import Environment
from gemm_core.spec import GemmSpec, has_product

Result = TypeVar("Result")
_FIELDS = (
    "dtype", "b_dtype", "out_dtype", "compute", "accumulate", "bias", "activation", "scaling",
    "algo",
)  # fmt: skip
_values = itemgetter(*_FIELDS)


def sizeless(
    check: Callable[[GemmSpec, Environment], Iterable[Result]],
) -> Callable[[GemmSpec, Environment], tuple[Result, ...]]:
    """`check` is given a likeness of the spec, so it cannot come to depend on the sizes.

    The likeness keeps only whether anything is multiplied, and whether there is a batch.
    """
    # Hashing an Environment is slow. Each entry holds its own, so no other can take its id.
    known: Cache[tuple[Any, ...], tuple[tuple[Result, ...], Environment]] = Cache(256)

    @wraps(check)
    def remembering(spec: GemmSpec, env: Environment) -> tuple[Result, ...]:
        key = values, multiplies, batched, _ = (
            _values(spec.__dict__), has_product(spec), spec.batch > 1, id(env),
        )  # fmt: skip
        if (entry := known.get(key)) is None:
            fields = dict(zip(_FIELDS, values, strict=True))
            likeness = GemmSpec(m=1, n=1, k=int(multiplies), batch=1 + batched, **fields)
            entry = known.keep(key, (tuple(check(likeness, env)), env))
        return entry[0]

    return remembering
