"""Turn a race's saved results into the benchmarks page's tables and chart."""

import argparse
import json
import re
import statistics
from pathlib import Path

from benchmarks.race.engines import NAMES, OURS, SUITES, TAIL, load
from benchmarks.race.report import duration, fastest_peer

HERE = Path(__file__).parent
DOCS = HERE.parents[1] / "docs"
STEP = "staticgraph-step"
SIZES = ("public", "odd")


def ratio(row, figure="step_s"):
    if "error" in row[STEP]:
        raise SystemExit(f"a run of ours does not count: {row[STEP]['error']}")
    return fastest_peer(row, figure)[1] / row[STEP][figure]


def shown(value):
    return f"{value:.2f}x" if value >= 1 else f"**{value:.2f}x**"


def table(head, rows):
    lines = [head, ["---"] + ["--:"] * (len(head) - 1), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def race_table(results):
    rows = []
    for name in NAMES:
        row = results["public"][name]
        for label, figure in (name, "step_s"), (f"its last {TAIL} batches", "tail_s"):
            if ours := row[STEP].get(figure):
                peer, seconds = fastest_peer(row, figure)
                form = "" if (variant := row[STEP]["variant"]) == "plain" else f" ({variant})"
                ratios = [shown(ratio(results[size][name], figure)) for size in SIZES]
                rows.append([label + form, duration(ours), peer, duration(seconds), *ratios])
    for group, names in (SUITES | {"all": NAMES}).items():
        ratios = [[ratio(results[size][name]) for name in names] for size in SIZES]
        means = [shown(statistics.geometric_mean(each)) for each in ratios]
        rows.append([f"*geometric mean, {group} {len(names)}*", "", "", "", *means])
    return table(["Workload", "Ours", "Fastest peer", "Its step", "Ratio", "At odd sizes"], rows)


def start_table(results):
    columns = {
        "Ours": (STEP, "first_step_s"),
        "Ours, second process": (STEP, "cached_first_step_s"),
        "jax-jit": ("jax-jit", "first_step_s"),
        "torch-compile": ("torch-compile", "first_step_s"),
    }
    rows = []
    for name in NAMES:
        row = results[name]
        times = [duration(row.get(engine, {}).get(key)) for engine, key in columns.values()]
        peaks = {engine: run["peak_rss_mb"] for engine, run in row.items() if "error" not in run}
        peers = [x for x in peaks if x not in OURS and not x.startswith("chainer")]
        leanest = min(peers, key=peaks.get)
        rows.append([name, *times, f"{peaks[STEP]} MB", f"{peaks[leanest]} MB, {leanest}"])
    for suite, names in SUITES.items():
        sums = [sum(results[x][e]["first_step_s"] for x in names) for e in (STEP, "jax-jit")]
        rows.append([f"*sum, {suite}*", duration(sums[0]), "", duration(sums[1]), "", "", ""])
    return table(["Workload", *columns, "Our memory", "The leanest peer's"], rows)


def mode_table(results, peak_gflops):
    modes, rows = [STEP, "staticgraph-chain", "staticgraph-eager", "chainer-eager"], []
    for name in SUITES["tuned"]:
        floor = load(name, "public").flops() / peak_gflops / 1e9
        times = [duration(results[name].get(engine, {}).get("step_s")) for engine in modes]
        rows.append([name, f"{floor / results[name][STEP]['step_s']:.0%}", *times])
    return table(["Workload", "Of BLAS peak", *modes], rows)


def draw(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "race"})
    figure, axes = plt.subplots(figsize=(7, 7.5), layout="constrained")
    for shift, size in zip((-0.2, 0.2), SIZES, strict=True):
        ratios = [ratio(results[size][name]) for name in NAMES]
        places = [place + shift for place in range(len(NAMES))]
        bars = axes.barh(places, ratios, 0.38, label=f"{size} sizes")
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(NAMES)), NAMES)
    axes.invert_yaxis()
    axes.set_xlabel("fastest peer's time / ours (above 1, ours is faster)")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=HERE / "results.json")
    record = json.loads(parser.parse_args().results.read_text())
    results = record["results"]
    if missing := [f"{x} ({s})" for s in SIZES for x in NAMES if x not in results.get(s, ())]:
        parser.error(f"the means need every workload; race {', '.join(missing)} into that file")
    tables = {
        "race": race_table(results),
        "start": start_table(results["public"]),
        "modes": mode_table(results["public"], max(record["gemm_gflops"].values())),
    }
    page = (DOCS / "benchmarks.md").read_text()
    for name, text in tables.items():
        page = re.sub(rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>\n{text}\n\n\2", page)
    draw(results, DOCS / "race.svg")
    (DOCS / "benchmarks.md").write_text(page)


if __name__ == "__main__":
    main()
