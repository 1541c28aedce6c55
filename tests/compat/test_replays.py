"""Chainer's habits that reach across calls, where a replay could miss them."""

import copy
import multiprocessing
import pickle

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L

X = np.random.RandomState(0).rand(4, 3).astype(np.float32)


def mask(x):
    return F.dropout(x).array > 0


def replays_alone(function):
    counts = sg.stats(function)
    return counts.replays - counts.followed


def test_numpy_seed_restarts_dropout_between_replays():
    decorated, x = sg.static_graph(mask), np.ones(64, np.float32)
    runs = []
    for function in mask, decorated, decorated, decorated:
        np.random.seed(7)
        runs.append([function(x).tolist() for _ in range(3)])
    assert runs[1:] == runs[:1] * 3 and runs[0][0] != runs[0][1]
    assert replays_alone(decorated) >= 6


def test_numpy_seed_inside_a_decorated_call():
    def twice(x):
        before = mask(x)
        np.random.seed(1)
        return before, mask(x)

    runs = []
    for function in twice, sg.static_graph(twice):
        sg.seed(0)
        runs.append(np.array([function(X) for _ in range(4)]))
    np.testing.assert_array_equal(*runs)


def seeded_mask(seed):
    np.random.seed(seed)
    return mask(np.ones(64, np.float32)).tolist()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.posix
def test_forked_workers_follow_their_own_seeds():
    expected = [seeded_mask(seed) for seed in (1, 2)]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map(seeded_mask, [1, 2]) == expected and expected[0] != expected[1]


def test_numpys_own_numbers_and_states_are_as_they_were():
    np.random.seed(3)
    mask(X)
    plain = np.random.RandomState(3)
    assert np.random.randn(3).tolist() == plain.randn(3).tolist()
    plain.set_state(np.random.get_state())
    twin = pickle.loads(pickle.dumps(np.random.get_bit_generator()))
    assert type(twin) is np.random.MT19937 and plain.rand() == np.random.rand()


def test_a_state_that_is_put_back_undoes_a_seed_between():
    np.random.seed(0)
    expected = [mask(X).tolist() for _ in range(3)]
    np.random.seed(0)
    for wanted in expected:
        state = np.random.get_state()
        seeded_mask(5)
        np.random.set_state(state)
        assert mask(X).tolist() == wanted


def test_a_computed_weight_replays():
    def meta_gradient(layer, x):
        slow = layer.W
        (step,) = sg.grad([F.sum(layer(x) ** 2)], [slow], enable_double_backprop=True)
        layer.W = slow - 0.1 * step
        (gradient,) = sg.grad([F.sum(layer(x) ** 2)], [slow])
        layer.W = slow
        return gradient.array

    layer, decorated = L.Linear(3, 2), sg.static_graph(meta_gradient)
    for scale in range(1, 6):
        found, expected = decorated(layer, X * scale), meta_gradient(layer, X * scale)
        np.testing.assert_allclose(found, expected, 1e-4)
    assert replays_alone(decorated)


def test_an_assignment_in_a_replay_reaches_a_copy_made_since():
    @sg.static_graph
    def halve(a, b):
        a.W.array = a.W.array / 2
        return b.W.array * 1

    a, b = L.Linear(1, 1, initialW=64), L.Linear(1, 1, initialW=1)
    assert [halve(a, b).item() for _ in range(4)] == [1] * 4 and replays_alone(halve)
    b = a.copy()
    assert [halve(a, b).item() for _ in range(3)] == [2, 1, 0.5]


def test_updates_in_place_replay_beside_a_sharing_copy():
    @sg.static_graph
    def shrink(link):
        link.W.array -= 1

    shared = (link := L.Linear(1, 1, initialW=9)).copy()
    for _ in range(5):
        shrink(link)
    assert shared.W.item() == 4 and replays_alone(shrink)


def test_as_strided_follows_the_layout_of_each_argument():
    def read(x):
        return F.as_strided(x, (6,), (1,), 0).array, F.as_strided((x + 1).T, (6,), (1,), 0).array

    decorated = sg.static_graph(read)
    for x in [X] * 4 + [np.asfortranarray(X)] * 4 + [X[::-1]] * 4 + [X]:
        np.testing.assert_array_equal(decorated(x), read(x))
    assert replays_alone(decorated)
    with pytest.raises(ValueError, match="does not fill"):
        decorated(np.ones((4, 6), np.float32)[:, ::2])


@pytest.mark.parametrize("decorate", [lambda function: function, sg.static_graph])
@pytest.mark.parametrize("depth", [1, 2])
def test_forget_repeats_what_running_statistics_were(decorate, depth):
    layer = L.Linear(3, 3).add_hook(sg.link_hooks.SpectralNormalization())
    model = sg.Sequential(layer, L.BatchRenormalization(3, rmax=3, dmax=5), F.tanh)
    plain = copy.deepcopy(model)

    def twice(x):
        return model(model(x))

    forgetful = decorate(
        lambda x: F.forget(twice if depth == 1 else lambda h: F.forget(twice, h), x)
    )
    for _ in range(4):
        for link, function in (model, forgetful), (plain, lambda x: plain(plain(x))):
            link.cleargrads()
            F.sum(function(X) * X).backward()
        np.testing.assert_allclose(layer.W.grad, plain[0].W.grad, 1e-3, 1e-4)
        np.testing.assert_allclose(layer.W_u, plain[0].W_u, 1e-4)


def test_a_decorated_link_under_forget_repeats_its_statistics_too():
    plain = L.BatchRenormalization(3, rmax=3, dmax=5, decay=0.5)
    decorated, gradients = sg.static_graph(copy.deepcopy(plain)), []
    for link in plain, decorated:
        with sg.no_backprop_mode():
            [link(X) for _ in range(4)]
        for _ in range(4):
            F.sum(F.forget(link, x := sg.Variable(X * 9)) * X**2).backward()
            gradients.append(x.grad)
    np.testing.assert_allclose(gradients[4:], gradients[:4], 1e-3, 1e-4)


def test_mixed_dtypes_are_refused_again_once_type_check_is_back():
    add = sg.static_graph(lambda a, b: sg.Variable(a) + sg.Variable(b))
    with sg.using_config("type_check", False):
        assert {add(X, X.astype("d")).dtype.char for _ in range(4)} == {"d"}
    with pytest.raises(sg.ShapeError):
        add(X, X.astype("d"))


def test_an_updaters_own_step_goes_back_to_eager_mode_if_it_is_tiny(monkeypatch):
    class Own(sg.training.StandardUpdater):
        def update_core(self):
            optimizer, x = self.get_optimizer("main"), np.array(self.get_iterator("main").next())
            optimizer.update(lambda: F.sum(optimizer.target(x)))

    monkeypatch.setattr("staticgraph.capture.budget.MAX_LOSS", 0.005)
    optimizer = sg.optimizers.SGD().setup(L.Linear(3, 1))
    updater = Own(sg.iterators.SerialIterator(X, 2), optimizer, static=True)
    for _ in range(100):
        updater.update()
    counts = sg.stats(updater.step)
    assert counts.fallbacks > 70 and counts.replays and optimizer.t == 100


def test_integer_gradients_pass_a_decorated_call():
    decorated = sg.static_graph(lambda x: F.identity(x) + x)
    for _ in range(4):
        y = decorated(x := sg.Variable(np.int32([1])))
        y.grad = np.int32([3])
        y.backward()
        assert x.grad.tolist() == [6]


def test_integers_refuse_fractions():
    ids = sg.Variable(np.int32([2, 1]))
    for other in 0.5, np.float32(0.5), np.float32([1, 2]):
        with pytest.raises(sg.InvalidType, match="F.cast"):
            ids + other
    assert (ids * 2.0).array.tolist() == [4, 2]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_compiled_logarithms_of_powers_are_whole(dtype):
    logarithms = sg.static_graph(lambda a, b: (F.log2(a).array, F.log10(b).array))
    exponents = np.arange(-30, 31), np.arange(11)
    found = logarithms((2.0 ** exponents[0]).astype(dtype), (10.0 ** exponents[1]).astype(dtype))
    assert [y.tolist() for y in found] == [y.tolist() for y in exponents]
