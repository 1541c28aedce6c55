import re
import subprocess
import sys
from pathlib import Path

API = Path(__file__).parents[2] / "docs" / "api.md"
OPTIONAL = "PIL cupy google h5py huggingface_hub matplotlib ml_dtypes mpi4py onnx pandas"
OPTIONAL += " safetensors scipy tokenizers torch"

BARE = """
import importlib, sys
sys.modules.update(dict.fromkeys(sys.argv[1].split()))
for name in sys.argv[2:]:
    module = importlib.import_module(name)
    [getattr(module, each) for each in module.__all__]
import staticgraph as sg
for use in (lambda: sg.onnx.load("model.onnx"), lambda: sg.onnx.export(sg.Chain(), ())):
    try:
        use()
    except ModuleNotFoundError as error:
        print(error)
"""


def test_the_whole_api_imports_without_extras_and_a_use_names_its_extra():
    modules = re.findall(r"^::: (\S+)", API.read_text(encoding="utf-8"), re.MULTILINE)
    assert "staticgraph.onnx" in modules
    command = [sys.executable, "-c", BARE, OPTIONAL, *modules]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout.count('pip install ".[onnx]"') == 2, done.stderr
