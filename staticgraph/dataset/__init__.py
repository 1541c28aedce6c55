"""What datasets, iterators and converters are built from."""

from staticgraph.dataset import convert, dataset_mixin, download, iterator, tabular
from staticgraph.dataset.convert import (
    ConcatWithAsyncTransfer,
    Converter,
    concat_examples,
    converter,
    to_device,
)
from staticgraph.dataset.dataset_mixin import DatasetMixin
from staticgraph.dataset.download import (
    cache_or_load_file,
    cached_download,
    get_dataset_directory,
    get_dataset_root,
    set_dataset_root,
)
from staticgraph.dataset.iterator import Iterator
from staticgraph.dataset.tabular import TabularDataset

__all__ = [
    "ConcatWithAsyncTransfer", "Converter", "DatasetMixin", "Iterator", "TabularDataset",
    "cache_or_load_file", "cached_download", "concat_examples", "converter",
    "get_dataset_directory", "get_dataset_root", "set_dataset_root", "to_device",
]  # fmt: skip
