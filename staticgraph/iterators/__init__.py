"""Iterators that cut a dataset into batches."""

from staticgraph.iterators.multiprocess_iterator import MultiprocessIterator
from staticgraph.iterators.multithread_iterator import MultithreadIterator
from staticgraph.iterators.order_samplers import OrderSampler, ShuffleOrderSampler
from staticgraph.iterators.serial_iterator import SerialIterator

__all__ = [
    "MultiprocessIterator",
    "MultithreadIterator",
    "OrderSampler",
    "SerialIterator",
    "ShuffleOrderSampler",
]
