"""Programs written twice, for staticgraph and for PyTorch.

To record PyTorch's values and gradients, run this from the repository's root where it is installed:

    python -m tests.pytorch.pairs
"""

import zlib
from pathlib import Path

import numpy as np

RECORD = Path(__file__).with_name("recorded.npz")
LABELS, WEIGHTS = np.array([0, 4, -1, 2]), np.float32([0.5, 1, 2, 1, 3])
INDICES = np.array([[[2, 0, 0, 1]], [[1, 1, 2, 0]]])
REAL = np.array([[1, 1, 1, 1, 0], [1, 1, 0, 0, 0]], bool)
ATTENTION = [(8, 8), (8,)] * 4
CROSS = [(8, 8), (8,), (8, 6), (8,), (8, 6), (8,), (8, 8), (8,)]

PAIRS = {
    # name: shapes of x, y, z and so on; our expression; PyTorch's
    "sum": ([(3, 4)], "x.sum(1, keepdims=True)", "x.sum(1, keepdim=True)"),
    "prod": ([(3, 4)], "x.prod(0)", "x.prod(0)"),
    "mean": ([(3, 4)], "x.mean(-1)", "x.mean(-1)"),
    "extremes": ([(3, 4)], "x.max(1) + x.min()", "x.amax(1) + x.min()"),
    "var": ([(3, 4)], "x.var(1) + x.std(ddof=1)", "x.var(1, correction=0) + x.std()"),
    "clip": ([(3, 4)], "x.clip(-0.5, 0.5).abs().exp()", "x.clamp(-0.5, 0.5).abs().exp()"),
    "shapes": ([(2, 1, 3, 4)], *["x.squeeze(1).swapaxes(0, 2).flatten(1)"] * 2),
    "detach": ([(3,)], *["x * x.detach()"] * 2),
    "mask": ([(3, 4), (4,)], *["x * ((x > y) & ~(x >= 1))"] * 2),
    "where": ([(3, 4)], "F.where(x > 0, x, -2.0)", "torch.where(x > 0, x, -2.0)"),
    "maximum": ([(3, 4)], "F.maximum(x, 0) + F.minimum(1, x)", "x.relu() + x.clamp(max=1)"),
    "take_along_axis": ([(2, 3, 4)], "F.take_along_axis(x, I, 1)", "x.gather(1, I)"),
    "one_hot": ([(4, 5)], "x * F.one_hot(abs(T), 5)", "x * F.one_hot(abs(T), 5)"),
    "topk": (
        [(3, 6)],
        "F.topk(x, 2)[0] * F.topk(x, 2)[1].astype('f')",
        "x.topk(2)[0] * x.topk(2)[1]",
    ),
    "smallest": ([(3, 6)], "F.topk(x, 2, 0, largest=False)[0]", "x.topk(2, 0, largest=False)[0]"),
    "sort": (
        [(3, 6)],
        "F.sort(x)[0] + F.sort(x, 0, True)[0]",
        "x.sort()[0] + x.sort(0, True)[0]",
    ),
    "argsort with ties": (
        [(3, 6)],
        "x * F.argsort(F.floor(x), descending=True).astype('f')",
        "x * x.floor().argsort(descending=True, stable=True)",
    ),
    "smoothing": (
        [(4, 5)],
        "F.softmax_cross_entropy(x, T, label_smoothing=0.2)",
        "F.cross_entropy(x, T, ignore_index=-1, label_smoothing=0.2)",
    ),
    "weighted smoothing": (
        [(4, 5)],
        "F.softmax_cross_entropy(x, T, class_weight=W, reduce='no', label_smoothing=0.2)",
        "F.cross_entropy(x, T, W, ignore_index=-1, reduction='none', label_smoothing=0.2)",
    ),
    "soft smoothing": (
        [(4, 5)],
        "F.softmax_cross_entropy(x, F.softmax(x * x).detach(), label_smoothing=0.2)",
        "F.cross_entropy(x, F.softmax(x * x, 1).detach(), label_smoothing=0.2)",
    ),
    **{
        f"{ours} to {size}": (
            [(2, 2, 6, 7)],
            f"F.adaptive_{ours}_pooling_2d(F.relu(x), {size})",
            f"F.adaptive_{theirs}_pool2d(F.relu(x), {size})",
        )
        for ours, theirs in [("average", "avg"), ("max", "max")]
        for size in [1, (3, 4), (None, 9)]
    },
    "ties": (
        [(1, 1, 5, 5)],
        "F.adaptive_max_pooling_2d(x - x.detach(), 2)",
        "F.adaptive_max_pool2d(x - x.detach(), 2)",
    ),
    "layer norm": (
        [(2, 3, 4), (4,), (4,)],
        "holding(L.LayerNormalization(4), gamma=y, beta=z)(x)",
        "F.layer_norm(x, (4,), y, z, 1e-6)",
    ),
    "rms norm": (
        [(2, 3, 4), (4,)],
        "holding(L.RMSNormalization(4), gamma=y)(x)",
        "F.rms_norm(x, (4,), y, 1e-6)",
    ),
    "dense": (
        [(2, 3, 4), (5, 4), (5,)],
        "holding(L.Dense(4, 5), W=y, b=z)(x)",
        "F.linear(x, y, z)",
    ),
    "rotary": ([(2, 5, 6)], "F.rotary_embedding(x)", "turned(*x.chunk(2, -1), torch.cat)"),
    "interleaved rotary": (
        [(2, 5, 6)],
        "F.rotary_embedding(x, interleaved=True)",
        "turned(x[..., ::2], x[..., 1::2], torch.stack).flatten(-2)",
    ),
    "causal attention": (
        [(2, 5, 8), *ATTENTION],
        "attention(xs[1:])(x, causal=True, key_mask=R)",
        "attention(xs[1:], x, x, attn_mask=torch.ones(5, 5).triu(1) > 0, key_padding_mask=~R)",
    ),
    "cross-attention": (
        [(2, 3, 8), (2, 5, 6), (3, 5), *CROSS],
        "attention(xs[3:])(x, y, mask=z, key_mask=R)",
        "attention(xs[3:], x, y, attn_mask=z, key_padding_mask=torch.where(R, 0, -torch.inf))",
    ),
}
ADAMW = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.3}
STEPS = 6


def draw(name, shapes):
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    return [rng.standard_normal(shape).astype(np.float32) for shape in shapes]


def evaluate(expression, xs, names, convert):
    """Return the result, and a number to differentiate."""
    tables = {"T": LABELS, "W": WEIGHTS, "I": INDICES, "R": REAL}
    names = names | {key: convert(x) for key, x in tables.items()}
    y = eval(expression, names | dict(zip("xyz", xs, strict=False), xs=xs))
    return y, (y * convert(draw("weights", [tuple(y.shape)])[0])).sum()


def record():
    import torch
    import torch.nn.functional as F

    def turned(a, b, join):
        angles = torch.arange(5)[:, None] * 10000 ** (-torch.arange(3) / 3)
        z = torch.complex(a, b) * torch.polar(torch.ones(()), angles)
        return join([z.real, z.imag], -1)

    def attention(parameters, x, memory, **masks):
        q, q_bias, k, k_bias, v, v_bias, out, out_bias = parameters
        x, memory = x.transpose(0, 1), memory.transpose(0, 1)
        return F.multi_head_attention_forward(
            x, memory, memory, 8, 2, None, torch.cat([q_bias, k_bias, v_bias]), None, None, False,
            0.0, out, out_bias, use_separate_proj_weight=True, q_proj_weight=q, k_proj_weight=k,
            v_proj_weight=v, **masks,
        )[0].transpose(0, 1)  # fmt: skip

    arrays, names = {}, {"torch": torch, "F": F, "turned": turned, "attention": attention}
    for name, (shapes, _, theirs) in PAIRS.items():
        xs = [torch.tensor(x, requires_grad=True) for x in draw(name, shapes)]
        y, total = evaluate(theirs, xs, names, torch.tensor)
        gradients = torch.autograd.grad(total, xs, materialize_grads=True)
        arrays |= {f"{name}#{i}": x.detach().numpy() for i, x in enumerate([y, *gradients])}

    a, b = (torch.tensor(x, requires_grad=True) for x in draw("AdamW", [(3,), (3,)]))
    groups = [{"params": [a]}, {"params": [b], "lr": 0.02, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, **ADAMW)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (a * a * b).sum().backward()
        optimizer.step(), schedule.step()
    arrays["AdamW"] = torch.stack([a, b]).detach().numpy()
    np.savez_compressed(RECORD, **arrays)


if __name__ == "__main__":
    record()
