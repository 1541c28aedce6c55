"""NVIDIA's assembler, which checks PTX without a GPU."""

import functools
import os
import shutil
import subprocess
import tempfile
import zlib

from staticgraph_kernels.cuda import ptx
from staticgraph_kernels.cuda.thread import Gpu

CAPABILITIES = (80, 90)


@functools.cache
def is_installed():
    return bool(shutil.which("ptxas") and ptx.find_libdevice())


def is_sampled(test):
    """Assembling costs more than all the rest of these tests, so by default one in five does it."""
    return bool(os.environ.get("STATICGRAPH_TEST_ALL_PTX")) or zlib.crc32(test.encode()) % 5 == 0


def assemble(text, capability):
    """Fail on a warning too."""
    with tempfile.NamedTemporaryFile(suffix=".ptx") as file:
        file.write(text)
        file.flush()
        command = ["ptxas", f"-arch=sm_{capability}", "-o", os.devnull, file.name]
        done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), f"sm_{capability}: {done.stderr}"


@functools.cache
def assemble_launch(parts):
    for capability in CAPABILITIES:
        assemble(ptx.ptx_of(parts, Gpu(capability)), capability)
