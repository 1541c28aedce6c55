"""The inference workload in ONNX Runtime. Variants: run (session.run), bound (I/O binding)."""

import os

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper


def build(engine, w, variant):
    nodes, value, last = [], "x", len(w.dims) - 2
    for i in range(last + 1):
        output = "y" if i == last else f"z{i}"
        nodes.append(helper.make_node("Gemm", [value, f"l{i}/W", f"l{i}/b"], [output], transB=1))
        if i < last:
            value = f"h{i}"
            nodes.append(helper.make_node(w.act.capitalize(), [output], [value]))
    x_shape, y_shape = (w.batch, w.dims[0]), (w.batch, w.dims[-1])
    graph = helper.make_graph(
        nodes,
        w.name,
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x_shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, y_shape)],
        [numpy_helper.from_array(array, name) for name, array in w.weights().items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", 1))
    session = ort.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    versions = {"onnxruntime": ort.__version__}
    if variant == "run":
        return lambda x: session.run(["y"], {"x": x})[0], versions

    x_buffer, y_buffer = np.zeros(x_shape, np.float32), np.zeros(y_shape, np.float32)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x_shape, x_buffer.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, y_shape, y_buffer.ctypes.data)

    def step(x):
        x_buffer[...] = x
        session.run_with_iobinding(binding)
        return y_buffer.copy()

    return step, versions
