"""Stand-ins and round trips for the tests of extensions and serializable objects."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

from staticgraph import serializers


def save_and_load(
    src: Any, dst: Any, filename: str, saver: Callable[..., Any], loader: Callable[..., Any]
) -> None:
    """Save `src` to a temporary file, and load that into `dst`."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, os.path.basename(filename))
        saver(path, src)
        loader(path, dst)


def save_and_load_npz(src: Any, dst: Any) -> None:
    """Carry `src` into `dst` through an NPZ file."""
    save_and_load(src, dst, "saved.npz", serializers.save_npz, serializers.load_npz)


def save_and_load_hdf5(src: Any, dst: Any) -> None:
    """Carry `src` into `dst` through an HDF5 file."""
    save_and_load(src, dst, "saved.h5", serializers.save_hdf5, serializers.load_hdf5)


def get_trainer_with_mock_updater(
    stop_trigger: Any = (10, "iteration"),
    iter_per_epoch: int = 10,
    extensions: Iterable[Any] | None = None,
) -> Any:
    """Return a `Trainer` whose updater trains nothing, and only counts iterations and epochs."""
    from unittest import mock

    from staticgraph.training import Trainer

    updater = mock.Mock(iteration=0, epoch=0, epoch_detail=0.0, is_new_epoch=True)
    updater.previous_epoch_detail = None
    updater.get_all_optimizers.return_value = {}

    def update() -> None:
        updater.previous_epoch_detail = updater.epoch_detail
        updater.iteration += 1
        updater.epoch, position = divmod(updater.iteration, iter_per_epoch)
        updater.epoch_detail = updater.iteration / iter_per_epoch
        updater.is_new_epoch = position == 0

    updater.update = update
    return Trainer(updater, stop_trigger, extensions=extensions)
