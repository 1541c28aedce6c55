import numpy as np
import pytest

from examples import resnet18
from tests.export.running import assert_same, run, session_of


def test_it_names_the_cat_and_onnx_runtime_agrees(tmp_path, capsys):
    try:
        resnet18.download_weights(), resnet18.download_class_names()
    except OSError as error:  # The hub's errors derive from this one.
        pytest.skip(f"the pretrained weights cannot be fetched: {error}")
    x, logits = resnet18.main(["--out", str(tmp_path / "resnet18.onnx")])
    assert " cat" in capsys.readouterr().out.splitlines()[0]
    session = session_of(tmp_path / "resnet18.onnx")
    assert_same(run(session, x), [logits], 1e-4)
    (smaller,) = run(session, np.concatenate([x, x[..., ::-1]])[..., 9:, :-20])
    assert set(smaller.argmax(1)) <= set(range(281, 286))  # ImageNet's domestic cats.
