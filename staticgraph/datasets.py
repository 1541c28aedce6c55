"""Datasets: combinations of arrays, readers of files, and the classic public ones."""

from staticgraph.data.combining import (
    ConcatenatedDataset,
    DictDataset,
    TransformDataset,
    TupleDataset,
)
from staticgraph.data.public.cifar import get_cifar10, get_cifar100
from staticgraph.data.public.mnist import (
    get_fashion_mnist,
    get_fashion_mnist_labels,
    get_kuzushiji_mnist,
    get_kuzushiji_mnist_labels,
    get_mnist,
)
from staticgraph.data.public.ptb import get_ptb_words, get_ptb_words_vocabulary
from staticgraph.data.public.svhn import get_svhn
from staticgraph.data.readers.images import (
    ImageDataset,
    LabeledImageDataset,
    LabeledZippedImageDataset,
    MultiZippedImageDataset,
    ZippedImageDataset,
)
from staticgraph.data.readers.pickles import (
    PickleDataset,
    PickleDatasetWriter,
    open_pickle_dataset,
    open_pickle_dataset_writer,
)
from staticgraph.data.readers.text import TextDataset
from staticgraph.data.splitting import (
    SubDataset,
    get_cross_validation_datasets,
    get_cross_validation_datasets_random,
    split_dataset,
    split_dataset_n,
    split_dataset_n_random,
    split_dataset_random,
)
from staticgraph.support.submodules import submodule_getter

__all__ = [
    "ConcatenatedDataset", "DictDataset", "ImageDataset", "LabeledImageDataset",
    "LabeledZippedImageDataset", "MultiZippedImageDataset", "PickleDataset", "PickleDatasetWriter",
    "SubDataset", "TextDataset", "TransformDataset", "TupleDataset", "ZippedImageDataset",
    "get_cifar10", "get_cifar100", "get_cross_validation_datasets",
    "get_cross_validation_datasets_random", "get_fashion_mnist", "get_fashion_mnist_labels",
    "get_kuzushiji_mnist", "get_kuzushiji_mnist_labels", "get_mnist", "get_ptb_words",
    "get_ptb_words_vocabulary", "get_svhn", "open_pickle_dataset", "open_pickle_dataset_writer",
    "split_dataset", "split_dataset_n", "split_dataset_n_random", "split_dataset_random",
]  # fmt: skip

__path__: list[str] = []
__getattr__ = submodule_getter(__name__)
