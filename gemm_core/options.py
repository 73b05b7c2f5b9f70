"""The options that every front door shares."""

from collections.abc import Iterable
from typing import NamedTuple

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

    def ignores(self, finding: Finding) -> bool:
        return finding.code in self.ignore or (finding.bug or "").lower() in self.ignore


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
    return Options(backend, *parse_device(device), bool(remedies), bool(strict), codes, bool(tune))
