"""The texts of the findings' codes."""

from collections.abc import Iterator

from gemm_core.diagnostics.rules import TEXTS
from tools.references.markdown import code, link


def page() -> Iterator[str]:
    yield "# Rules"
    yield (
        "The code of each [finding](../calling.md#findings). "
        "`gemm-doctor rules CODE` prints the same text."
    )
    yield ", ".join(link(code(name), name) for name in sorted(TEXTS))
    for name, rule in sorted(TEXTS.items()):
        yield f"## {name}"
        yield f"{rule.what} {rule.why}"
        sources = ", ".join(f"<{source}>" for source in rule.sources)
        items = {"Fix": rule.fix, "Example": code(rule.example), "Sources": sources}
        yield "\n".join(f"- **{label}:** {text}" for label, text in items.items() if text)
