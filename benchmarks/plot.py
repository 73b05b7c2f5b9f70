"""Draws the manual's plot: `python -m benchmarks.plot RESULTS.json docs/speedups.png`."""

import json
import math
import sys
from pathlib import Path

import matplotlib.pyplot as plt

_WAYS = ("gemm", "torch.compile", "CuPy", "nvmath")


def main(source: str, target: str) -> None:
    results = json.loads(Path(source).read_text())
    figure, (bars, cloud) = plt.subplots(1, 2, figsize=(12, 4.8), layout="constrained")
    figure.suptitle(results["machine"], fontsize=10)

    rows = results["rivals"]
    for place, way in enumerate(_WAYS):
        heights = [number + 0.2 * (place - 1.5) for number in range(len(rows))]
        bars.barh(heights, [row[way] for row in rows], 0.2, label=way)
    bars.set_yticks(range(len(rows)), [row["shape"].removesuffix(" bfloat16") for row in rows])
    bars.invert_yaxis()
    bars.axvline(1, color="black", linewidth=0.8)
    bars.set(title="Misaligned shapes", xlabel="speed against torch.mm")
    bars.legend()

    for label, remedied in (("realigned", True), ("direct", False)):
        rows = [row for row in results["random_shapes"] if ("realign" in row["plan"]) == remedied]
        sizes = [2 * math.prod(map(int, row["shape"].split()[:5:2])) for row in rows]
        cloud.scatter(sizes, [row["gemm"] for row in rows], s=12, label=label)
    cloud.axhline(1, color="black", linewidth=0.8)
    cloud.set(title="200 random shapes", xscale="log", xlabel="floating-point operations")
    cloud.set(ylabel="gemm's speed against torch.mm", ylim=(0, None))
    cloud.legend()
    figure.savefig(target, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
