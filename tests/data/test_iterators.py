import copy
import functools
import io
import multiprocessing
import os
import signal
import time

import numpy as np
import pytest

from staticgraph import datasets, iterators, serializers
from staticgraph.data.convert import call_converter
from staticgraph.data.iterators.serial import next_converted
from staticgraph.dataset import ConcatWithAsyncTransfer, concat_examples, converter, to_device

KINDS = {
    "serial": iterators.SerialIterator,
    "threads": functools.partial(iterators.MultithreadIterator, n_threads=2),
    "processes": functools.partial(iterators.MultiprocessIterator, n_processes=2, n_prefetch=4),
}
each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def take(iterator, count):
    return [iterator.next() for _ in range(count)]


@each_kind
def test_batches_are_chainers_for_the_same_seed(make):
    np.random.seed(0)
    with make(list(range(5)), 2) as iterator:
        assert iterator.previous_epoch_detail is None
        assert take(iterator, 3) == [[2, 0], [1, 3], [4, 0]]
        assert (iterator.epoch, iterator.is_new_epoch, iterator.current_position) == (1, True, 1)
        assert take(iterator, 3) == [[2, 1], [4, 3], [1, 3]]
        assert (iterator.epoch_detail, iterator.previous_epoch_detail) == (2.4, 2.0)
        assert not iterator.is_new_epoch


@each_kind
def test_one_pass_ends_short_and_can_be_reset(make):
    with make(list(range(5)), 2, repeat=False, shuffle=False) as iterator:
        iterator.next()
        with copy.copy(iterator) as clone:
            assert list(clone) == list(iterator) == [[2, 3], [4]]
        assert (iterator.epoch_detail, iterator.is_new_epoch, list(iterator)) == (1, True, [])
        iterator.reset()
        assert list(iterator) == [[0, 1], [2, 3], [4]]


@each_kind
def test_batch_longer_than_the_dataset_and_a_changed_size(make):
    with make([0, 1, 2], 7, shuffle=False) as iterator:
        assert (iterator.next(), iterator.epoch) == ([0, 1, 2, 0, 1, 2, 0], 2)
        iterator.batch_size = 1
        assert take(iterator, 3) == [[1], [2], [0]]


@each_kind
def test_sampler_may_choose_a_subset(make):
    with make(list(range(9)), 2, order_sampler=lambda order, _: order[:3]) as iterator:
        assert (take(iterator, 2), iterator.epoch_detail) == ([[0, 1], [2, 0]], 4 / 3)


@each_kind
def test_bad_arguments(make):
    with pytest.raises(ValueError, match="batch_size"):
        make([1], 0)
    with pytest.raises(ValueError, match="only one"):
        make([1], 1, shuffle=True, order_sampler=iterators.ShuffleOrderSampler())
    with pytest.raises(ValueError, match="empty"):
        make([], 1).next()
    assert list(make([], 1, repeat=False)) == []


@each_kind
@pytest.mark.parametrize("stop", [1, 2, 3])
def test_resumes_where_it_was_even_if_later_orders_were_drawn(make, stop):
    def build(seed):
        sampler = iterators.ShuffleOrderSampler(np.random.RandomState(seed))
        return make(list(range(5)), 2, order_sampler=sampler)

    with build(0) as first, build(1) as second:
        take(first, stop), take(second, 4)
        serializers.save_npz(file := io.BytesIO(), first)
        serializers.load_npz(file, second)
        assert take(second, 12) == take(first, 12)


def fail_at_three(i):
    if i == 3:
        raise LookupError("example three")
    return i


@each_kind
def test_dataset_errors_reach_the_caller(make):
    dataset = datasets.TransformDataset(range(5), fail_at_three)
    with make(dataset, 2, shuffle=False) as iterator:
        assert iterator.next() == [0, 1]
        with pytest.raises(LookupError, match="example three"):
            iterator.next()


def die(i):
    os.kill(os.getpid(), signal.SIGTERM)


def test_dead_worker_raises_and_leaves_no_process():
    before = set(multiprocessing.active_children())
    with KINDS["processes"](datasets.TransformDataset(range(9), die), 2) as iterator:
        for _ in range(2):
            with pytest.raises(RuntimeError, match="worker .* died"):
                iterator.next()
    assert set(multiprocessing.active_children()) <= before


def noise(i):
    return np.random.rand()


def test_workers_draw_distinct_repeatable_numbers():
    def run(**options):
        np.random.seed(0)
        dataset = datasets.TransformDataset(range(4), noise)
        with iterators.MultiprocessIterator(dataset, 3, **options) as iterator:
            return np.ravel(take(iterator, 4)).tolist()

    assert len(set(values := run(n_processes=2))) == 12
    assert run(n_processes=1, maxtasksperchild=2) == values


@pytest.fixture(params=multiprocessing.get_all_start_methods())
def start_method(request):
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(request.param, force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


class Unloadable(list):
    def __reduce__(self):
        return os._exit, (3,)


@pytest.mark.parametrize("start_method", ["spawn"], indirect=True)
def test_a_worker_that_dies_before_it_has_its_pipe_raises(start_method):
    iterator = iterators.MultiprocessIterator(Unloadable([1, 2]), 2, n_processes=1)
    with iterator, pytest.raises(RuntimeError, match="exit code is 3"):
        iterator.next()


def test_workers_of_any_start_method_read_through_a_lambda(start_method, tmp_path):
    (tmp_path / "text").write_text("a\nb\nc\n")
    lines, end = datasets.TextDataset(tmp_path / "text"), "!"
    dataset = datasets.TransformDataset(lines, lambda line: line.strip() + end)
    with iterators.MultiprocessIterator(dataset, 2, False, False, n_processes=2) as iterator:
        assert list(iterator) == [["a!", "b!"], ["c!"]]


def test_slow_dataset_warns_and_still_delivers():
    dataset = datasets.TransformDataset([0.3], time.sleep)
    iterator = iterators.MultiprocessIterator(dataset, 1, n_processes=1, dataset_timeout=0)
    with iterator, pytest.warns(iterator.TimeoutWarning):
        assert iterator.next() == [None]


class Doubled(datasets.TupleDataset):
    def __getitem__(self, i):
        return tuple(2 * field for field in super().__getitem__(i))


X, T = np.arange(24, dtype="f").reshape(6, 4), np.arange(6, dtype="i4")
PAIRS = datasets.TupleDataset(X, T)
DATASETS = {
    "array": X,
    "strided": X.reshape(4, 6).T,
    "tuple": PAIRS,
    "dict": datasets.DictDataset(x=X, t=T),
    "part": datasets.SubDataset(PAIRS, 1, 5),
    "shuffled part": datasets.split_dataset_random(PAIRS, 2, seed=0)[1],
    "list column": datasets.TupleDataset(X, T.tolist()),
    "subclass": Doubled(X, T),
}


@pytest.mark.parametrize("dataset", DATASETS.values(), ids=DATASETS)
def test_gathering_equals_stacking(dataset):
    iterator = iterators.SerialIterator(dataset, 5, order_sampler=lambda order, _: order[::-1])
    direct = next_converted(copy.deepcopy(iterator), concat_examples, None)
    batch = iterator.next()
    expected = concat_examples(list(batch))
    for result in (direct, concat_examples(batch)):
        assert repr(result) == repr(expected)


def test_array_backed_batches_read_no_single_example(monkeypatch):
    monkeypatch.delattr(datasets.TupleDataset, "__getitem__")
    iterator = iterators.SerialIterator(DATASETS["part"], 3, shuffle=False)
    x, t = next_converted(iterator, concat_examples, None)
    assert t.tolist() == [1, 2, 3] and not np.shares_memory(x, X)


def test_edited_batch_is_stacked_as_it_stands():
    batch = iterators.SerialIterator(PAIRS, 3, shuffle=False).next()
    batch.reverse()
    assert concat_examples(batch)[1].tolist() == [2, 1, 0]


def test_concat_examples():
    x, t = concat_examples([(np.ones(1, "i"), 0.5), (np.ones(2, "i"), 1.5)], -1, (9, None))
    assert (x.tolist(), x.dtype, t.tolist(), t.dtype) == ([[1, 9], [1, 1]], "i", [0.5, 1.5], "d")
    assert concat_examples([{"a": [1]}, {"a": []}], padding=0)["a"].tolist() == [[1], [0]]
    with pytest.raises(ValueError, match=r"\(1,\), another \(2,\)"):
        concat_examples([np.ones(1), np.ones(2)])
    with pytest.raises(ValueError, match="empty"):
        concat_examples([])
    assert to_device(None, X) is X and to_device(-1, X) is X


def test_the_transferring_converter_leaves_earlier_batches_alone():
    convert, iterator = ConcatWithAsyncTransfer(), iterators.SerialIterator(PAIRS, 2, shuffle=False)
    batches = [next_converted(iterator, convert, None) for _ in range(3)]
    assert [t.tolist() for _, t in batches] == [[0, 1], [2, 3], [4, 5]]
    assert convert([{"a": [1]}, {"a": []}], -1, padding=9)["a"].tolist() == [[1], [9]]


def test_only_decorated_converters_get_a_device_object():
    from staticgraph import get_device

    def device_of(batch, device):
        return device

    cpu = get_device(-1)
    assert call_converter(device_of, [], cpu) == -1
    assert call_converter(converter()(device_of), [], cpu) is cpu
    assert call_converter(device_of, [], None) is None
