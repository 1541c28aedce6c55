"""Random views, copies, reads and writes in place: values and sharing are those of eager mode.

STATICGRAPH_TEST_PROGRAMS sets how many. Schedules are interpreted, since this is about recording.
"""

import os
import random

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
from staticgraph import compiler

PROGRAMS, BATCHES = int(os.environ.get("STATICGRAPH_TEST_PROGRAMS", 600)), 4

EXPRESSIONS = """
    A.T  A[1:]  A[::-1]  A[...,0]  A[0]  A[None]  A[...]  A[:,::2]  A.reshape(-1)  A.ravel()
    A.flatten()  A.squeeze()  np.expand_dims(A,0)  np.broadcast_to(A,(2,*A.shape))  A*2  A+B  +A
    A.copy()  A.astype('f',copy=False)  A.astype('i')  A.sum()  A.sum(0)  np.where(A>0,A,B)
    np.concatenate([A])  np.zeros_like(A)  A[[1,0]]  A[A>0]  np.asarray(A)  np.array(A)  A.view()
    np.ascontiguousarray(A)  float(A.sum())  np.clip(1,A,None)  table*2  table
    link.state  link.w.array
    F.reshape(A,(-1,)).array  F.transpose(A).array  F.identity(A).array  F.relu(A).array
    F.copy(A,-1).array  F.split_axis(A,2,0)[1].array  sg.Variable(A).array
"""
WRITES = """
    A+=1  A*=B  A-=B.sum()  A[...]=B  A[0]=5  A[1:]+=1  A.fill(3)  np.multiply(B,2,out=A)
    A[A>0]=0  A[...]=A[::-1]  np.copyto(A,B)  link.w.array+=1  link.w.array[...]=A  link.state+=1
    link.state=A  table[0]+=1  A[0]=B[-1]  A[[1,0,-1]]=B.max()  A[[1,1]]+=1  A[...,:2]*=B.min()
    A[1:]=A[:-1]  A[B.argmax()%2]=7  link.state[0,::2]=A.sum()  link.w.array[:,[2,0]]-=A.max()
"""
# What the second argument is, from some call on.
ALIASES = [
    "y",
    "y",
    "x",
    "x[...]",
    "x[::-1]",
    "y.reshape(3, 2).T",
    "table",
    "link.w.array",
    "link.w.array[...]",
]


def observe(lines, returned, decorate, alias="y", start=0, calls=5):
    link = sg.Link(w=(2, 3))
    link.w.array[...] = np.arange(6).reshape(2, 3) - 2
    link.add_persistent("state", np.ones((2, 3), "f"))
    names = {"np": np, "sg": sg, "F": F, "link": link, "table": np.ones((2, 3), "f")}
    body = "".join(f"    {line}\n" for line in [*lines, f"return [{','.join(returned)}]"])
    exec(compile(f"def f(v0, v1):\n{body}", "<program>", "exec"), names)
    function, seen, results = decorate(names["f"]), [], []
    for call in range(calls):
        x, y = (
            np.random.default_rng([call, i]).integers(-3, 4, (2, 3)).astype("f") for i in (0, 1)
        )
        y = eval(alias, names, {"x": x, "y": y}) if call >= start else y
        try:
            results = function(x, y)
        except (IndexError, TypeError, ValueError, AttributeError, sg.utils.type_check.InvalidType):
            return [*seen, "raised"], None
        values = [*results, x, y, names["table"], link.w.array, link.state]
        arrays = [value for value in values if isinstance(value, np.ndarray)]
        seen.append([(type(v), np.asarray(v).dtype, np.asarray(v).tolist()) for v in values])
        seen.append([[np.shares_memory(a, b) for b in arrays] for a in arrays])
    return seen, results


def is_in_c_order(value):
    """A call takes the arrays that it computes to be so, as its manual says."""
    while getattr(value, "base", None) is not None:
        value = value.base
    return np.asarray(value).flags.c_contiguous


def random_program(rng, alias):
    lines, names = [], ["v0", "v1"]
    for _ in range(rng.randint(2, 10)):
        is_new, name = rng.random() < 0.65, f"v{len(names)}"
        line = rng.choice((EXPRESSIONS if is_new else WRITES).split())
        line = line.replace("A", rng.choice(names[-3:])).replace("B", rng.choice(names))
        line = f"{name}={line}" if is_new else line
        trials = [
            observe([*lines, line], [name] * is_new, lambda f: f, y, 0, 1)[1] for y in ("y", alias)
        ]
        if all(results is not None and all(map(is_in_c_order, results)) for results in trials):
            lines.append(line)
            names += [name] * is_new
    return lines, [name for name in names if rng.random() < 0.6]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("batch", range(BATCHES))
def test_decorated_program_is_undecorated(monkeypatch, batch):
    monkeypatch.setattr(compiler, "compile_graph", lambda graph, _: compiler.Interpreted(graph))
    for rng in map(random.Random, range(batch, PROGRAMS, BATCHES)):
        sharing = rng.choice(ALIASES), rng.choice([0, 1, 3])
        program = random_program(rng, sharing[0])
        expected, _ = observe(*program, lambda f: f, *sharing)
        seen, _ = observe(*program, sg.static_graph, *sharing)
        assert repr(seen) == repr(expected), (program, sharing)
