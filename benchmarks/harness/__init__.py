"""What a suite needs to describe its rows."""

from benchmarks.harness.answers import (
    lines_grouped,
    lines_in_any_order,
    lines_in_order,
    numbers_by_key,
)
from benchmarks.harness.cache import Data, dataset
from benchmarks.harness.engines import CORES
from benchmarks.harness.memory import PeakMemory
from benchmarks.harness.rows import Figure, Goal, Growth, Probe, Row, Traffic

__all__ = [
    "CORES",
    "Data",
    "Figure",
    "Goal",
    "Growth",
    "PeakMemory",
    "Probe",
    "Row",
    "Traffic",
    "dataset",
    "lines_grouped",
    "lines_in_any_order",
    "lines_in_order",
    "numbers_by_key",
]
