import contextlib

import cupy


@contextlib.contextmanager
def errstate(*, linalg):
    earlier, cupy.linalg_errors = cupy.linalg_errors, linalg
    try:
        yield
    finally:
        cupy.linalg_errors = earlier
