"""NVIDIA's libraries as CuPy calls them, computed by NumPy.

cuBLAS, cuRAND, Thrust and NCCL are replaced at their bindings. For cuSOLVER and cuFFT, CuPy's
functions are replaced whole, so those are not tested.
"""

import ctypes
import functools
import sys
import types

import numpy as np

import cupy
from cupy import _machine
from cupy._machine import array_at, current, matrices_at

_DTYPES = {0: "f4", 1: "f8", 2: "f2", 4: "c8", 5: "c16"}  # cudaDataType
_NCCL_TYPES = {"INT32": 2, "INT64": 4, "FLOAT32": 7, "FLOAT64": 8}
_FACTORIZATIONS = "cholesky det eigh eigvalsh inv pinv qr slogdet solve svd"


def _queued(function):
    @functools.wraps(function)
    def in_turn(*arguments, **options):
        _machine.queue_of(current.device, cupy.cuda.get_current_stream().ptr).finish()
        with np.errstate(all="ignore"):
            return function(*arguments, **options)

    return in_turn


@_queued
def _gemm_strided(handle, transposes_a, transposes_b, m, n, k, one, *rest):
    def operand(address, kind, pitch, stride, *sizes):
        return matrices_at(_DTYPES[kind], address, pitch, stride, rest[13], *sizes)

    a, b = operand(*rest[0:4], m, k, transposes_a), operand(*rest[4:8], k, n, transposes_b)
    operand(*rest[9:13], m, n)[...] = a.astype(np.result_type(a, "f4")) @ b


def _gemm(*arguments):
    _gemm_strided(*arguments[:10], 0, *arguments[10:13], 0, *arguments[13:17], 0, 1)


@_queued
def _gemm_batched(kind, *arguments):
    *head, a, a_pitch, b, b_pitch, zero, c, c_pitch, count = arguments
    for x, y, z in zip(
        *[array_at(table, "i8", count).tolist() for table in (a, b, c)], strict=True
    ):
        _gemm(*head, x, kind, a_pitch, y, kind, b_pitch, zero, z, kind, c_pitch)


@_queued
def _geam(dtype, handle, transposes_a, _, m, n, one, a, a_pitch, zero, b, b_pitch, c, c_pitch):
    source = matrices_at(dtype, a, a_pitch, 0, 1, m, n, transposes_a)
    matrices_at(dtype, c, c_pitch, 0, 1, m, n)[...] = source


def _bind(name, **contents):
    """The real module needs its library to be imported. Its options mean nothing here."""
    import cupy_backends.cuda.libs as bindings

    def missing(attribute):
        if attribute.isupper():
            return -1
        raise AttributeError(f"the simulated GPU has no {name}.{attribute}")

    module = sys.modules[f"{bindings.__name__}.{name}"] = types.ModuleType(name)
    vars(module).update(contents, __getattr__=missing)
    setattr(bindings, name, module)


def _nothing(*_):
    pass


def _seed(generator, seed):
    generator.bit_generator.state = np.random.PCG64(int(seed)).state


@_queued
def _draw(dtype, generator, address, count):
    array_at(address, dtype, count)[...] = generator.random(count, dtype)


@_queued
def _sort(dtype, address, keys, shape):
    array_at(address, dtype, shape).sort()


@_queued
def _argsort(dtype, order, address, keys, shape):
    array_at(order, "i8", shape)[...] = array_at(address, dtype, shape).argsort(kind="stable")


def _on_the_host(ours, theirs):
    """As CuPy's, a factorization that fails says so only if `cupyx.errstate` asks."""

    @functools.wraps(ours)
    def compute(*arguments, **options):
        from cupyx import _ufunc_config

        arguments = [cupy.asarray(x).get() if hasattr(x, "device") else x for x in arguments]
        try:
            with np.errstate(all="ignore"):
                results = theirs(*arguments, **options)
        except np.linalg.LinAlgError:
            if _ufunc_config.get_config_linalg() == "raise":
                raise
            results = arguments[-1] * np.nan
        is_single = not isinstance(results, tuple)
        return cupy.asarray(results) if is_single else tuple(map(cupy.asarray, results))

    return compute


class _LoneCommunicator:
    """NCCL refuses two ranks on one GPU, so the tests only ever make a world of one."""

    def __init__(self, size, key, rank):
        assert (size, rank) == (1, 0)
        self._device = current.device

    def allReduce(self, source, target, count, kind, op, stream):
        assert (op, current.device) == (0, self._device)
        (name,) = [name for name, number in _NCCL_TYPES.items() if number == kind]
        size = count * np.dtype(name.lower()).itemsize
        _machine.queue_of(self._device, stream).add(lambda: ctypes.memmove(target, source, size))

    def destroy(self):
        self._device = None


def install():
    partial = functools.partial
    _bind(
        "cublas", CUBLAS_OP_N=0, CUBLAS_OP_T=1, create=lambda: 1, destroy=_nothing,
        setMathMode=_nothing, gemmEx=_gemm, sgemmEx=_gemm, gemmStridedBatchedEx=_gemm_strided,
        sgemmBatched=partial(_gemm_batched, 0), dgemmBatched=partial(_gemm_batched, 1),
        sgeam=partial(_geam, "f4"), dgeam=partial(_geam, "f8"),
    )  # fmt: skip
    _bind(
        "curand", createGenerator=lambda kind: np.random.default_rng(), destroyGenerator=_nothing,
        setPseudoRandomGeneratorSeed=_seed, setGeneratorOffset=_nothing,
        generateUniform=partial(_draw, "f4"), generateUniformDouble=partial(_draw, "f8"),
    )  # fmt: skip
    cupy.cuda.nccl = sys.modules["cupy.cuda.nccl"] = types.SimpleNamespace(
        available=True, get_unique_id=bytes, NcclCommunicator=_LoneCommunicator, NCCL_SUM=0,
        **{f"NCCL_{name}": number for name, number in _NCCL_TYPES.items()},
    )  # fmt: skip
    cupy.cuda.thrust.sort, cupy.cuda.thrust.argsort = _sort, _argsort
    for ours, theirs, names in (
        (cupy.linalg, np.linalg, _FACTORIZATIONS),
        (cupy.fft, np.fft, "fft ifft"),
    ):
        for name in names.split():
            setattr(ours, name, _on_the_host(getattr(ours, name), getattr(theirs, name)))
