"""The part of Caffe's `caffe.proto` that is read or written, as protobuf's message classes."""

from __future__ import annotations

import functools
import re
from typing import Any

from staticgraph.support.extras import require

MAX_BYTES = 2**31 - 1

# A field is `type name=number`, with `[]` after a repeated type, and `:default` unless that is 0.
# Numbers from 200 are those of SSD's Caffe, and numbers from 1000 stand for names in a prototxt.
_MESSAGES = {
    "Net": "string name=1, OldLayer[] layers=2, Layer[] layer=100",
    "Layer": """string name=1, string type=2, string[] bottom=3, string[] top=4, Blob[] blobs=7,
        Rule[] include=8, Rule[] exclude=9, Choice phase=10, Loss loss_param=101,
        Accuracy accuracy_param=102, Concat concat_param=104, Convolution convolution_param=106,
        Dropout dropout_param=108, Eltwise eltwise_param=110, InnerProduct inner_product_param=117,
        LRN lrn_param=118, Pooling pooling_param=121, Power power_param=122, ReLU relu_param=123,
        Softmax softmax_param=125, Slice slice_param=126, Reshape reshape_param=133,
        Flatten flatten_param=135, BatchNorm batch_norm_param=139, ELU elu_param=140,
        Bias bias_param=141, Scale scale_param=142, Input input_param=143, Crop crop_param=144,
        Permute permute_param=202, PriorBox prior_box_param=203,
        DetectionOutput detection_output_param=204, Normalize norm_param=206""",
    "OldLayer": """string[] bottom=2, string[] top=3, string name=4, Choice type=5, Blob[] blobs=6,
        Concat concat_param=9, Convolution convolution_param=10, Dropout dropout_param=12,
        InnerProduct inner_product_param=17, LRN lrn_param=18, Pooling pooling_param=19,
        Power power_param=21, Eltwise eltwise_param=24, Accuracy accuracy_param=27,
        ReLU relu_param=30, Slice slice_param=31, Rule[] include=32, Rule[] exclude=33,
        Softmax softmax_param=39, Loss loss_param=42, Flatten flatten_param=1135""",
    "Blob": """int32 num=1, int32 channels=2, int32 height=3, int32 width=4, float[] data=5,
        Shape shape=7, double[] double_data=8, uint32 raw_data_type=10, bytes raw_data=12""",
    "BlobBytes": "bytes data=5",  # Packed floats are bytes on the wire, and far quicker to set.
    "Rule": "Choice phase=1:TEST, int32 min_level=2, int32 max_level=3, string[] stage=4",
    "Shape": "int64[] dim=1",
    "Accuracy": "uint32 top_k=1:1, int32 axis=2:1, int32 ignore_label=3",
    "BatchNorm": """bool use_global_stats=1, float moving_average_fraction=2:0.999,
        float eps=3:1e-5, bool scale_bias=7""",
    "Bias": "int32 axis=1:1",
    "Concat": "uint32 concat_dim=1:1, int32 axis=2:1",
    "Convolution": """uint32 num_output=1, bool bias_term=2:true, uint32[] pad=3,
        uint32[] kernel_size=4, uint32 group=5:1, uint32[] stride=6, uint32 pad_h=9,
        uint32 pad_w=10, uint32 kernel_h=11, uint32 kernel_w=12, uint32 stride_h=13,
        uint32 stride_w=14, int32 axis=16:1, uint32[] dilation=18""",
    "Crop": "int32 axis=1:2, uint32[] offset=2",
    "DetectionOutput": """uint32 num_classes=1, int32 background_label_id=3, NMS nms_param=4,
        Choice code_type=6:CORNER, int32 keep_top_k=7:-1, bool variance_encoded_in_target=8,
        float confidence_threshold=9""",
    "Dropout": "float dropout_ratio=1:0.5, bool scale_train=2:true",
    "ELU": "float alpha=1:1",
    "Eltwise": "Choice operation=1:SUM, float[] coeff=2",
    "Flatten": "int32 axis=1:1, int32 end_axis=2:-1",
    "InnerProduct": "uint32 num_output=1, bool bias_term=2:true, int32 axis=5:1, bool transpose=6",
    "Input": "Shape[] shape=1",
    "LRN": """uint32 local_size=1:5, float alpha=2:1, float beta=3:0.75, Choice norm_region=4,
        float k=5:1""",
    "Loss": "int32 ignore_label=1, bool normalize=2, Choice normalization=3:VALID",
    "NMS": "float nms_threshold=1:0.3, int32 top_k=2, float eta=3:1",
    "Normalize": "bool across_spatial=1:true, float eps=4:1e-10",
    "Permute": "uint32[] order=1",
    "Pooling": """Choice pool=1, uint32 kernel_size=2, uint32 stride=3:1, uint32 pad=4,
        uint32 kernel_h=5, uint32 kernel_w=6, uint32 stride_h=7, uint32 stride_w=8, uint32 pad_h=9,
        uint32 pad_w=10, bool global_pooling=12, uint32 rounding=13, Rounding round_mode=1013,
        bool ceil_mode=1014:true""",
    "Power": "float power=1:1, float scale=2:1, float shift=3",
    "PriorBox": """float[] min_size=1, float[] max_size=2, float[] aspect_ratio=3, bool flip=4:true,
        bool clip=5, float[] variance=6, uint32 img_size=7, uint32 img_h=8, uint32 img_w=9,
        float step=10, float step_h=11, float step_w=12, float offset=13:0.5""",
    "ReLU": "float negative_slope=1",
    "Reshape": "Shape shape=1, int32 axis=2, int32 num_axes=3:-1",
    "Scale": "int32 axis=1:1, bool bias_term=4",
    "Slice": "uint32 slice_dim=1:1, uint32[] slice_point=2, int32 axis=3:1",
    "Softmax": "int32 axis=2:1",
}
UNUSED: dict[str, dict[str, int]] = {name: {} for name in _MESSAGES} | {
    "BatchNorm": {"scale_filler": 5, "bias_filler": 6, "engine": 15},
    "Bias": {"num_axes": 2, "filler": 3},
    "Convolution": {"weight_filler": 7, "bias_filler": 8, "engine": 15, "force_nd_im2col": 17},
    "DetectionOutput": {
        "share_location": 2, "save_output_param": 5, "visualize": 10, "visualize_threshold": 11,
    },
    "Eltwise": {"stable_prod_grad": 3},
    "InnerProduct": {"weight_filler": 3, "bias_filler": 4},
    "LRN": {"engine": 6},
    "Normalize": {"scale_filler": 2, "channel_shared": 3},
    "Pooling": {"engine": 11},
    "ReLU": {"engine": 2},
    "Scale": {"num_axes": 2, "filler": 3, "bias_filler": 5},
    "Softmax": {"engine": 1},
}  # fmt: skip
"""The settings that change no result, or that the shapes of the arrays tell."""

# The types that an `OldLayer` gives by number, from 0 up.
_OLD_TYPES = """None Accuracy BNLL Concat Convolution Data Dropout EuclideanLoss Flatten HDF5Data
    HDF5Output Im2col ImageData InfogainLoss InnerProduct LRN MultinomialLogisticLoss Pooling ReLU
    Sigmoid Softmax SoftmaxWithLoss Split TanH WindowData Eltwise Power SigmoidCrossEntropyLoss
    HingeLoss MemoryData ArgMax Threshold DummyData Slice MVN AbsVal Silence ContrastiveLoss Exp
    Deconvolution"""
_OLD_CHOICES = """NONE ACCURACY BNLL CONCAT CONVOLUTION DATA DROPOUT EUCLIDEAN_LOSS FLATTEN
    HDF5_DATA HDF5_OUTPUT IM2COL IMAGE_DATA INFOGAIN_LOSS INNER_PRODUCT LRN
    MULTINOMIAL_LOGISTIC_LOSS POOLING RELU SIGMOID SOFTMAX SOFTMAX_LOSS SPLIT TANH WINDOW_DATA
    ELTWISE POWER SIGMOID_CROSS_ENTROPY_LOSS HINGE_LOSS MEMORY_DATA ARGMAX THRESHOLD DUMMY_DATA
    SLICE MVN ABSVAL SILENCE CONTRASTIVE_LOSS EXP DECONVOLUTION"""
_CHOICES = {  # The enumeration of each message that has one, from 0 up.
    "DetectionOutput": "NONE CORNER CENTER_SIZE CORNER_SIZE",
    "Eltwise": "PROD SUM MAX",
    "LRN": "ACROSS_CHANNELS WITHIN_CHANNEL",
    "Layer": "TRAIN TEST",
    "Loss": "FULL VALID BATCH_SIZE NONE",
    "OldLayer": _OLD_CHOICES,
    "Pooling": "MAX AVE STOCHASTIC",
    "Rule": "TRAIN TEST",
}
_FIELD = re.compile(r"(\w+)(\[])? (\w+)=(\d+):?([^,]*)")


def type_of(layer: Any) -> str:
    """Return the name of a layer's type, in either format."""
    return _OLD_TYPES.split()[layer.type] if isinstance(layer.type, int) else str(layer.type)


def _values(names: str) -> list[dict[str, Any]]:
    return [{"name": name, "number": number} for number, name in enumerate(names.split())]


def protobuf(module: str) -> Any:
    return require(f"google.protobuf.{module}", "caffe")


@functools.cache
def messages() -> dict[str, Any]:
    """Return the class of each message by name. A field that is not listed is skipped."""
    file = protobuf("descriptor_pb2").FileDescriptorProto(name="caffe.proto")
    file.enum_type.add(name="Rounding", value=_values("CEIL FLOOR"))
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        if name in _CHOICES:
            message.enum_type.add(name="Choice", value=_values(_CHOICES[name]))
        for kind, repeated, key, number, default in _FIELD.findall(fields):
            label = "LABEL_REPEATED" if repeated else "LABEL_OPTIONAL"
            settings = {"name": key, "number": int(number), "label": label}
            if kind.islower():
                settings["type"] = f"TYPE_{kind.upper()}"
            elif kind in ("Choice", "Rounding"):
                scope = f".{name}" if kind == "Choice" else ""
                settings |= {"type": "TYPE_ENUM", "type_name": f"{scope}.{kind}"}
            else:
                settings |= {"type": "TYPE_MESSAGE", "type_name": f".{kind}"}
            options = {"packed": True} if (name, key) == ("Blob", "data") else None
            message.field.add(**settings, default_value=default or None, options=options)
    return protobuf("message_factory").GetMessages([file])
