"""Compares the snapshots of many nodes."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from gemm_core.api import diagnose
from gemm_core.diagnostics.snapshots import Snapshot, read_snapshot
from gemm_core.errors import OperandError
from gemm_core.findings import Finding
from gemm_core.spec import GemmSpec


class Group(NamedTuple):
    """Nodes that are alike in all that matters to a GEMM."""

    nodes: list[str]
    traits: dict[str, str]
    snapshot: Snapshot


class Fleet(NamedTuple):
    groups: list[Group]  # the largest first
    dead: dict[str, str]  # why each cannot run a GEMM on a GPU

    @property
    def odd(self) -> list[str]:
        """The nodes of every group that is smaller than the largest."""
        most = max((len(group.nodes) for group in self.groups), default=0)
        return [node for group in self.groups if len(group.nodes) < most for node in group.nodes]

    def differences(self, group: Group) -> dict[str, str]:
        """Its traits that are not those of the largest group."""
        usual = self.groups[0].traits
        return {name: value for name, value in group.traits.items() if value != usual[name]}


class Verdict(NamedTuple):
    """What becomes of one spec on one group's GPUs."""

    plans: tuple[str, ...]
    findings: tuple[Finding, ...]

    @property
    def outline(self) -> str:
        codes = sorted({f"{each.severity} {each.bug or each.code}" for each in self.findings})
        return f"{', '.join(codes) or 'no findings'}; plan: {' or '.join(self.plans)}"


def _files(paths: Iterable[Path]) -> list[Path]:
    files: list[Path] = []
    for path in paths:
        # Path.exists raises for a name that is too long, or in a folder that may not be read.
        if not os.path.exists(path):  # noqa: PTH110
            raise OperandError(f"there is no file {path}")
        files += sorted(path.glob("*.json*")) if path.is_dir() else [path]
    return list(dict.fromkeys(files))


def _traits(snapshot: Snapshot, ignore: Sequence[str]) -> dict[str, str]:
    env = snapshot.environment
    gpus = Counter(each.gpu or f"cc {each.cc}" for each in snapshot.devices or [env])
    troubles = {
        f"{each.severity} {each.bug or each.code}"
        for each in snapshot.findings
        if each.severity != "info" and each.code not in ignore
    }
    return {
        "gpus": ", ".join(f"{count} x {name}" for name, count in sorted(gpus.items())),
        "cublas": env.cublas or "unknown",
        "driver": env.driver or "unknown",
        "variables": " ".join(f"{name}={value}" for name, value in sorted(env.variables)) or "none",
        "findings": ", ".join(sorted(troubles)) or "none",
    }


def read_fleet(paths: Iterable[Path], ignore: Sequence[str] = ()) -> Fleet:
    """A node is named after its file. One whose file is empty or damaged did not answer."""
    files = _files(paths)
    names = [path.name.removesuffix(".gz").removesuffix(".json") for path in files]
    if len(set(names)) < len(names):
        names = list(map(str, files))
    alike: dict[tuple[str, ...], list[tuple[str, Snapshot]]] = defaultdict(list)
    dead, unread = {}, []
    for name, path in zip(names, files, strict=True):
        try:
            snapshot = read_snapshot(path)
        except OperandError as problem:
            unread.append(str(problem))
            empty = path.is_file() and not path.stat().st_size
            dead[name] = "its snapshot is empty" if empty else str(problem)
            continue
        env = snapshot.environment
        if not env.has_gpu or env.cublas_problem:
            dead[name] = env.gpu_problem or env.cublas_problem or "it has no GPU"
        else:
            alike[tuple(_traits(snapshot, ignore).values())].append((name, snapshot))
    if len(unread) == len(files):
        raise OperandError(unread[0] if unread else "there are no snapshots in these folders")
    groups = [
        Group([name for name, _ in nodes], _traits(nodes[0][1], ignore), nodes[0][1])
        for nodes in alike.values()
    ]
    return Fleet(sorted(groups, key=lambda group: -len(group.nodes)), dead)


def verdict_of(spec: GemmSpec, group: Group, ignore: Sequence[str]) -> Verdict:
    kinds = dict.fromkeys(group.snapshot.devices or [group.snapshot.environment])
    reports = [diagnose(spec, env, ignore=ignore) for env in kinds]
    plans = (
        " + ".join((each.plan.backend, *each.plan.remedies)) if each.plan else "none"
        for each in reports
    )
    findings = (each for report in reports for each in report.findings if each.severity != "info")
    return Verdict(tuple(dict.fromkeys(plans)), tuple(dict.fromkeys(findings)))
