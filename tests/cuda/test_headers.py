"""What `driver.py` and the simulated driver assume, against NVIDIA's headers."""

import ctypes
import shutil
import subprocess
import sys

import pytest

from staticgraph_kernels.cuda import ptx

# A prototype as a number: a digit for each parameter's class, after a leading 1.
PRELUDE = """
#include <cstddef>
#include <type_traits>
template <class R, class... A> constexpr long long digits(R (*)(A...)) {
    long long number = 1;
    ((number = number * 3 + (std::is_pointer_v<A> ? 2 : sizeof(A) == 8)), ...);
    return number;
}
"""
# For C++ the header overloads this one, so its type has to be spelt out.
GEMM = "cublasGemmStridedBatchedEx"
EXPORTED_GEMM = f"""static_cast<cublasStatus_t (*)(
    cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int, const void*,
    const void*, cudaDataType, int, long long, const void*, cudaDataType, int, long long,
    const void*, void*, cudaDataType, int, long long, int, cublasComputeType_t, cublasGemmAlgo_t
)>({GEMM})"""


def require(header, facts):
    folders = [root / "include" for root in ptx._toolkit_roots()]
    if not (shutil.which("g++") and any((folder / header).exists() for folder in folders)):
        pytest.skip(f"needs g++ and {header}")
    checks = [f"static_assert({expression} == {value});" for expression, value in facts.items()]
    source = "\n".join([f"#include <{header}>", PRELUDE, *checks])
    command = ["g++", "-std=c++17", "-fsyntax-only", *(f"-I{x}" for x in folders), "-xc++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def simulated_prototypes(for_cublas):
    """On a real GPU there are none, and the real libraries judge the calls."""
    facts = {}
    for name, function in getattr(sys.modules.get("cupy._driver"), "prototypes", {}).items():
        if name.startswith("cublas") == for_cublas:
            classes = [
                2 if kind._type_ not in tuple("iIlLqQ") else int(ctypes.sizeof(kind) == 8)
                for kind in function._argtypes_
            ]
            name = EXPORTED_GEMM if name == GEMM else name
            facts[f"digits({name})"] = int("".join(map(str, [1, *classes])), 3)
    return facts


def test_the_driver_is_called_as_its_header_says(gpu):
    from staticgraph_kernels.cuda import driver

    configuration, attribute = driver._Configuration, driver._Attribute
    fields = {
        "gridDimX": "grid", "blockDimX": "block", "sharedMemBytes": "shared_bytes",
        "hStream": "stream", "attrs": "attributes", "numAttrs": "attribute_count",
    }  # fmt: skip
    facts = {
        "CUDA_ERROR_NOT_READY": driver._NOT_READY,
        "CU_EVENT_DISABLE_TIMING": driver._NO_TIMING,
        "CU_STREAM_NON_BLOCKING": driver._NON_BLOCKING,
        "(CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP)": driver._PORTABLE_AND_MAPPED,
        "CU_STREAM_CAPTURE_MODE_RELAXED": driver._CAPTURE_RELAXED,
        "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION": driver._OVERLAP[0].id,
        "sizeof(CUlaunchAttribute)": ctypes.sizeof(attribute),
        "offsetof(CUlaunchAttribute, value)": attribute.value.offset,
        "sizeof(CUlaunchConfig)": ctypes.sizeof(configuration),
    }
    for theirs, ours in fields.items():
        facts[f"offsetof(CUlaunchConfig, {theirs})"] = getattr(configuration, ours).offset
    require("cuda.h", facts | simulated_prototypes(for_cublas=False))


def test_cublas_is_called_as_its_header_says(gpu):
    from staticgraph_kernels.cuda import driver

    facts = {
        **{f"CUDA_R_{x}": getattr(driver, f"_R_{x}") for x in ("32F", "64F", "16BF")},
        **{f"CUBLAS{x}": getattr(driver, x) for x in vars(driver) if x.startswith("_COMPUTE")},
        "CUBLAS_GEMM_DEFAULT": driver._BLAS_DEFAULT_ALGORITHM,
        "CUBLAS_OP_N": int(False),
        "CUBLAS_OP_T": int(True),
    }
    require("cublas_v2.h", facts | simulated_prototypes(for_cublas=True))
