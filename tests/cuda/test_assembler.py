"""The `host` fixture assembles launches. These tests skip, visibly, where it cannot."""

import numpy as np
import pytest

from staticgraph_kernels.cuda import ptx
from tests.cuda import assembler

pytestmark = pytest.mark.skipif(
    not assembler.is_installed(),
    reason="no PTX is assembled: that needs ptxas and libdevice, from the CUDA toolkit",
)


@pytest.fixture
def texts(monkeypatch):
    """It outlives `host`, so it sees what that fixture assembles on its way out."""
    seen = []
    monkeypatch.setenv("STATICGRAPH_TEST_ALL_PTX", "1")
    assembler.assemble_launch.cache_clear()
    monkeypatch.setattr(assembler, "assemble", lambda text, _: seen.append(text))
    yield
    assembler.assemble_launch.cache_clear()
    assert [b".target sm_80" in text for text in seen] == [True, False]
    assert all(ptx.ENTRY.encode() in text for text in seen)


def test_an_emulated_launch_is_assembled_for_both_architectures(texts, host):
    np.testing.assert_array_equal(host.run(lambda x: x + 1, np.ones(3))[0], 2)


def test_an_instruction_that_the_architecture_lacks_is_refused():
    def kernel(capability):
        header = f".version 8.0\n.target sm_{capability}\n.address_size 64\n"
        return f"{header}.visible .entry k() {{ griddepcontrol.wait; ret; }}\n".encode()

    assembler.assemble(kernel(90), 90)
    with pytest.raises(AssertionError, match="griddepcontrol"):
        assembler.assemble(kernel(80), 80)
