"""The engines that race, and the configurations that each is tried in."""

# engine: (variable naming its interpreter, its module, modules imported off the clock)
ENGINES = {
    "chainer-eager": ("RACE_CHAINER_PYTHON", "in_chainer", ["chainer"]),
    "chainer-static": ("RACE_CHAINER_PYTHON", "in_chainer", ["chainer"]),
    "torch-eager": ("RACE_PEERS_PYTHON", "in_torch", []),
    "torch-compile": ("RACE_PEERS_PYTHON", "in_torch", []),
    "jax-jit": ("RACE_PEERS_PYTHON", "in_jax", []),
    "onnxruntime": ("RACE_PEERS_PYTHON", "in_onnx", []),
    "staticgraph-eager": ("RACE_PYTHON", "in_chainer", ["staticgraph"]),
    "staticgraph-chain": ("RACE_PYTHON", "in_chainer", ["staticgraph"]),
    "staticgraph-step": ("RACE_PYTHON", "in_chainer", ["staticgraph"]),
}
OURS = [e for e in ENGINES if e.startswith("staticgraph")]
REFERENCES = ("chainer-eager", "torch-eager", "jax-jit", "staticgraph-eager")
CHECKED_STEPS, TOLERANCE = 5, 1e-3


def variants(engine, w):
    """The configurations worth trying; each in_*.py explains its own."""
    if engine == "torch-eager":
        extra = {"resnet": ["fused+nchw"], "lstm": ["fused+cell"]}.get(w.family, [])
        return ["plain"] if w.family == "infer" else ["fused", "foreach", *extra]
    if engine == "torch-compile":
        # torch.compile cannot differentiate its own backward, so the PINN has only the traced form.
        return {"pinn": ["whole+cpp"], "lstm": ["whole+cpp+cell", "module"]}.get(
            w.family, ["whole+cpp", "module"]
        )
    if engine == "jax-jit":
        return {
            "tiny_mlp": ["flat", "tree"],
            "resnet8": ["tree", "tree+patches"],
            "char_lstm": ["tree", "tree+unroll"],
            "pinn": ["flat", "flat+reverse"],
        }.get(w.name, ["tree"])
    return ["run", "bound"] if engine == "onnxruntime" else ["plain"]
