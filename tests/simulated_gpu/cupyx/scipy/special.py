import cupy
import scipy.special


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return cupy._on_the_device(getattr(scipy.special, name))
