"""The race's results as a table."""

import itertools
import statistics

from benchmarks.race.engines import ENGINES, OURS, REFERENCES, SUITES, TAIL, load

ROW = "  {:<18}{:>9}{:>12}{:>9}{:>8}{:>11}  {}"


def duration(seconds):
    if seconds is None:
        return "-"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.3g} {unit}"


def fastest_peer(row, figure="step_s"):
    """Return an engine and its time, or two Nones."""
    peers = {e: r[figure] for e, r in row.items() if e not in OURS and "error" not in r}
    return min(peers.items(), key=lambda peer: peer[1], default=(None, None))


def _standing(row, engine, figure):
    winner, seconds = fastest_peer(row, figure)
    if engine in OURS and winner:
        return f"  ratio {seconds / row[engine][figure]:.2f}"
    return "  <- fastest peer" if engine == winner else ""


def _print_engine(row, engine):
    r = row[engine]
    if "error" in r:
        print(f"  {engine:<18}n/a ({r['error']})")
        return
    unchecked = "reference" if engine in REFERENCES else "unchecked"
    gap = f"{r['deviation']:.0e}" if "deviation" in r else unchecked
    times = (duration(r.get(k)) for k in ("step_s", "first_step_s", "cached_first_step_s"))
    form = f"{r['variant']} x{r['threads']}{_standing(row, engine, 'step_s')}"
    print(ROW.format(engine, *times, r["peak_rss_mb"], gap, form))
    if "tail_s" in r:
        label = f"last {min(TAIL, r['steps'])}"
        print(f"    {label:<16}{duration(r['tail_s']):>9}{_standing(row, engine, 'tail_s')}")
    if "stats" in r:
        print("   ", ", ".join(f"{count} {kind}" for kind, count in r["stats"].items()))


def report(record, sizes, names):
    peak = max(record["gemm_gflops"].values(), default=None)
    print(record["machine"], "\nfloat32 GEMM, GFLOP/s:", record["gemm_gflops"])
    ratios = {}
    for size, name in itertools.product(sizes, names):
        if not (row := record["results"].get(size, {}).get(name)):
            continue
        w, note = load(name, size), ""
        if flops := w.flops():
            note = (
                f": {flops / 1e6:.4g} MFLOP, {duration(peak and flops / peak / 1e9)} at BLAS peak"
            )
        elif w.is_stream:
            note = ": the mean step of a whole stream, compiles included"
        print(f"\n{name} ({size}){note}")
        print(ROW.format("engine", "step", "first step", "cached", "RSS MB", "loss diff", "as"))
        _, peer = fastest_peer(row)
        for engine in filter(row.get, ENGINES):
            _print_engine(row, engine)
            if peer and engine in OURS and "error" not in row[engine]:
                ratios.setdefault((w.suite, size, engine), []).append(peer / row[engine]["step_s"])
    print("\ngeometric mean of fastest-peer time / staticgraph time:" + ("" if ratios else " n/a"))
    for (suite, size, engine), values in ratios.items():
        count = f"{len(values)} of {len(SUITES[suite])} workloads"
        print(f"  {suite} {size} {engine} ({count}): {statistics.geometric_mean(values):.2f}")
