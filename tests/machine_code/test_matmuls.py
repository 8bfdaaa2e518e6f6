"""The simulator's tensor cores: on what Triton makes of `tl.dot`, and on a few lines of PTX for what it never emits."""

import functools
import re
import tempfile
from typing import NamedTuple

import numpy as np
import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fusednorm.kernels.backends.triton.matmuls.tiles import PIPELINES_WGMMA
from tests.covers import SLOW, slow
from tests.machine_code import Fault, simulator
from tests.machine_code.arithmetic import TYPES

pytestmark = pytest.mark.machine_code


@triton.jit
def _tile(array, rows, columns, height, width, transposed: tl.constexpr):
    rows, columns = rows[:, None], columns[None, :]
    offsets = rows + columns * height if transposed else rows * width + columns
    return array + offsets, (rows < height) & (columns < width)


@triton.jit
def _load(array, rows, columns, height, width, transposed: tl.constexpr):
    pointers, mask = _tile(array, rows, columns, height, width, transposed)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def _matmul(a, b, out, m, n, k, tile: tl.constexpr, transposed: tl.constexpr):
    rows = tl.program_id(0) * tile[0] + tl.arange(0, tile[0])
    columns = tl.program_id(1) * tile[1] + tl.arange(0, tile[1])
    total = tl.zeros((tile[0], tile[1]), tl.float32)
    for start in range(0, k, tile[2]):
        inner = start + tl.arange(0, tile[2])
        left = _load(a, rows, inner, m, k, transposed[0])
        total = tl.dot(left, _load(b, inner, columns, k, n, transposed[1]), total)
    pointers, mask = _tile(out, rows, columns, m, n, transposed[0])
    tl.store(pointers, total, mask)


@triton.jit
def _chain(a, b, out, m, n, k, tile: tl.constexpr, transposed: tl.constexpr):
    """relu(a @ b) @ b.T, less the largest of each row. K is one tile."""
    rows, inner = tl.program_id(0) * tile[0] + tl.arange(0, tile[0]), tl.arange(0, tile[2])
    left, total = _load(a, rows, inner, m, k, transposed[0]), tl.zeros((tile[0], tile[2]), tl.float32)
    for start in range(0, n, tile[1]):
        columns = start + tl.arange(0, tile[1])
        hidden = tl.maximum(tl.dot(left, _load(b, inner, columns, k, n, transposed[1])), 0).to(left.dtype)
        total = tl.dot(hidden, _load(b, columns, inner, n, k, not transposed[1]), total)
    pointers, mask = _tile(out, rows, inner, m, k, transposed[0])
    tl.store(pointers, total - tl.max(total, 1)[:, None], mask)


class Case(NamedTuple):
    sm: int
    tile: tuple[int, int, int]  # M, N and K.
    warps: int = 4
    stages: int = 1
    kind: str = "bf16"
    transposed: str = ""  # Which of "a" and "b" lie by columns. The result lies as A does.
    edge: int = 16  # What the last tiles hold. Triton pipelines only the loads that it knows to be aligned.

    def __str__(self):
        return "-".join(map(str, (self.sm, *self.tile, *self[2:])))


@functools.cache
def compiled(function, case):
    pointer = "*bf16" if case.kind == "bf16" else "*fp16"
    constants = {
        "tile": tuple(map(tl.constexpr, case.tile)),
        "transposed": ("a" in case.transposed, "b" in case.transposed),
    }
    signature = {"a": pointer, "b": pointer, "out": "*fp32"} | dict.fromkeys("mnk", "i32")
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(3 if case.edge % 16 else 6)}
    source = ASTSource(function, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    options = {"num_warps": case.warps, "num_stages": case.stages, "enable_fp_fusion": True}
    with tempfile.TemporaryDirectory() as cache, triton.knobs.cache.scope():
        triton.knobs.cache.dir = cache
        binary = triton.compile(source, target=GPUTarget("cuda", case.sm, 32), options=options)
    return binary.asm["ptx"], binary.metadata.shared


def launch(function, case, a, b, edit=lambda ptx: ptx):
    if case.sm == 90 and case.stages > 1 and not PIPELINES_WGMMA:
        pytest.xfail("this Triton leaves a fence out of such a loop, and so our kernels ask for none")
    ptx, shared_bytes = compiled(function, case)
    assert {90: "wgmma.mma_async", 100: "tcgen05.mma"}.get(case.sm, "mma.sync") in ptx
    (m, k), n = a.shape, b.shape[1]
    grid = (triton.cdiv(m, case.tile[0]), triton.cdiv(n, case.tile[1]) if function is _matmul else 1, 1)
    arguments = (0, 1, 2, *np.int32([m, n, k]), *np.uint64([0, 0]))
    kernel = simulator.Kernel("triton", "dots", edit(ptx), grid, 32 * case.warps, shared_bytes, arguments)
    a_order, b_order = ("F" if name in case.transposed else "C" for name in "ab")
    out = np.zeros(m * (n if function is _matmul else k), np.float32)
    factors = [a.astype(TYPES[case.kind]).ravel(a_order), b.astype(TYPES[case.kind]).ravel(b_order)]
    simulator.execute(kernel, factors, [out], needed=[0])
    return out.reshape(m, -1, order=a_order)


def whole_numbers(*shapes):
    """So small that every sum is exact, in any order."""
    rng = np.random.default_rng(0)
    return [rng.integers(-4, 5, shape).astype(np.float64) for shape in shapes]


def factors(case):
    """Two tiles each way, and enough along K for every stage's buffer to be used again."""
    m, n, k = (count * size + case.edge for count, size in zip((1, 1, 4), case.tile, strict=True))
    return whole_numbers((m, k), (k, n))


PLAIN, PIPELINED = Case(90, (64, 32, 32)), Case(90, (128, 64, 64), warps=8, stages=3)


@pytest.mark.parametrize(
    "case",
    [
        PLAIN,
        slow(PIPELINED),
        slow(Case(90, (64, 16, 16), stages=2, kind="f16", transposed="b")),
        slow(Case(90, (64, 256, 32), stages=2, transposed="a")),
        slow(Case(90, (128, 128, 128), kind="f16", transposed="ab")),
        slow(Case(90, (64, 16, 64), warps=8, stages=3, transposed="ab")),
        slow(Case(90, (64, 32, 16), stages=2, transposed="a", edge=5)),
        slow(Case(80, (64, 32, 32))),
        slow(Case(80, (128, 64, 64), warps=8, stages=3, kind="f16", transposed="b")),
        slow(Case(80, (64, 16, 16), stages=2, kind="f16", transposed="a", edge=5)),
        slow(Case(89, (64, 128, 32), stages=2, transposed="ab")),
    ],
    ids=str,
)
def test_tritons_matmul_is_exact_on_whole_numbers(case):
    a, b = factors(case)
    assert ("cp.async" in compiled(_matmul, case)[0]) == (case.stages > 1 and case.edge == 16)
    np.testing.assert_array_equal(launch(_matmul, case, a, b), a @ b)


@SLOW
@pytest.mark.parametrize(
    "case",
    [
        Case(90, (64, 32, 64)),
        Case(90, (128, 64, 32), warps=8, stages=3, kind="f16", transposed="ab"),
        Case(90, (64, 64, 128), warps=8, stages=2, transposed="b"),
        Case(80, (64, 32, 64), stages=2, transposed="a"),
    ],
    ids=str,
)
def test_a_product_feeds_the_next_from_registers_and_rows_are_reduced(case):
    m, n, k = case.tile[0] + 16, 4 * case.tile[1] + 16, case.tile[2]
    a, b = whole_numbers((m, k), (k, n))
    assert case.sm == 80 or re.search(r"wgmma.mma_async\S+ \{.*\}, \{", compiled(_chain, case)[0])
    total = np.maximum(a @ b, 0).astype(TYPES[case.kind]).astype(np.float64) @ b.T
    np.testing.assert_array_equal(launch(_chain, case, a, b), total - total.max(1, keepdims=True))


@SLOW
@pytest.mark.parametrize("case", [PLAIN, PLAIN._replace(sm=80)], ids=str)
def test_each_16_products_round_once_and_what_is_not_finite_stays_in_its_row(case):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(each.shape).astype(TYPES["bf16"]).astype(np.float64) for each in factors(case))
    a[3, 5], a[70, 130] = np.nan, np.inf
    expected = np.float32(0)
    for start in range(0, len(b), 16):
        expected = (expected + (a[:, start : start + 16, None] * b[start : start + 16]).sum(1)).astype(np.float32)
    assert list(np.flatnonzero(~np.isfinite(expected).all(1))) == [3, 70]
    np.testing.assert_array_equal(launch(_matmul, case, a, b), expected)


def replacing(pattern, replacement=""):
    def edit(ptx):
        edited, count = re.subn(pattern, replacement, ptx)
        assert count
        return edited

    return edit


@pytest.mark.parametrize(
    ("case", "edit", "complaint"),
    [
        pytest.param(PLAIN, replacing(r"wgmma.wait_group.*;"), "of a wgmma before its wait", id="no wait"),
        slow(PLAIN, replacing(r"wgmma.commit_group.*;"), "of a wgmma before its wait", id="no commit"),
        slow(PLAIN, replacing(r"wgmma.fence.*;"), "no wgmma.fence", id="no fence"),
        slow(PLAIN, replacing(r"fence.proxy.async.*;"), "no proxy fence", id="no proxy fence"),
        slow(PLAIN, replacing(r"(fence.proxy.async[^$]*?)bar.sync.*;", r"\1"), "two warps.*wgmma", id="no barrier"),
        slow(PIPELINED, replacing(r"fence.proxy.async.*;"), "no proxy fence", id="no proxy fence after copies"),
        slow(PIPELINED, replacing(r"(wgmma.wait_group\S+) 0;"), "uses the accumulator", id="no last wait"),
        slow(PIPELINED, replacing(r"(wgmma.wait_group\S+) 1;", r"\1 2;"), "writes a factor", id="a lax wait"),
        slow(PIPELINED, replacing(r"cp.async.wait_group.*;"), "copy before its wait.*wgmma", id="no wait for copies"),
        slow(
            PIPELINED,
            replacing(r"(?s)(wgmma.wait_group\S+ 1;)(.*?)(bar.sync\s+0;)", r"\3\2\1"),
            "two warps.*cp.async",
            id="a barrier before the wait",
        ),
    ],
)
def test_a_fault_in_tritons_code_is_caught(case, edit, complaint):
    with pytest.raises(Fault, match=complaint):
        launch(_matmul, case, *factors(case), edit)


@SLOW
def test_another_swizzle_gives_another_product():
    """From 64 bytes to 32, which stays within the matrix."""
    edit = replacing(r"(wgmma.mma_async\S+ \{.*\}, )(%rd\d+)", r"or.b64 \2, \2, 0x4000000000000000; \1\2")
    a, b = factors(PLAIN)
    assert (launch(_matmul, PLAIN, a, b, edit) != a @ b).mean() > 0.5


@SLOW
def test_blackwells_tensor_cores_are_unknown():
    case = Case(100, (128, 32, 32))
    with pytest.raises(NotImplementedError, match="teach the simulator"):
        launch(_matmul, case, *factors(case))


# One warpgroup copies its input to shared memory, multiplies into %d0 to %d7, and stores them by thread.
SHARED_BYTES = 16384
PROLOGUE = """
.extern .shared .align 16 .b8 memory[];
.visible .entry kernel(
    .param .u64 input,
    .param .u64 output
)
{
    .reg .b32 %r<4>, %d<8>, %a<4>, %mine;
    .reg .b64 %in, %out, %own;
    .reg .pred %odd;
    ld.param.b64 %in, [input];
    ld.param.b64 %out, [output];
    mad.wide.u32 %in, %tid.x, 16, %in;
    mad.wide.u32 %out, %tid.x, 32, %out;
    mad.lo.s32 %mine, %tid.x, 16, memory;
    and.b32 %r0, %tid.x, 1;
    setp.eq.u32 %odd, %r0, 1;
    cvt.u64.u32 %own, %r0;
""" + "".join(
    f"ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%in+{at}]; st.shared.v4.b32 [%mine+{at}], {{%r0, %r1, %r2, %r3}};"
    for at in range(0, SHARED_BYTES, 2048)
)
EPILOGUE = "st.global.v4.b32 [%out], {%d0, %d1, %d2, %d3}; st.global.v4.b32 [%out+16], {%d4, %d5, %d6, %d7}; ret; }"
PROXY, BARRIER, FENCE = "fence.proxy.async;", "bar.sync 0;", "wgmma.fence.sync.aligned;"
READY, COMMIT, WAIT = (
    f"{PROXY} {BARRIER} {FENCE}",
    "wgmma.commit_group.sync.aligned;",
    "wgmma.wait_group.sync.aligned 0;",
)
DONE, PUT = f"{COMMIT} {WAIT}", "st.shared.b32 [%mine], %r0;"
COPY, LAND = "cp.async.cg.shared.global [%mine], [%in], 16; cp.async.commit_group;", "cp.async.wait_group 0;"


def wgmma(d="%d0, %d1, %d2, %d3, %d4, %d5, %d6, %d7", a="{%a0, %a1, %a2, %a3}", b=0, rest="0, 1, 1, 0"):
    return f"wgmma.mma_async.sync.aligned.m64n{2 * d.count('%')}k16.f32.f16.f16 {{{d}}}, {a}, {b}, {rest};"


def run(body, shared=None):
    shared = np.zeros(SHARED_BYTES // 2, np.float16) if shared is None else shared
    kernel = simulator.Kernel("none", "kernel", PROLOGUE + body + EPILOGUE, (1, 1, 1), 128, SHARED_BYTES, (0, 1))
    simulator.execute(kernel, [shared], [out := np.zeros((128, 8), np.float32)])
    return out


MULTIPLY, NARROW = wgmma(), wgmma(d="%d0, %d1, %d2, %d3")
FROM_D, INTO_A = (
    wgmma(d="%r0, %r1, %r2, %r3", a="{%d0, %d1, %d2, %d3}"),
    wgmma(d="%a0, %a1, %a2, %a3", a=0, rest="0, 1, 1, 0, 0"),
)
# In each body, `<right|wrong>` gives the two versions.
FAULTS = {
    "D read": (f"{READY} {MULTIPLY} mov.b32 %r0, <%r1|%d7>; {DONE}", "accumulator of a wgmma"),
    "D written": (f"{READY} {MULTIPLY} mov.b32 <%r0|%d7>, 0; {DONE}", "accumulator of a wgmma"),
    "A written": (f"{READY} {MULTIPLY} mov.b32 <%r0|%a3>, 0; {DONE}", "A registers"),
    "D in another shape": (f"{READY} {MULTIPLY} {FENCE} <{MULTIPLY}|{NARROW}> {DONE}", "accumulator of a wgmma"),
    "D as the next A": (f"{READY} {MULTIPLY} <{DONE}|> {FENCE} {FROM_D} {DONE}", "accumulator of a wgmma"),
    "A as the next D": (f"{READY} {MULTIPLY} <{DONE}|> {FENCE} {INTO_A} {DONE}", "A registers"),
    "only the older group": (
        f"{READY} {MULTIPLY} {COMMIT} <|{MULTIPLY}> {COMMIT} {WAIT.replace('0', '1')}",
        "accumulator of a wgmma",
    ),
    "never awaited": (f"{READY} {INTO_A} <{DONE}|>", "outlives"),
    "no first fence": (f"{PROXY} {BARRIER} <{FENCE}|> {MULTIPLY} {DONE}", "before the first"),
    "A written after the fence": (f"{READY} mov.b32 %a0, 0; <{FENCE}|> {MULTIPLY} {DONE}", "no wgmma.fence since"),
    "D read after the fence": (f"{READY} mov.b32 %r0, %d0; <{FENCE}|> {MULTIPLY} {DONE}", "no wgmma.fence since"),
    "no fence between shapes": (f"{READY} {MULTIPLY} {DONE} <{FENCE}|> {NARROW} {DONE}", "no wgmma.fence since"),
    "no fence from D to A": (f"{READY} {MULTIPLY} {DONE} <{FENCE}|> {FROM_D} {DONE}", "no wgmma.fence since"),
    "no fence from A to D": (f"{READY} {MULTIPLY} {DONE} <{FENCE}|> {INTO_A} {DONE}", "no wgmma.fence since"),
    "some threads' proxy fence": (f"<|@%odd> {READY} {MULTIPLY} {DONE}", "no proxy fence"),
    "a proxy fence before a copy lands": (
        f"{COPY} <{LAND} {PROXY}|{PROXY} {LAND}> {BARRIER} {FENCE} {MULTIPLY} {DONE}",
        "no proxy fence",
    ),
    "B written": (f"{READY} {MULTIPLY} <{DONE}|> {BARRIER} {PUT} {DONE}", "writes a factor"),
    "B written with no barrier": (f"{READY} {MULTIPLY} {DONE} <{BARRIER}|> {PUT}", "two warps"),
    "B past the end": (f"{READY} {wgmma(b='<1016|1017>')} {DONE}", "out of bounds"),
    "descriptors that differ": (f"{READY} {wgmma(b='<1|%own>')} {DONE}", "different descriptors"),
    "scales that differ": (f"{READY} {wgmma(rest='<1|%odd>, 1, 1, 0')} {DONE}", "differ on scale-d"),
}


@pytest.mark.parametrize(("body", "complaint"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_caught_and_its_twin_passes(body, complaint):
    right, wrong = (re.sub(r"<(.*)\|(.*)>", version, body) for version in (r"\1", r"\2"))
    run(right)
    with pytest.raises(Fault, match=complaint):
        run(wrong)


def laid_out(matrix, atom_chunks, transposed, leading, stride):
    """The manual's canonical layouts, with strides in elements. An atom's row has `atom_chunks` times 8 of them."""
    memory = np.zeros(SHARED_BYTES // 4, np.float16)
    for (mn, k), value in np.ndenumerate(matrix):
        if not transposed:
            at = mn % 8 * 8 * atom_chunks + mn // 8 * stride + k % 8 + k // 8 * (leading if atom_chunks == 1 else 8)
        elif atom_chunks == 1:
            at = mn % 8 + mn // 8 * stride + k % 8 * 8 + k // 8 * leading
        else:
            at = mn % (8 * atom_chunks) + mn // (8 * atom_chunks) * leading + k % 8 * 8 * atom_chunks + k // 8 * stride
        memory[at ^ (at >> 6 & atom_chunks - 1) << 3] = value
    return memory


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize(("mode", "atom_chunks"), [(0, 1), (3, 2), (2, 4), (1, 8)])
def test_descriptors_and_signs_are_the_manuals(mode, atom_chunks, transposed):
    """B starts 384 bytes past a boundary of the swizzle's pattern, so it needs a base offset."""
    a, b = whole_numbers((64, 16), (16, 16))
    leading, stride = 1024 if mode else 64, 512
    shared = np.concatenate(
        [np.roll(laid_out(x, atom_chunks, transposed, leading, stride), by) for x, by in ((a, 0), (b, 192))]
    )
    layout = mode << 62 | stride // 8 << 32 | leading // 8 << 16
    of_b = layout | 3 << 49 | (SHARED_BYTES // 2 + 384) // 16
    scales = ("0, 1, 1", "1, -1, 1", "1, 1, -1", "1, -1, -1", "1, -1, 1")
    body = "".join(wgmma(a=layout, b=of_b, rest=f"{each}, {transposed}, {transposed}") for each in scales)
    thread, register = np.ogrid[:128, :8]
    rows = thread // 32 * 16 + thread % 32 // 4 + register // 2 % 2 * 8
    columns = register // 4 * 8 + thread % 4 * 2 + register % 2
    np.testing.assert_array_equal(run(f"{READY} {body} {DONE}", shared), -(a @ b.T)[rows, columns])
