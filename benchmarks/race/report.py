"""The race's results as a table."""

import itertools
import statistics

from benchmarks.race.engines import ENGINES, OURS, REFERENCES
from benchmarks.race.tuned import workloads as wl

ROW = "  {:<18}{:>9}{:>12}{:>9}{:>8}{:>11}  {}"


def duration(seconds):
    if seconds is None:
        return "-"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.3g} {unit}"


def report(record, sizes, names):
    peak = max(record["gemm_gflops"].values(), default=None)
    print(record["machine"], "\nfloat32 GEMM, GFLOP/s:", record["gemm_gflops"])
    ratios = {}
    for size, name in itertools.product(sizes, names):
        row, flops = record["results"].get(size, {}).get(name), wl.Workload(name, size).flops()
        if not row:
            continue
        peers = {e: r["step_s"] for e, r in row.items() if e not in OURS and "error" not in r}
        winner = min(peers, key=peers.get, default=None)
        floor = duration(peak and flops / peak / 1e9)
        print(f"\n{name} ({size}): {flops / 1e6:.4g} MFLOP, floor {floor}")
        print(ROW.format("engine", "step", "first step", "cached", "RSS MB", "loss diff", "as"))
        for engine in filter(row.get, ENGINES):
            r = row[engine]
            if "error" in r:
                print(f"  {engine:<18}n/a ({r['error']})")
                continue
            note = "  <- fastest peer" if engine == winner else ""
            if engine in OURS and winner:
                ratio = peers[winner] / r["step_s"]
                ratios.setdefault((size, engine), []).append(ratio)
                note = f"  ratio {ratio:.2f}"
            gap = (
                f"{r['deviation']:.0e}"
                if "deviation" in r
                else "reference"
                if engine in REFERENCES
                else "unchecked"
            )
            times = (duration(r.get(k)) for k in ("step_s", "first_step_s", "cached_first_step_s"))
            configuration = f"{r['variant']} x{r['threads']}{note}"
            print(ROW.format(engine, *times, r["peak_rss_mb"], gap, configuration))
    print("\ngeometric mean of fastest-peer time / staticgraph time:" + ("" if ratios else " n/a"))
    for (size, engine), values in ratios.items():
        print(
            f"  {size} {engine} ({len(values)} of {len(names)} workloads): "
            f"{statistics.geometric_mean(values):.2f}"
        )
