"""What NumPy and C code take or refuse, they take or refuse in a decorated call too."""

import locale
import subprocess

import numpy as np
import pytest

import staticgraph as sg
from tests.capture.kit import assert_same, attempt, batches

CALLS = [
    "b''.join([x])",
    "float.hex(np.astype(x, 'd').max())",
    "(2.0).__mul__(np.astype(x, 'd').max())",
    "np.asarray(x) in [x]",
    "x.max(dtype=None)",
    "x.clip(a_min=0, a_max=1)",
    "x.clip(min=0, max=1)",
    "x.swapaxes(axis1=0, axis2=1)",
    "x.copy().fill(value=1)",
    "x.sum(0, keepdims=None)",
    "x.var(keepdims=0.5)",
    "np.astype(x, dtype='d')",
    "np.reshape(x, iter([24]))",
]


@pytest.mark.parametrize("call", CALLS)
def test_a_call_is_taken_or_refused_alike(call):
    function = eval(f"lambda x: {call}", {"np": np})
    seen = [[attempt(f, x) for x in batches(4)] for f in (function, sg.static_graph(function))]
    assert_same(*seen)


def test_the_n_format_follows_the_locale(tmp_path, monkeypatch):
    source = tmp_path / "source"
    source.write_text(
        'LC_NUMERIC\ndecimal_point ","\nthousands_sep "."\ngrouping 3\nEND LC_NUMERIC\n'
    )
    monkeypatch.setenv("LOCPATH", str(tmp_path))
    function = sg.static_graph(lambda: f"{1234567:n}", strict=True)
    usual, earlier = [function() for _ in range(8)], locale.setlocale(locale.LC_NUMERIC)
    try:
        subprocess.run(["localedef", "-c", "-i", source, tmp_path / "dots"], capture_output=True)
        locale.setlocale(locale.LC_NUMERIC, "dots")
    except (FileNotFoundError, locale.Error):
        pytest.skip("this system cannot build a locale")
    try:
        assert (usual[-1], function()) == ("1234567", "1.234.567")
    finally:
        locale.setlocale(locale.LC_NUMERIC, earlier)
