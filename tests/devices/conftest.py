import pytest

from staticgraph.devices.device import find_gpus

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not find_gpus()[0], reason="needs a GPU")]


@pytest.fixture(params=["native:1", pytest.param("cuda:0", marks=NEEDS_GPU)])
def device(request):
    """The name of a device that is not the default one."""
    return request.param
