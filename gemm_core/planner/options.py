"""The options that every front door shares."""

import difflib
from collections.abc import Iterable
from typing import NamedTuple

from gemm_core import registry
from gemm_core.builtin import builtin
from gemm_core.data import table
from gemm_core.environment import parse_device
from gemm_core.errors import OperandError
from gemm_core.findings import Finding


class Options(NamedTuple):
    backend: str | None = None
    device_kind: str | None = None
    device_index: int | None = None
    remedies: bool = True
    strict: bool = False
    ignore: frozenset[str] = frozenset()
    tune: bool = False
    batch_invariant: bool = False

    def ignores(self, finding: Finding) -> bool:
        return finding.code in self.ignore or (finding.bug or "").lower() in self.ignore


def check_spelling(option: str, name: str) -> str | None:
    """Raise if no finding has this name. Plug-ins do not declare theirs, so then only doubt it."""
    codes = builtin("codes")
    if name.lower() in codes or name.upper() in table("bugs")["bug"]:
        return None
    close = difflib.get_close_matches(name.lower(), codes, n=1, cutoff=0.8)
    hint = f"Did you mean {close[0]}?" if close else "`gemm-doctor rules` and `bugs` list them."
    if not registry.has_plug_ins():
        raise OperandError(f"{option} {name} is no code or bug id. {hint}")
    return f"{option} {name} is no built-in code. {hint}" if close else None


def parse_options(
    backend: str | None,
    device: object,
    remedies: bool,
    strict: bool,
    ignore: Iterable[str],
    tune: bool,
) -> Options:
    if backend is not None and not isinstance(backend, str):
        raise OperandError(f'backend is {backend!r}: give a name, such as "gemm_ex"')
    try:
        codes = frozenset(map(str.lower, [ignore] if isinstance(ignore, str) else ignore))
    except TypeError:
        raise OperandError(f'ignore is {ignore!r}: give codes or bug ids, as ["K51"]') from None
    if "" in codes:
        raise OperandError('ignore has an empty name: give codes or bug ids, as ["K51"]')
    for code in codes:
        check_spelling("ignore", code)
    return Options(backend, *parse_device(device), bool(remedies), bool(strict), codes, bool(tune))
