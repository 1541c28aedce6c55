"""GPUs by number, and CuPy. `available`, `cupy`, `ndarray` and `Device` are found on first use."""

from staticgraph.compat.cuda import (
    __all__,
    __getattr__,
    check_cuda_available,
    copy,
    cudnn_enabled,
    get_array_module,
    get_device,
    get_device_from_array,
    get_device_from_id,
    to_cpu,
    to_gpu,
)  # fmt: skip
