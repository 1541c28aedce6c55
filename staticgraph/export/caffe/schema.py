"""The part of Caffe's `caffe.proto` that is read or written, as protobuf's message classes."""

from __future__ import annotations

import functools
import re
from typing import Any

from staticgraph.support.extras import require

# A field is `type name=number`, with `[]` after a repeated type, and `:default` unless that is 0.
_MESSAGES = {
    "Net": "string name=1, OldLayer[] layers=2, Layer[] layer=100",
    "Layer": """string name=1, string type=2, string[] bottom=3, string[] top=4, Blob[] blobs=7,
        Concat concat_param=104, Convolution convolution_param=106, Dropout dropout_param=108,
        Eltwise eltwise_param=110, InnerProduct inner_product_param=117, LRN lrn_param=118,
        Pooling pooling_param=121, ReLU relu_param=123, Softmax softmax_param=125,
        Slice slice_param=126, Reshape reshape_param=133, BatchNorm batch_norm_param=139,
        Scale scale_param=142, Input input_param=143""",
    "OldLayer": """string[] bottom=2, string[] top=3, string name=4, int32 type=5, Blob[] blobs=6,
        Concat concat_param=9, Convolution convolution_param=10, Dropout dropout_param=12,
        InnerProduct inner_product_param=17, LRN lrn_param=18, Pooling pooling_param=19,
        Eltwise eltwise_param=24, ReLU relu_param=30, Slice slice_param=31,
        Softmax softmax_param=39""",
    "Blob": """int32 num=1, int32 channels=2, int32 height=3, int32 width=4, float[] data=5,
        Shape shape=7, double[] double_data=8""",
    "BlobBytes": "bytes data=5",  # Packed floats are bytes on the wire, and far quicker to set.
    "Shape": "int64[] dim=1",
    "BatchNorm": """bool use_global_stats=1, float moving_average_fraction=2:0.999,
        float eps=3:1e-5""",
    "Concat": "uint32 concat_dim=1:1, int32 axis=2:1",
    "Convolution": """uint32 num_output=1, bool bias_term=2:true, uint32[] pad=3, uint32 group=5:1,
        uint32[] stride=6, uint32 pad_h=9, uint32 pad_w=10, uint32 kernel_h=11, uint32 kernel_w=12,
        uint32 stride_h=13, uint32 stride_w=14, uint32[] dilation=18""",
    "Dropout": "float dropout_ratio=1:0.5",
    "Eltwise": "Choice operation=1:SUM, float[] coeff=2",
    "InnerProduct": "uint32 num_output=1, bool bias_term=2:true, int32 axis=5:1, bool transpose=6",
    "Input": "Shape[] shape=1",
    "LRN": """uint32 local_size=1:5, float alpha=2:1, float beta=3:0.75, Choice norm_region=4,
        float k=5:1""",
    "Pooling": """Choice pool=1, uint32 kernel_size=2, uint32 stride=3:1, uint32 pad=4,
        uint32 kernel_h=5, uint32 kernel_w=6, uint32 stride_h=7, uint32 stride_w=8, uint32 pad_h=9,
        uint32 pad_w=10, bool global_pooling=12""",
    "ReLU": "float negative_slope=1",
    "Reshape": "Shape shape=1, int32 axis=2, int32 num_axes=3:-1",
    "Scale": "int32 axis=1:1, bool bias_term=4",
    "Slice": "uint32 slice_dim=1:1, uint32[] slice_point=2, int32 axis=3:1",
    "Softmax": "int32 axis=2:1",
}
_CHOICES = {  # The enumeration of each message that has one, from 0 up.
    "Eltwise": ["PROD", "SUM", "MAX"],
    "LRN": ["ACROSS_CHANNELS", "WITHIN_CHANNEL"],
    "Pooling": ["MAX", "AVE", "STOCHASTIC"],
}
_FIELD = re.compile(r"(\w+)(\[])? (\w+)=(\d+):?([^,]*)")

OLD_TYPES = {
    3: "Concat", 4: "Convolution", 6: "Dropout", 14: "InnerProduct", 15: "LRN", 17: "Pooling",
    18: "ReLU", 19: "Sigmoid", 20: "Softmax", 21: "SoftmaxWithLoss", 22: "Split", 23: "TanH",
    25: "Eltwise", 33: "Slice", 39: "Deconvolution",
}  # fmt: skip
"""The names of the types that an `OldLayer` gives by number."""


def protobuf(module: str) -> Any:
    return require(f"google.protobuf.{module}", "caffe")


@functools.cache
def messages() -> dict[str, Any]:
    """Return the class of each message by name. A field that is not listed is skipped."""
    file = protobuf("descriptor_pb2").FileDescriptorProto(name="caffe.proto")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        if choices := _CHOICES.get(name):
            values = [{"name": choice, "number": number} for number, choice in enumerate(choices)]
            message.enum_type.add(name="Choice", value=values)
        for kind, repeated, key, number, default in _FIELD.findall(fields):
            label = "LABEL_REPEATED" if repeated else "LABEL_OPTIONAL"
            settings = {"name": key, "number": int(number), "label": label}
            if kind.islower():
                settings["type"] = f"TYPE_{kind.upper()}"
            elif kind == "Choice":
                settings |= {"type": "TYPE_ENUM", "type_name": f".{name}.Choice"}
            else:
                settings |= {"type": "TYPE_MESSAGE", "type_name": f".{kind}"}
            options = {"packed": True} if (name, key) == ("Blob", "data") else None
            message.field.add(**settings, default_value=default or None, options=options)
    return protobuf("message_factory").GetMessages([file])
