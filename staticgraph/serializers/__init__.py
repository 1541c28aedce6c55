"""Save and load links, optimizers and trainers, under Chainer's keys. Nothing is unpickled."""

from typing import TYPE_CHECKING, Any

from staticgraph.serializers.hdf5 import HDF5Deserializer, HDF5Serializer, load_hdf5, save_hdf5
from staticgraph.serializers.npz import NpzDeserializer, load_npz, save_npz
from staticgraph.serializers.pretrained import WeightReport, load_pretrained
from staticgraph.serializers.safetensors import load_safetensors, save_safetensors
from staticgraph.serializers.table import DictionarySerializer

if TYPE_CHECKING:
    from staticgraph.export.saved.schedule import load_schedule, save_schedule

__all__ = [
    "DictionarySerializer", "HDF5Deserializer", "HDF5Serializer", "NpzDeserializer",
    "WeightReport", "load_hdf5", "load_npz", "load_pretrained", "load_safetensors", "load_schedule",
    "save_hdf5", "save_npz", "save_safetensors", "save_schedule",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """Import saved schedules on first use, since checkpoints need no exporter."""
    if name not in ("load_schedule", "save_schedule"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from staticgraph.export.saved import schedule

    return getattr(schedule, name)
