"""The cost columns of a paper's table, and the units that they can be stated in."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal

from relightbench.metrics.registry import MetricSpec
from relightbench.scoring.results import Result

_COUNT_UNITS = {
    "K": Decimal("1e3"),
    "M": Decimal("1e6"),
    "G": Decimal("1e9"),
    "B": Decimal("1e9"),
    "T": Decimal("1e12"),
}
_BYTE_UNITS = {
    "KB": Decimal("1e3"),
    "MB": Decimal("1e6"),
    "GB": Decimal("1e9"),
    "KiB": Decimal(2**10),
    "MiB": Decimal(2**20),
    "GiB": Decimal(2**30),
}
_TIME_UNITS = {
    **dict.fromkeys(["s", "sec", "seconds"], Decimal(1)),
    **dict.fromkeys(["ms", "msec", "milliseconds"], Decimal("1e-3")),
    **dict.fromkeys(["us", "µs"], Decimal("1e-6")),
    "min": Decimal(60),
}


@dataclass(frozen=True)
class CostSpec:
    """One cost column."""

    spec: MetricSpec
    unit: str  # in which the column is printed
    units: Mapping[str, Decimal]  # the size of each unit that a cited row may use
    result_key: str  # in `Result.cost`
    synonyms: tuple[str, ...] = ()  # its other headings, in lower case and without spaces
    factor: float = 1  # from the stored value to this quantity


COST_SPECS = {
    "parameters": CostSpec(
        MetricSpec("Params (M)", 0, decimals=2, minimum=0),
        unit="M",
        units=_COUNT_UNITS,
        result_key="parameters",
        synonyms=("params", "param", "parametercount"),
    ),
    "flops": CostSpec(
        MetricSpec("GFLOPs", 0, decimals=2, minimum=0),
        unit="G",
        units=_COUNT_UNITS,
        result_key="flops",
    ),
    "macs": CostSpec(
        MetricSpec("GMACs", 0, decimals=2, minimum=0),
        unit="G",
        units=_COUNT_UNITS,
        result_key="flops",
        factor=0.5,
    ),
    "memory": CostSpec(
        MetricSpec("Memory (MB)", 0, decimals=0, minimum=0),
        unit="MB",
        units=_BYTE_UNITS,
        result_key="peak_bytes",
        synonyms=("mem", "peakmemory", "gpumemory"),
    ),
    "time": CostSpec(
        MetricSpec("Time (ms)", 0, decimals=1, minimum=0),
        unit="ms",
        units=_TIME_UNITS,
        result_key="seconds",
        synonyms=("runtime", "latency", "inferencetime"),
    ),
}
OPERATION_COUNT_KEYS = ("flops", "macs")


def get_cost(result: Result, key: str) -> float | None:
    """Return the cost `key` of `result` in the unit of its column, or None if it is unknown."""
    cost_spec = COST_SPECS[key]
    stated = {"parameters": result.training.get("parameters"), "seconds": result.runtime_seconds}
    value = (stated | result.cost).get(cost_spec.result_key)
    if value is None:
        return None
    return float(value * cost_spec.factor / float(cost_spec.units[cost_spec.unit]))
