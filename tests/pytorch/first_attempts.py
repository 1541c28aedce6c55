"""Sixty lines as a user of PyTorch types them on a first day."""

PRELUDE = """
import copy, pickle
import numpy as np
import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L
rng = np.random.default_rng(0)
x = sg.Variable(rng.standard_normal((4, 6), dtype=np.float32))
seq = sg.Variable(rng.standard_normal((2, 5, 8), dtype=np.float32))
img = sg.Variable(rng.standard_normal((2, 3, 8, 8), dtype=np.float32))
t = np.array([0, 2, 1, 2])
model = sg.Sequential(L.Linear(6, 5), F.relu, L.Linear(5, 3))
logits = model(x)
loss = F.softmax_cross_entropy(logits, t)
"""

ATTEMPTS = [
    "float(loss)",
    "f'{loss:.3f}'",
    "loss.item()",
    "int(F.argmax(x))",
    "np.asarray(x) + np.float32(1)",
    "x.detach().numpy()",
    "np.from_dlpack(x.detach())",
    "x.tolist()",
    "(logits.argmax(dim=1) == t).float().mean()",
    "x[x > 0]",
    "(x > 0) & (x < 1)",
    "1 if loss < 10 else 0",
    "x.sum().backward()",
    "x.mean(dim=1, keepdim=True)",
    "x.max()",
    "x.std()",
    "x.abs().sqrt().exp()",
    "x.clamp(min=0)",
    "x.view(2, -1)",
    "x.size(0)",
    "seq.permute(0, 2, 1)",
    "seq.transpose(1, 2)",
    "x.unsqueeze(0).squeeze(0)",
    "img.flatten(1)",
    "x.to('cpu')",
    "x.half()",
    "x.clone()",
    "x.masked_fill(x > 0, float('-inf'))",
    "F.where(x > 0, x, 0.0)",
    "F.maximum(x, 0)",
    "F.cat([x, x], dim=0)",
    "F.softmax(x, dim=-1)",
    "F.cross_entropy(logits, t, label_smoothing=0.1)",
    "F.mse_loss(x, x)",
    "values, indices = F.topk(x, 2)",
    "F.one_hot(t, 3)",
    "F.adaptive_avg_pool2d(img, 1)",
    "F.gelu(x)",
    "F.dropout(x, p=0.1)",
    "sg.randn(3, 4)",
    "sg.manual_seed(0)",
    "with sg.no_grad(): model(x)",
    "class Net(sg.nn.Module): pass",
    "class Net(sg.Chain):\n    def __init__(self):\n        super().__init__()\n"
    "        self.fc = L.Linear(6, 3)\n    def forward(self, x):\n        return self.fc(x)\n"
    "net = Net(); opt = sg.optimizers.SGD().setup(net); opt.update(lambda: F.sum(net(x)))\n"
    "assert len(list(net.params())) == 2",
    "assert L.Linear(8, 3)(seq).shape == (2, 5, 3)",
    "L.Conv2d(3, 4, kernel_size=3, padding=1)(img)",
    "assert L.LayerNormalization(8)(seq).shape == (2, 5, 8)",
    "L.MultiHeadAttention(8, 2)(seq, causal=True)",
    "L.Embedding(10, 4)(t)",
    "sum(p.numel() for p in model.parameters())",
    "model.eval()",
    "model.zero_grad()",
    "model.load_state_dict(model.state_dict())",
    "assert 'Linear' in repr(L.Classifier(model))",
    "sg.optimizers.AdamW(lr=1e-3, weight_decay=0.01).setup(model)",
    "sg.optimizers.Adam(model.params(), lr=1e-3)",
    "opt = sg.optimizers.SGD(lr=0.1).setup(model); opt.zero_grad(); loss.backward(); opt.step()",
    "sg.optimizers.SGD(lr=0.1, momentum=0.9)",
    "sg.datasets.ImageFolder",
    "batches = [(x.array, t)] * 3; opt = sg.optimizers.SGD().setup(L.Classifier(model))\n"
    "sg.training.Trainer(sg.training.StandardUpdater(batches, opt), (2, 'epoch')).run()",
]
