"""Whether host arrays are multiplied sooner on the CPU or on a GPU."""

from typing import NamedTuple

from gemm_core.dtypes import DOUBLES, DTYPES
from gemm_core.host.staging import cores
from gemm_core.tables import table

# A trip must promise this much: the estimates are rough, and a GPU has other users.
_MARGIN = 1.25


class HostRates(NamedTuple):
    """In the units of data/costs.toml."""

    cpu_rate: float  # NumPy's, in float64
    gpu_rate: float
    latency: float
    bandwidth: float


def shipped_rates() -> HostRates:
    host = table("costs")["host"]
    return HostRates(
        host["rate_per_core"] * cores(), host["gpu_rate"], host["latency"], host["bandwidth"]
    )


def worth_a_trip(rates: HostRates, products: int, nbytes: int, dtype: str) -> bool:
    operations = 2e-6 * products * (4 if DTYPES[dtype].kind == "complex" else 1)
    # NumPy sums int8 in float64, and the narrow floats in float32.
    on_cpu = operations / (rates.cpu_rate * (1 if dtype in (*DOUBLES, "int8") else 2))
    arithmetic = operations / rates.gpu_rate if dtype in DOUBLES else 0
    return on_cpu > _MARGIN * (rates.latency + 1e-6 * nbytes / rates.bandwidth + arithmetic)
