"""Turn a race's saved results into the benchmarks page's tables and chart."""

import argparse
import json
import re
import statistics
from pathlib import Path

from benchmarks.race.engines import OURS
from benchmarks.race.report import duration
from benchmarks.race.tuned import workloads as wl

HERE = Path(__file__).parent
DOCS = HERE.parents[1] / "docs"
STEP = "staticgraph-step"


def fastest_peer(row):
    peers = {e: r["step_s"] for e, r in row.items() if e not in OURS and "error" not in r}
    return min(peers.items(), key=lambda peer: peer[1])


def ratio(row):
    return fastest_peer(row)[1] / row[STEP]["step_s"]


def table(head, rows):
    lines = [head, ["---"] + ["--:"] * (len(head) - 1), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def step_table(record, size):
    peak, results, rows = max(record["gemm_gflops"].values()), record["results"][size], []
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
    public = record["results"]["public"]
    modes = ["staticgraph-chain", "torch-eager", "staticgraph-eager", "chainer-eager"]
    compilers = [STEP, "jax-jit", "torch-compile"]
    first = {engine: (engine, "first_step_s") for engine in compilers}
    first = {"ours, second process": (STEP, "cached_first_step_s"), **first}
    return {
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
    draw(record, DOCS / "race.svg")
    (DOCS / "benchmarks.md").write_text(page)


if __name__ == "__main__":
    main()
