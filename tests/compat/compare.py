"""Compare functions and links with Chainer on generated calls.

    python -m tests.compat.compare PYTHON [WORD ...]

PYTHON has Chainer 7.8.1, NumPy 1.23 and SciPy. Each row of the op table, or each whose name has
one of the words, is varied in its dtypes, shapes and keywords. Results, first and second gradients
must agree wherever Chainer gives any. What is known to differ is listed in `departures.toml`.
"""

import copy
import inspect
import pickle
import re
import subprocess
import sys
import tempfile
import tomllib
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

DEPARTURES = Path(__file__).with_name("departures.toml")
AXES = [None, 0, 1, 2, -1, -2, (0,), (0, 1), (0, -1)]
SIZES = [1, 2, 3, (1, 2), (2, 1)]
CHOICES = {
    **dict.fromkeys(["axis", "axis1", "axis2", "start", "source", "destination"], AXES),
    **dict.fromkeys(["ksize", "stride", "dilate", "outsize", "reps", "repeats"], SIZES),
    "pad": [0, *SIZES],
    "ignore_label": [None, -1, 0, 1],
    "mode": ["constant", "edge", "reflect", "symmetric", "wrap", "mean", "median", "linear_ramp"],
    "norm": ["L1", "L2", 1, 2],
    "pad_value": [None, 0],
    "reduce": ["no", "sum", "mean"],
    "sampling_ratio": [None, 1, (2, 1)],
    "soft_target_loss": ["cross-entropy", "kl-divergence"],
}
RESHAPES = {
    "no samples": lambda shape: (0, *shape[1:]) if shape else shape,
    "one sample": lambda shape: (1, *shape[1:]) if shape else shape,
    "more samples": lambda shape: (shape[0] + 3, *shape[1:]) if shape else shape,
    "empty last axis": lambda shape: (*shape[:-1], 0) if shape else shape,
    "all sizes 1": lambda shape: (1,) * len(shape),
    "0-d": lambda shape: (),
    "an axis fewer": lambda shape: shape[:-1],
    "an axis more": lambda shape: (*shape, 2),
}


def candidates(name, value):
    if name in CHOICES:
        return CHOICES[name]
    if type(value) is bool:
        return [not value]
    if type(value) is int:
        return [value - 1, value + 1]
    return [0.0, value / 2, value + 0.25] if type(value) is float else []


def changes_of(case):
    """Yield each change as a tuple of plain values, so that both processes can apply it."""
    yield from [("dtype", name) for name in ("float16", "float32", "float64")]
    yield from [("integers", name) for name in ("int8", "int64")]
    yield from [("values", name) for name in ("rounded", "large", "zeros")]
    for name in RESHAPES:
        yield "shapes", name
        yield from [("first shape", name)] * (len(case.inputs) > 1)
    yield from [("widened", index) for index in range(min(len(case.inputs), 3))]
    bound = inspect.signature(case.function).bind(*case.args, **case.kwargs)
    bound.apply_defaults()
    for position, (name, value) in enumerate(bound.arguments.items()):
        place = position if position < len(case.args) and value is case.args[position] else name
        yield from [
            ("keyword", name, new, place) for new in candidates(name, value) if new != value
        ]


def varied(case, change):
    """Return the changed row, and its input arrays."""
    kind, name, *rest = change
    case = copy.copy(case)
    if kind == "keyword" and isinstance(rest[1], int):
        case.args = (*case.args[: rest[1]], rest[0], *case.args[rest[1] + 1 :])
    elif kind == "keyword":
        case.kwargs = {**case.kwargs, name: rest[0]}
    elif kind in ("shapes", "first shape"):
        count = len(case.inputs) if kind == "shapes" else 1
        reshaped = [replace(x, shape=RESHAPES[name](x.shape)) for x in case.inputs[:count]]
        case.inputs = reshaped + case.inputs[count:]
    dtype = name if kind == "dtype" else "float32" if kind == "widened" else "float64"
    arrays = case.draw(dtype=dtype)
    for index, x in enumerate(arrays):
        if x.dtype.kind == "i" and kind == "integers":
            arrays[index] = x.astype(name)
        elif x.dtype.kind == "f" and (kind, name) == ("widened", index):
            arrays[index] = x.astype("float64")
        elif x.dtype.kind == "f" and kind == "values":
            arrays[index] = np.asarray(
                {"rounded": x.round(), "large": x * 30, "zeros": x * 0}[name]
            )
    return case, arrays


def stages(case, change):
    """Yield the results, which of them are inputs themselves, and the gradients of two orders."""
    import staticgraph as sg

    case, arrays = varied(case, change)
    values = case.variables(arrays)
    xs, ys = [x for x in values if isinstance(x, sg.Variable)], case.run(*values)
    yield "results", [y.array for y in ys]
    yield "identity", [np.array([y is x for y in ys for x in xs])]
    for order in ("gradients", "second gradients")[: case.gradients * (case.chainer is True)]:
        ys = [y for y in ys if y is not None and y.dtype.kind == "f"]
        terms = [sg.functions.sum(y * w) for y, w in zip(ys, case.weights(ys), strict=True)]
        ys = sg.grad(terms, xs, enable_double_backprop=order == "gradients")
        pairs = zip(xs, ys, strict=True)
        yield order, [np.zeros_like(x.array) if g is None else g.array for x, g in pairs]


def outcomes(jobs):
    from tests.functions import table

    cases, found = {case.key: case for case in table.all_cases()}, []
    warnings.simplefilter("ignore")
    for key, change in jobs:
        found.append({})
        try:
            for stage, arrays in stages(cases[key], change):
                found[-1][stage] = [(x.dtype.name, x.shape, x.tobytes()) for x in arrays]
        except Exception as error:
            found[-1]["error"] = f"{type(error).__name__}: {str(error).strip()}"[:160]
    return found


def difference(ours, theirs, tolerance):
    """Describe the first stage at which the two sides differ, or return None."""
    for stage in [stage for stage in theirs if stage != "error"]:
        if stage not in ours:
            return f"{stage}: raises {ours['error'].splitlines()[0]}"
        types = [[x[:2] for x in side[stage]] for side in (ours, theirs)]
        if types[0] != types[1]:
            return f"{stage}: types {types[0]}, not {types[1]}"
        for index, pair in enumerate(zip(ours[stage], theirs[stage], strict=True)):
            a, b = (np.frombuffer(data, dtype).astype(float) for dtype, _, data in pair)
            compared = np.isfinite(b)  # Chainer's NaN and overflow are not worth repeating.
            a, b = a[compared], b[compared]
            if not (gap := np.abs(a - b).max(initial=0)) <= tolerance * np.abs(b).max(initial=1):
                return f"{stage}: array {index} is off by {gap:.2g} in {np.abs(b).max():.2g}"
    return None


def chainers_outcomes(python, jobs):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "jobs")).write_bytes(pickle.dumps(jobs))
        command = [python, "-E", "-m", "tests.compat.compare", "--chainer", file]
        subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
        return pickle.loads(file.read_bytes())


def main(python, *words):
    from tests.functions import table

    cases = {case.key: case for case in table.all_cases() if case.chainer}
    keys = [key for key in cases if not words or any(word in key for word in words)]
    jobs = [(key, change) for key in keys for change in changes_of(cases[key])]
    known = tomllib.loads(DEPARTURES.read_text())
    counts = Counter()
    sides = zip(jobs, outcomes(jobs), chainers_outcomes(python, jobs), strict=True)
    for (key, change), ours, theirs in sides:
        rough = {"float16": 5e3, "float32": 20}.get(change[1], 20 if change[0] == "widened" else 1)
        found = difference(ours, theirs, min(cases[key].tolerance * rough, 0.1))
        line = f"{key} [{' '.join(map(str, change[:3]))}] {found}"
        if "results" not in theirs:
            counts["accepted only here" if "results" in ours else "refused by both"] += 1
        elif found is None:
            counts["agree"] += 1
        elif reason := next((x for x in known if re.search(known[x], line)), None):
            counts[f"known: {reason}"] += 1
        else:
            counts["DIFFER"] += 1
            print(line)
    print(f"{len(jobs)} calls, from {len(keys)} rows")
    for label, count in counts.most_common():
        print(f"{count:6} {label}")
    return int(counts["DIFFER"] > 0 or not counts["agree"])


def answer(file):
    from tests.functions.record import stand_in_for_staticgraph

    stand_in_for_staticgraph()
    file.write_bytes(pickle.dumps(outcomes(pickle.loads(file.read_bytes()))))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--chainer"]:
        answer(Path(sys.argv[2]))
    else:
        sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
