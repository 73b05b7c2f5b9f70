"""The built-in rules. Each file holds its checks and the texts of their codes."""

from gemm_core.diagnostics.rules import accuracy, calls, known_bugs, layout, machine, sizes, types
from gemm_core.diagnostics.rules.text import RuleText
from gemm_core.protocols import Rule

_FILES = (machine, types, sizes, known_bugs, layout, accuracy, calls)
RULES: tuple[Rule, ...] = tuple(rule for file in _FILES for rule in file.RULES)
TEXTS: dict[str, RuleText] = {text.code: text for file in _FILES for text in file.TEXTS}
