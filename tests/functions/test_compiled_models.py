"""Links and distributions that draw random numbers or hold tables, trained in one compiled step."""

import numpy as np
import pytest

import staticgraph as sg
import staticgraph.distributions as D
import staticgraph.functions as F
import staticgraph.links as L

COUNTS = list(range(1, 51))


class Autoencoder(sg.Chain):
    def __init__(self):
        super().__init__(encode=L.Linear(8, 6), decode=L.Linear(3, 8))
        self.add_persistent("zeros", np.zeros(3, np.float32))

    def forward(self, h, t):
        loc, log_scale = F.split_axis(self.encode(h), 2, 1)
        posterior = D.Independent(D.Normal(loc, log_scale=log_scale))
        prior = D.Independent(D.Normal(self.zeros, log_scale=self.zeros), 1)
        likelihood = D.Bernoulli(logit=self.decode(posterior.sample(2), n_batch_axes=2))
        error = -F.mean(likelihood.log_prob(F.sigmoid(h)))
        return error + F.mean(sg.kl_divergence(posterior, prior))


class Forgetful(sg.Chain):
    def __init__(self):
        super().__init__(linear=L.Linear(8, 50))

    def forward(self, h, t):
        return F.softmax_cross_entropy(F.forget(lambda h: F.dropout(self.linear(h)), h), t)


def hierarchical_softmax():
    tree = L.BinaryHierarchicalSoftmax.create_huffman_tree(dict(enumerate(COUNTS)))
    return L.BinaryHierarchicalSoftmax(8, tree)


HEADS = {
    "NegativeSampling": lambda: L.NegativeSampling(8, COUNTS, 5),
    "BlackOut": lambda: L.BlackOut(8, COUNTS, 5),
    "BinaryHierarchicalSoftmax": hierarchical_softmax,
    "Classifier": lambda: L.Classifier(sg.Sequential(L.Highway(8), F.dropout, L.Maxout(8, 50, 2))),
    "Autoencoder": Autoencoder,
    "Forgetful": Forgetful,
}


def train(head, decorate):
    np.random.seed(0)
    sg.seed(0)
    model = sg.Chain(embed=L.EmbedID(50, 8), head=HEADS[head]())
    optimizer = sg.optimizers.SGD(0.05).setup(model)

    @decorate
    def step(x, t):
        model.cleargrads()
        loss = model.head(model.embed(x), t)
        loss.backward()
        optimizer.update()
        return loss

    batches = np.random.randint(0, 50, (6, 2, 12)).astype(np.int32)
    losses = [step(x.copy(), t.copy()).item() for x, t in batches]
    with pytest.raises(IndexError, match="id 50"):
        step(np.full(12, 50, np.int32), batches[0, 1].copy())
    return step, np.concatenate([losses, *(param.array.ravel() for param in model.params())])


@pytest.mark.parametrize("head", HEADS)
def test_training_is_the_same_compiled(head):
    (_, expected), (step, actual) = train(head, lambda step: step), train(head, sg.static_graph)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    stats = sg.stats(step)
    assert stats.fallbacks == 0
    assert stats.replays > stats.followed
