"""PyTorch's side, which runs in the Python that has it: an export, and a fine-tuning step."""

import sys
import time
import warnings

import numpy as np
import torch
import transformers

RATE = 2e-5


def export_resnet50(path):
    torch.manual_seed(0)
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    x = torch.randn(2, 3, 224, 224)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(x)  # Statistics that suit the random weights keep the activations ordinary.
    options = {"input_names": ["x"], "dynamic_axes": {"x": [0]}, "dynamo": False}
    torch.onnx.export(model.eval(), (x,), path, **options)


def fine_tune(path):
    """For each line that is read, take a step, and print its seconds and its loss."""
    given = {key: torch.tensor(value) for key, value in np.load(path).items()}
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)
    model.eval()  # The ONNX file has no dropout.
    head = torch.nn.Linear(*given["W"].shape[::-1])
    head.load_state_dict({"weight": given["W"], "bias": given["b"]})
    optimizer = torch.optim.AdamW([*model.parameters(), *head.parameters()], RATE, fused=True)
    ids, mask, labels = given["ids"], given["mask"], given["labels"]
    for _ in sys.stdin:
        start = time.perf_counter()
        optimizer.zero_grad()
        states = model(input_ids=ids, attention_mask=mask).last_hidden_state
        pooled = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        loss = torch.nn.functional.cross_entropy(head(pooled), labels)
        loss.backward()
        optimizer.step()
        print(time.perf_counter() - start, loss.item(), flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    {"export": export_resnet50, "tune": fine_tune}[sys.argv[1]](sys.argv[2])
