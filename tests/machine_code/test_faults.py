"""The simulator's own checks, on a few lines of PTX each. Every fault has a twin without it, which must pass."""

import dataclasses

import numpy as np
import pytest

from tests.machine_code import Fault, simulator

THREADS = 64
# Each thread has a word of the input, of the output and of shared memory. It starts with its input in %r0.
PROLOGUE = """
.extern .shared .align 16 .b8 memory[];
.visible .entry kernel(
    .param .u64 input,
    .param .u64 output
)
.reqntid 64
{
    .reg .b32 %r<9>, %mine, %next_lane, %next_warp;
    .reg .b64 %in, %out;
    .reg .pred %p<2>, %first, %odd;
    ld.param.b64 %in, [input];
    ld.param.b64 %out, [output];
    mad.wide.u32 %in, %tid.x, 4, %in;
    mad.wide.u32 %out, %tid.x, 4, %out;
    mad.lo.s32 %mine, %tid.x, 4, memory;
    xor.b32 %next_lane, %mine, 4;
    xor.b32 %next_warp, %mine, 128;
    setp.eq.u32 %first, %tid.x, 0;
    and.b32 %r0, %tid.x, 1;
    setp.eq.u32 %odd, %r0, 1;
    ld.global.b32 %r0, [%in];
"""
INPUT = np.arange(100, 100 + THREADS, dtype=np.uint32)
LANE = np.arange(THREADS)
PUT, GET = "st.shared.b32 [%mine], %r0;", "ld.shared.b32 %r0, [%next_warp];"
BARRIER, STORE = "bar.sync 0;", "st.global.b32 [%out], %r0;"
COPY = "cp.async.ca.shared.global [%mine], [%in], 4; cp.async.commit_group;"
WAIT = "cp.async.wait_group 0;"
INIT = "@%first mbarrier.init.shared.b64 [memory+256], 1;"
EXPECT = "@%first mbarrier.arrive.expect_tx.shared.b64 _, [memory+256], 256;"
BULK = "@%first cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [memory], [%in], 256, [memory+256];"
LAND = "mbarrier.try_wait.parity.shared.b64 %p0, [memory+256], 0;"


def run(body, **changes):
    kernel = simulator.Kernel("none", "kernel", f"{PROLOGUE} {body} ret; }}", (1, 1, 1), THREADS, 264, (0, 1))
    output = np.zeros_like(INPUT)
    simulator.execute(dataclasses.replace(kernel, **changes), [INPUT], [output], needed=[0])
    return output


# In each body, `<right|wrong>` gives the two versions.
FAULTS = {
    "read after write": (f"{PUT} <{BARRIER}|> {GET}", "two warps"),
    "write after read": (f"{PUT} {BARRIER} {GET} <{BARRIER}|> {PUT}", "two warps"),
    "write after write": (f"{PUT} <{BARRIER}|> st.shared.b32 [%next_warp], %r0;", "two warps"),
    "write after a shared read": (
        f"{PUT} {BARRIER} ld.shared.b32 %r1, [memory+252]; <{BARRIER}|> {PUT}",
        "two warps",
    ),
    "only a warp's barrier": (f"{PUT} <{BARRIER}|bar.warp.sync -1;> {GET}", "two warps"),
    "lanes of a warp": (f"{PUT} <bar.warp.sync -1;|> ld.shared.b32 %r0, [%next_lane];", "two threads"),
    "one address": ("st.shared.b32 [memory], <7|%r0>;", "different values"),
    "no wait": (f"{COPY} <{WAIT}|> {BARRIER} {GET}", "before its wait"),
    "a lax wait": (f"{COPY} cp.async.wait_group <0|1>; {BARRIER} {GET}", "before its wait"),
    "no commit": (f"{COPY.split(';')[0]}; <cp.async.commit_group;|> {WAIT} {BARRIER} {GET}", "before its wait"),
    "a barrier before the wait": (f"{COPY} <{WAIT} {BARRIER}|{BARRIER} {WAIT}> {GET}", "two warps"),
    "a copy over a read": (f"{PUT} {BARRIER} {GET} <{BARRIER}|> {COPY} {WAIT}", "two warps"),
    "a copy never awaited": (f"{COPY} <{WAIT}|>", "outlives"),
    "no wait for a bulk copy": (f"{INIT} {BARRIER} {EXPECT} {BULK} <{LAND}|> {GET}", "before its wait"),
    "an unseen mbarrier": (f"{INIT} <{BARRIER}|> {EXPECT} {BULK} {LAND} {GET}", "two warps"),
    "no arrival": (f"{INIT} {BARRIER} <{EXPECT}|> {BULK} {LAND}", "deadlock: the arrivals"),
    "no bulk copy": (f"{INIT} {BARRIER} {EXPECT} <{BULK}|> {LAND}", "deadlock: the bytes"),
    "the wrong phase": (f"{INIT} {BARRIER} {EXPECT} {BULK} {LAND[:-2]} <0|1>;", "wrong phase"),
    "a bulk copy over a read": (f"{INIT} {PUT} {BARRIER} {GET} <{BARRIER}|> {EXPECT} {BULK} {LAND}", "two warps"),
    "unwritten shared memory": (f"<|@%odd> {PUT} {BARRIER} {GET}", "never written"),
    "unwritten output, read": (f"<{STORE}|> ld.global.b32 %r0, [%out];", "never written"),
    "unwritten output, left": (f"<|@%odd> {STORE} ret;", "never written"),
    "past the end": ("ld.global.b32 %r0, [%in+<0|4>];", "out of bounds"),
    "before the start": ("@%first st.global.b32 [%out+<4|-4>], %r0;", "out of bounds"),
    "a null pointer": ("ld.global.b32 %r0, [<%in|0>];", "out of bounds"),
    "past shared memory": ("st.shared.b32 [%mine+<8|12>], %r0;", "out of bounds"),
    "a copy past the end": (f"{COPY.replace('[%in], 4', '[%in+4], 4, <0|4>')} {WAIT}", "out of bounds"),
    "a misaligned vector": ("@%first ld.global.v2.b32 {%r1, %r2}, [%in+<8|4>];", "misaligned"),
    "misaligned shared memory": ("st.shared.b32 [%mine+<4|2>], %r0;", "misaligned"),
    "a store to an input": ("st.global.b32 [<%out|%in>], %r0;", "an input"),
    "a guarded barrier": (f"<|@%odd> {BARRIER}", "deadlock"),
    "a skipped barrier": (f"@%odd bra END; <END: {BARRIER}|{BARRIER} END:>", "deadlock"),
}


def version(body, which):
    before, rest = body.split("<")
    versions, after = rest.split(">")
    return before + versions.split("|")[which] + after + STORE


@pytest.mark.parametrize(("body", "complaint"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_caught_and_its_twin_passes(body, complaint):
    run(version(body, 0))
    with pytest.raises(Fault, match=complaint):
        run(version(body, 1))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"grid": (2, 1, 1)}, "two programs"),
        ({"grid": (1, 65536, 1)}, "CUDA rejects"),
        ({"threads": 32}, "compiled for"),
        ({"arguments": (0,)}, "does not fit"),
        ({"arguments": (0, np.int32(1))}, "does not fit"),
    ],
    ids=str,
)
def test_a_wrong_launch_is_caught(changes, complaint):
    with pytest.raises(Fault, match=complaint):
        run(STORE, **changes)


@pytest.mark.parametrize(
    "statement",
    [
        "tcgen05.fence::after_thread_sync",
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%r0}, {%r1}, {%r2}, {%r0}",
        "wgmma.mma_async.sync.aligned.m64n8k16.f16.f16.f16 {%r0, %r1}, %in, %out, 1, 1, 1, 0, 0",
        "add.cc.s32 %r0, %r0, 1",
        "add.sat.s32 %r0, %r0, 1",
        "fma.rn.relu.f16 %r0, %r0, %r0, %r0",
        "cvt.rn.relu.f16.f32 %r0, %r0",
        "cvt.sat.u8.s32 %r0, %r0",
        "ld.volatile.global.b32 %r0, [%in]",
        "shfl.sync.up.b32 %r0, %r0, 1, 0, -1",
        "bar.sync 1, 32",
        "mov.u32 %r0, %smid",
    ],
)
def test_what_is_unknown_fails_even_if_it_is_not_reached(statement):
    with pytest.raises(NotImplementedError, match="teach the simulator"):
        run(f"{STORE} ret; {statement};")


def test_threads_part_and_join():
    """The odd threads' path lies after the shuffle where they must join the others, and it loops."""
    body = f"""
        @%odd bra ODD; add.s32 %r0, %r0, 1000;
        JOIN: shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1; {STORE} ret;
        ODD: sub.s32 %r0, %r0, 7; setp.ge.s32 %p0, %r0, 7; @%p0 bra ODD; bra.uni JOIN;
    """
    np.testing.assert_array_equal(run(body), np.where(LANE % 2, INPUT % 7, INPUT + 1000)[LANE ^ 1])


@pytest.mark.parametrize("transposed", [False, True])
def test_matrices_move_as_the_manual_draws_them(transposed):
    """Lane i holds elements 2i and 2i + 1 of a matrix, whose row r is at the address that lane r gives."""
    shape = f"sync.aligned.m8n8.x1{'.trans' * transposed}.shared.b16"
    rows = "and.b32 %r1, %mine, 128; mad.lo.s32 %r1, %laneid, 16, %r1;"
    loaded = run(f"{rows} {PUT} ldmatrix.{shape} {{%r0}}, [%r1]; {STORE}")
    stored = run(f"{rows} stmatrix.{shape} [%r1], {{%r0}}; {BARRIER} ld.shared.b32 %r0, [%mine]; {STORE}")
    matrices = INPUT.view(np.uint16).reshape(2, 8, 8)
    for result in (loaded, stored):
        np.testing.assert_array_equal(
            result.view(np.uint16), (matrices.swapaxes(1, 2) if transposed else matrices).flat
        )
