"""Extensions: what a Trainer does between updates."""

from staticgraph.training.extensions import log_report, snapshot_writers
from staticgraph.training.extensions.evaluator import Evaluator
from staticgraph.training.extensions.graphs import DumpGraph, dump_graph, unchain_variables
from staticgraph.training.extensions.log_report import LogReport, PrintReport
from staticgraph.training.extensions.observers import (
    FailOnNonNumber,
    MicroAverage,
    ParameterStatistics,
    observe_lr,
    observe_value,
)
from staticgraph.training.extensions.plots import PlotReport, VariableStatisticsPlot
from staticgraph.training.extensions.progress_bar import ProgressBar
from staticgraph.training.extensions.shifts import (
    CosineShift,
    ExponentialShift,
    InverseShift,
    LinearShift,
    MultistepShift,
    PolynomialShift,
    StepShift,
    WarmupShift,
)
from staticgraph.training.extensions.snapshots import snapshot, snapshot_object

__all__ = [
    "CosineShift", "DumpGraph", "Evaluator", "ExponentialShift", "FailOnNonNumber", "InverseShift",
    "LinearShift",
    "LogReport", "MicroAverage", "MultistepShift", "ParameterStatistics", "PlotReport",
    "PolynomialShift", "PrintReport", "ProgressBar", "StepShift", "VariableStatisticsPlot",
    "WarmupShift", "dump_graph", "observe_lr", "observe_value", "snapshot", "snapshot_object",
    "snapshot_writers", "unchain_variables",
]  # fmt: skip
