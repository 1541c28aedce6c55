"""What datasets, iterators and converters are built from."""

from staticgraph.data import tabular
from staticgraph.data.base import DatasetMixin, Iterator
from staticgraph.data.convert import (
    ConcatWithAsyncTransfer,
    Converter,
    concat_examples,
    converter,
    to_device,
)
from staticgraph.data.tabular import TabularDataset
from staticgraph.support.downloads import (
    cache_or_load_file,
    cached_download,
    get_dataset_directory,
    get_dataset_root,
    set_dataset_root,
)
from staticgraph.support.submodules import submodule_getter

__all__ = [
    "ConcatWithAsyncTransfer", "Converter", "DatasetMixin", "Iterator", "TabularDataset",
    "cache_or_load_file", "cached_download", "concat_examples", "converter",
    "get_dataset_directory", "get_dataset_root", "set_dataset_root", "tabular", "to_device",
]  # fmt: skip

__path__: list[str] = []
__getattr__ = submodule_getter(__name__)
