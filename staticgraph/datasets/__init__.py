"""Datasets: combinations of arrays, readers of files, and the classic public ones."""

from staticgraph.datasets import tuple_dataset
from staticgraph.datasets.cifar import get_cifar10, get_cifar100, get_svhn
from staticgraph.datasets.image_dataset import (
    ImageDataset,
    LabeledImageDataset,
    LabeledZippedImageDataset,
    MultiZippedImageDataset,
    ZippedImageDataset,
)
from staticgraph.datasets.mnist import (
    get_fashion_mnist,
    get_fashion_mnist_labels,
    get_kuzushiji_mnist,
    get_kuzushiji_mnist_labels,
    get_mnist,
)
from staticgraph.datasets.pickle_dataset import (
    PickleDataset,
    PickleDatasetWriter,
    open_pickle_dataset,
    open_pickle_dataset_writer,
)
from staticgraph.datasets.ptb import get_ptb_words, get_ptb_words_vocabulary
from staticgraph.datasets.sub_dataset import (
    SubDataset,
    get_cross_validation_datasets,
    get_cross_validation_datasets_random,
    split_dataset,
    split_dataset_n,
    split_dataset_n_random,
    split_dataset_random,
)
from staticgraph.datasets.text_dataset import TextDataset
from staticgraph.datasets.tuple_dataset import (
    ConcatenatedDataset,
    DictDataset,
    TransformDataset,
    TupleDataset,
)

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
