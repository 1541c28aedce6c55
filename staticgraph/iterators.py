"""Iterators that cut a dataset into batches."""

from staticgraph.data.iterators.iterable import IterableIterator
from staticgraph.data.iterators.multiprocess import MultiprocessIterator
from staticgraph.data.iterators.multithread import MultithreadIterator
from staticgraph.data.iterators.order_samplers import OrderSampler, ShuffleOrderSampler
from staticgraph.data.iterators.serial import SerialIterator
from staticgraph.support.submodules import submodule_getter

__all__ = [
    "IterableIterator",
    "MultiprocessIterator",
    "MultithreadIterator",
    "OrderSampler",
    "SerialIterator",
    "ShuffleOrderSampler",
]

__path__: list[str] = []
__getattr__ = submodule_getter(__name__)
