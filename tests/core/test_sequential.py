"""The numbers of a Sequential's links, which are their names and their keys."""

import copy
import random
import sys

import staticgraph as sg


def assert_named_by_number(model):
    names = [link.name for link in model.children()]
    assert names == [str(number) for number in range(len(names))]


def test_names_follow_every_change():
    rng, model = random.Random(0), sg.Sequential()
    for _ in range(300):
        if len(model) > 6:
            layer = model[at := rng.randrange(len(model))]
            name = getattr(layer, "name", None)
            del model[at]
            assert getattr(layer, "name", None) == name
        model.insert(rng.randint(-9, 9), sg.Link() if rng.random() < 0.7 else abs)
        clone = rng.choice([sg.Link.copy, copy.deepcopy])(model)
        clone.append(sg.Link())
        assert_named_by_number(clone)
        assert_named_by_number(model)


def test_appending_takes_as_many_steps_at_any_length():
    def steps_after(length):
        model, link, events = sg.Sequential(*[sg.Link() for _ in range(length)]), sg.Link(), []
        earlier = sys.getprofile()
        sys.setprofile(lambda *event: events.append(event))
        model.append(link)
        sys.setprofile(earlier)
        return len(events)

    assert steps_after(1000) < 2 * steps_after(10)
