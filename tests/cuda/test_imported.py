import staticgraph as sg
from tests.export.running import assert_same
from tests.importing.models import arrays_of, encoder, tokens


def test_an_imported_model_moves_with_its_constants(gpu):
    model, inputs = sg.onnx.load(encoder()), tokens(2, 5)
    wanted = arrays_of(model(*inputs))
    decorated = sg.static_graph(model.to_device("@cupy:0"))
    for call in [model] + [decorated] * 3:
        assert_same([call(*map(model.device.send, inputs)).array.get()], wanted, 1e-4)
