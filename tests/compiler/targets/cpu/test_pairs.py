"""bfloat16 instructions, which the host may lack: assembled for processors that have them, and run
through an emulation of what Intel's manual says of VDPBF16PS."""

import re

import llvmlite.binding as llvm
import numpy as np
import pytest

from staticgraph.compiler import compile_family
from staticgraph.compiler.schedule.build import make_schedule
from staticgraph.compiler.targets.cpu.executable import CpuTarget
from staticgraph.functions.conv.convolution_ops import Convolution, ConvolutionWeightGradient
from staticgraph.ir import interpret, ops, trace
from staticgraph.ir.families import generalize, numbers_of
from staticgraph_kernels.cpu import host, jit
from tests.compiler.running import compiled

EMULATION = """
define internal FLOATS @flushed(INTS %bits) {
  %exponent = and INTS %bits, splat (i32 u0x7F800000)
  %tiny = icmp eq INTS %exponent, zeroinitializer
  %sign = and INTS %bits, splat (i32 u0x80000000)
  %kept = select <LANES x i1> %tiny, INTS %sign, INTS %bits
  %value = bitcast INTS %kept to FLOATS
  ret FLOATS %value
}
define internal FLOATS @half(FLOATS %sum, INTS %a, INTS %b) {
  %x = call FLOATS @flushed(INTS %a)
  %y = call FLOATS @flushed(INTS %b)
  %total = call FLOATS @llvm.fma.vLANESf32(FLOATS %x, FLOATS %y, FLOATS %sum)
  %bits = bitcast FLOATS %total to INTS
  %result = call FLOATS @flushed(INTS %bits)
  ret FLOATS %result
}
define internal FLOATS @emulated(FLOATS %sum, PAIRS %left, PAIRS %right) {
  %a = bitcast PAIRS %left to INTS
  %b = bitcast PAIRS %right to INTS
  %a.high = and INTS %a, splat (i32 u0xFFFF0000)
  %b.high = and INTS %b, splat (i32 u0xFFFF0000)
  %a.low = shl INTS %a, splat (i32 16)
  %b.low = shl INTS %b, splat (i32 16)
  %first = call FLOATS @half(FLOATS %sum, INTS %a.high, INTS %b.high)
  %second = call FLOATS @half(FLOATS %first, INTS %a.low, INTS %b.low)
  ret FLOATS %second
}
"""


@pytest.fixture(params=[4, 16])
def emulated(request, monkeypatch, tmp_path):
    lanes, optimized = request.param, jit.optimized
    monkeypatch.setenv("STATICGRAPH_LANES", str(lanes))
    monkeypatch.setenv("STATICGRAPH_DEBUG", "canary")
    monkeypatch.setattr(host, "_pair_instruction", lambda lanes: "emulated")
    types = {
        "FLOATS": "<LANES x float>",
        "INTS": "<LANES x i32>",
        "PAIRS": f"<{2 * lanes} x bfloat>",
    }
    definition = re.sub("|".join(types), lambda x: types[x[0]], EMULATION).replace(
        "LANES", str(lanes)
    )
    monkeypatch.setattr(
        jit,
        "optimized",
        lambda text, *rest: optimized(re.sub("declare .*@emulated.*", definition, text), *rest),
    )


def numbers(*shape):
    """Rounding makes whole numbers of these, whose sums are exact in any order."""
    x = np.random.default_rng(shape).integers(-4, 5, shape) * 1.001
    return np.where(x, x, 1e-39).astype("f")


def product(subscripts):
    return lambda a, b: ops.contract(subscripts, a, b, "bfloat16") + 1


def assert_paired_and_right(executable, function, *arrays, count=1):
    assert str(executable).count("pair_in_bfloat16") >= 2 * count
    wanted = interpret(trace(function, *arrays), arrays)
    for ours, theirs in zip(executable(arrays), wanted, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("subscripts", ["mk,nk->mn", "km,kn->mn"])
def test_products_of_an_odd_depth(emulated, subscripts):
    sizes = {"m": 21, "n": 131, "k": 77}
    a, b = (numbers(*map(sizes.get, axes)) for axes in subscripts[:5].split(","))
    a[0, 0], b[-1, -1] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        assert_paired_and_right(compiled(product(subscripts), a, b), product(subscripts), a, b)


def test_a_depth_that_changes(emulated):
    function = product("km,kn->mn")
    inputs = [(numbers(depth, 17), numbers(depth, 40)) for depth in (40, 33, 1, 2, 1001)]
    graphs = [trace(function, *arrays) for arrays in inputs]
    family = generalize(graphs[0], [numbers_of(graphs[1])])
    code = compile_family(family)
    for graph, arrays in zip(graphs, inputs, strict=True):
        assert_paired_and_right(code.bind(family.match(numbers_of(graph))), function, *arrays)


def test_a_convolution_is_paired_beneath_its_windows(emulated):
    convolution = Convolution.over((5, 5), 3, 1, 1, groups=1, precision="bfloat16")

    def function(x, W, gy):
        return convolution(x, W), convolution.sibling(ConvolutionWeightGradient)(x, gy)

    arrays = numbers(16, 17, 5, 5), numbers(18, 17, 3, 3), numbers(16, 18, 5, 5)
    assert_paired_and_right(compiled(function, *arrays), function, *arrays, count=2)


@pytest.mark.parametrize(
    ("triple", "model", "cpu", "mnemonic"),
    [
        (
            "x86_64-linux-gnu",
            "znver4",
            host.Cpu(64, 32, 1 << 20, 1, host.PAIRS_ON_X86),
            "vdpbf16ps",
        ),
        (
            "aarch64-linux-gnu",
            "neoverse-v1",
            host.Cpu(16, 32, 1 << 20, 1, host.PAIRS_ON_ARM),
            "bfdot",
        ),
    ],
)
def test_the_inner_loop_keeps_its_sums_in_registers(triple, model, cpu, mnemonic, monkeypatch):
    monkeypatch.setattr(host, "_pair_instruction", lambda lanes: cpu.pair_instruction)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(model)
    graph = trace(product("mk,kn->mn"), numbers(240, 512), numbers(512, 192))
    kernel = make_schedule(graph, CpuTarget(1)).steps[-1].work
    (text,) = [x for x in jit.text_of(kernel, cpu).subroutines.values() if "bfloat" in x]
    assembly = machine.emit_assembly(jit.optimized(text, machine))
    (loop,) = [block for block in re.split(r"\n\.LBB", assembly) if mnemonic in block]
    loop = re.split(r"\n\s(?:j\w+|b\.\w+|cbnz)\s", loop)[0]
    assert loop.count(mnemonic) >= 20
    assert not re.search(r"%rsp|\[sp", loop)
