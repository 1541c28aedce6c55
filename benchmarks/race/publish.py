"""Turn a race's saved results into the benchmarks page's tables and chart."""

import argparse
import json
import re
import statistics
from pathlib import Path

from benchmarks.race.engines import SUITES, TAIL
from benchmarks.race.report import duration, fastest_peer
from benchmarks.race.tuned import workloads as wl

HERE = Path(__file__).parent
DOCS = HERE.parents[1] / "docs"
STEP = "staticgraph-step"


def ratio(row):
    if "error" in row[STEP]:
        raise SystemExit(f"a run of ours does not count: {row[STEP]['error']}")
    return fastest_peer(row)[1] / row[STEP]["step_s"]


def table(head, rows):
    lines = [head, ["---"] + ["--:"] * (len(head) - 1), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def results_of(record, suite, size):
    results = record["results"].get(size, {})
    return {name: results[name] for name in SUITES[suite] if name in results}


def wide_table(results):
    rows = []
    for name, row in results.items():
        for label, figure in (name, "step_s"), (f"its last {TAIL} batches", "tail_s"):
            if ours := row[STEP].get(figure):
                peer, seconds = fastest_peer(row, figure)
                first = duration(row[STEP]["first_step_s"]) if label == name else ""
                cells = [duration(ours), peer, duration(seconds), f"**{seconds / ours:.2f}x**"]
                rows.append([label, *cells, first])
    mean = statistics.geometric_mean(map(ratio, results.values()))
    rows.append(["geometric mean", "", "", "", f"**{mean:.2f}x**", ""])
    return table(["Workload", "Ours", "Fastest peer", "Its step", "Ratio", "Our first step"], rows)


def step_table(record, size):
    peak, results, rows = max(record["gemm_gflops"].values()), results_of(record, "tuned", size), []
    for name, row in results.items():
        peer, seconds = fastest_peer(row)
        ours, floor = row[STEP]["step_s"], wl.Workload(name, size).flops() / peak / 1e9
        cells = [duration(ours), peer, duration(seconds), f"**{ratio(row):.2f}x**"]
        rows.append([name, *cells, f"{floor / ours:.0%}"])
    mean = statistics.geometric_mean(map(ratio, results.values()))
    rows.append(["geometric mean", "", "", "", f"**{mean:.2f}x**", ""])
    return table(["Workload", "Ours", "Fastest peer", "Its step", "Ratio", "Of BLAS peak"], rows)


def figure_table(results, columns, show):
    rows = [
        [name, *(show(row.get(engine, {}).get(key)) for engine, key in columns.values())]
        for name, row in results.items()
    ]
    return table(["Workload", *columns], rows)


def tables(record):
    """Return the tables that the record has results for, by their names in the page."""
    wide = {f"wide {size}": results_of(record, "wide", size) for size in ("public", "odd")}
    made = {
        name: f"The wide suite, at the {name.split()[1]} sizes:\n\n{wide_table(results)}"
        for name, results in wide.items()
        if results
    }
    if not (public := results_of(record, "tuned", "public")):
        return made
    modes = ["staticgraph-chain", "torch-eager", "staticgraph-eager", "chainer-eager"]
    compilers = [STEP, "jax-jit", "torch-compile"]
    first = {engine: (engine, "first_step_s") for engine in compilers}
    first = {"ours, second process": (STEP, "cached_first_step_s"), **first}
    return made | {
        "public": step_table(record, "public"),
        "odd": step_table(record, "odd"),
        "modes": figure_table(public, {e: (e, "step_s") for e in modes}, duration),
        "first": figure_table(public, first, duration),
        "memory": figure_table(public, {e: (e, "peak_rss_mb") for e in compilers}, "{} MB".format),
    }


def draw(record, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "race"})
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for shift, size in ((-0.2, "public"), (0.2, "odd")):
        ratios = [ratio(record["results"][size][name]) for name in wl.NAMES]
        bars = axes.barh(
            [i + shift for i in range(len(ratios))], ratios, 0.38, label=f"{size} sizes"
        )
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(wl.NAMES)), wl.NAMES)
    axes.invert_yaxis()
    axes.set_xlabel("fastest peer's time / ours (above 1, ours is faster)")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=HERE / "results.json")
    record = json.loads(parser.parse_args().results.read_text())
    page = (DOCS / "benchmarks.md").read_text()
    for name, text in tables(record).items():
        page = re.sub(rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>\n{text}\n\n\2", page)
    if results_of(record, "tuned", "public"):
        draw(record, DOCS / "race.svg")
    (DOCS / "benchmarks.md").write_text(page)


if __name__ == "__main__":
    main()
