"""Training in several processes under `mpiexec`, with ChainerMN's API."""

from staticgraph.distributed import datasets, extensions, functions, iterators, links
from staticgraph.distributed.checkpoints import create_multi_node_checkpointer
from staticgraph.distributed.communicator import CommunicatorBase
from staticgraph.distributed.datasets import scatter_dataset, scatter_index
from staticgraph.distributed.extensions import create_multi_node_evaluator
from staticgraph.distributed.links import MultiNodeChainList
from staticgraph.distributed.optimizer import create_multi_node_optimizer
from staticgraph.distributed.startup import create_communicator
from staticgraph.ir.collective import DataSizeError

__all__ = [
    "CommunicatorBase", "DataSizeError", "MultiNodeChainList", "create_communicator",
    "create_multi_node_checkpointer", "create_multi_node_evaluator", "create_multi_node_optimizer",
    "datasets", "extensions", "functions", "iterators", "links", "scatter_dataset", "scatter_index",
]  # fmt: skip
