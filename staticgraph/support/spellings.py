"""Errors that answer another framework's name for something with the name that it has here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from staticgraph.errors import explained

_CAUSE = "that is PyTorch's spelling."


def _expanded(table: Mapping[str, str]) -> dict[str, str]:
    return {name: ours for names, ours in table.items() for name in names.split()}


_KEYWORDS = _expanded({
    "dim": "axis=",
    "keepdim": "keepdims=",
    "p": "ratio=",
    "training": "sg.using_config('train', flag) around the call",
    "bias": "nobias=, which means the opposite",
    "in_features": "in_size=",
    "out_features": "out_size=",
    "kernel_size": "ksize=",
    "padding": "pad=",
    "ignore_index": "ignore_label=",
    "reduction": "reduce='mean' or reduce='no'",
    "weight": "class_weight=",
    "unbiased correction": "ddof=",
    "lr": "alpha=, or use AdamW(lr=..., weight_decay=...)",
    "betas": "beta1= and beta2=",
    "momentum": "sg.optimizers.MomentumSGD(lr, momentum)",
    "nesterov": "sg.optimizers.NesterovAG(lr, momentum)",
    "weight_decay": "optimizer.add_hook(sg.optimizer_hooks.WeightDecay(rate)), or use AdamW",
})  # fmt: skip

_NAMES = {
    "staticgraph": {
        "nn": "sg.Chain for a Module, sg.links for layers and sg.functions for functions",
        "Module": "sg.Chain, with its layers assigned under `with self.init_scope():`",
        "optim": "sg.optimizers",
        "tensor Tensor from_numpy as_tensor": "sg.Variable(array), or pass the NumPy array itself",
        "randn rand randint zeros ones full arange eye linspace zeros_like ones_like": (
            "NumPy to make arrays, as in numpy.random.randn(3, 4).astype(numpy.float32)"
        ),
        "manual_seed": "sg.seed(n) for dropout, and numpy.random.seed(n) for weights and shuffling",
        "no_grad inference_mode": "sg.no_backprop_mode()",
        "enable_grad": "sg.force_backprop_mode()",
        "compile jit": "sg.static_graph",
        "save load": "sg.serializers.save_npz(path, model) and load_npz(path, model)",
        "cat": "sg.functions.concat(xs, axis)",
    },
    "staticgraph.functions": {
        "cat concatenate": "F.concat(xs, axis)",
        "cross_entropy nll_loss": "F.softmax_cross_entropy(logits, labels)",
        "binary_cross_entropy_with_logits": "F.sigmoid_cross_entropy(logits, labels)",
        "mse_loss": "F.mean_squared_error",
        "l1_loss": "F.mean_absolute_error",
        "conv1d conv2d conv3d": "F.convolution_1d, F.convolution_2d or F.convolution_3d",
        "max_pool2d": "F.max_pooling_2d(x, ksize, stride, pad, cover_all=False)",
        "avg_pool2d": "F.average_pooling_2d",
        "adaptive_avg_pool2d": "F.adaptive_average_pooling_2d",
        "adaptive_max_pool2d": "F.adaptive_max_pooling_2d",
        "layer_norm": "F.layer_normalization",
        "batch_norm": "F.batch_normalization",
        "embedding": "F.embed_id(ids, W)",
        "interpolate": "F.resize_images",
        "gather take_along_dim": "F.take_along_axis(x, indices, axis)",
        "clamp": "F.clip",
        "abs": "F.absolute",
        "unsqueeze": "F.expand_dims",
        "split chunk": "F.split_axis",
        "bmm mm": "F.matmul",
    },
    "staticgraph.links": {
        "Conv1d Conv2d Conv3d": "L.Convolution2D(n_in, n_out, ksize, stride, pad), or 1D or 3D",
        "ConvTranspose2d": "L.Deconvolution2D",
        "BatchNorm1d BatchNorm2d BatchNorm3d": "L.BatchNormalization",
        "LayerNorm": "L.LayerNormalization",
        "RMSNorm": "L.RMSNormalization",
        "GroupNorm": "L.GroupNormalization",
        "Embedding": "L.EmbedID",
        "MultiheadAttention": "L.MultiHeadAttention",
        "Module": "sg.Chain",
        "ModuleList": "sg.ChainList",
        "Sequential": "sg.Sequential",
        "ReLU GELU SiLU Tanh Sigmoid Softmax Dropout Flatten MaxPool2d AvgPool2d": (
            "a function, such as F.relu or F.dropout, which sg.Sequential takes as a layer"
        ),
        "CrossEntropyLoss": "F.softmax_cross_entropy",
        "MSELoss": "F.mean_squared_error",
    },
    "staticgraph.optimizers": {
        "Adagrad": "AdaGrad",
        "Adadelta": "AdaDelta",
        "lr_scheduler": "an extension, such as sg.training.extensions.CosineShift",
    },
}


def _advice(summary: str, ours: str) -> str:
    return explained(summary, _CAUSE, f"use {ours}.")


def no_such_name(module: str, name: str) -> AttributeError:
    summary, ours = f"module {module!r} has no attribute {name!r}", _NAMES.get(module, {})
    found = _expanded(ours).get(name)
    return AttributeError(summary if found is None else _advice(f"{summary}.", found))


def name_refuser(module: str) -> Callable[[str], Any]:
    """Return a `__getattr__` for a module that has no names other than those it holds."""

    def refuse(name: str) -> NoReturn:
        raise no_such_name(module, name)

    return refuse


def refuse_keywords(function: str, keywords: Mapping[str, Any]) -> None:
    """Raise for the first of the keywords that a function does not take, if there is one."""
    for name in keywords:
        summary = f"{function}() got an unexpected keyword argument {name!r}"
        raise TypeError(_advice(f"{summary}.", _KEYWORDS[name]) if name in _KEYWORDS else summary)


class AbsentMember:
    """A class attribute that behaves as if it were not there, except for its message.

    A `__getattr__` would do the same, and slow down every attribute of the class.
    """

    def __init__(self, owner: type[Any], name: str, ours: str) -> None:
        self._owner, self._name, self._ours = owner, name, ours

    def __get__(self, instance: Any, kind: type[Any]) -> Any:
        later = super(self._owner, kind if instance is None else instance)
        if hasattr(later, self._name):  # A mixin that comes after the owner defines it.
            return getattr(later, self._name)
        summary = f"{kind.__name__!r} object has no attribute {self._name!r}."
        raise AttributeError(_advice(summary, self._ours))


def advise_on(owner: type, table: Mapping[str, str]) -> None:
    """Have each name in a key, which `owner` lacks, raise an error that gives the key's value."""
    for name, ours in _expanded(table).items():
        setattr(owner, name, AbsentMember(owner, name, ours))
