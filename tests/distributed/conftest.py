import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
TIME_LIMIT = 240


@pytest.fixture
def mpiexec(tmp_path):
    """Return a function that runs a script in some ranks, in a folder of the test's own."""
    if MPIEXEC is None:
        pytest.skip("needs mpiexec: pip install mpi4py mpich")

    def run(ranks, script, *arguments, fails=False, **variables):
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        job = subprocess.Popen(
            [MPIEXEC, "-n", str(ranks), sys.executable, ROOT / script, *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        try:
            output = job.communicate(timeout=TIME_LIMIT)[0]
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGTERM)  # The launcher passes it on to the ranks.
            pytest.fail(f"the job hung:\n{job.communicate(timeout=30)[0]}")
        assert bool(job.returncode) == fails, output
        return output

    return run
