"""The arithmetic share, on code that is short enough to count by hand."""

import pytest

from fusednorm.kernels.backends.machine_code import arithmetic, sass
from fusednorm.kernels.ir.device import B200, H100, Gpu

CODE = """
        /*0000*/                   MOV R1, RZ ;                  /* 0x0000000000000000 */
                                                                 /* 0x000fe20000000000 */
.L_x_0:
        /*0010*/                   LDG.E.128 R4, desc[UR4][R2] ; /* 0x0000000000000000 */
                                                                 /* 0x000fe20000000000 */
        /*0020*/                   MUFU.EX2 R4, R4 ;             /* 0x0000000000000000 */
                                                                 /* 0x000fe80000000000 */
   0:-:-:Y:12        /*0030*/      F2FP.BF16.F32.PACK_AB R4, R4, R5
        /*0040*/               @P0 BRA `(.L_x_0) ;               /* 0x0000000000000000 */
                                                                 /* 0x000fea0000000000 */
        /*0050*/                   EXIT ;                        /* 0x0000000000000000 */
                                                                 /* 0x000fea0000000000 */
"""
PATH = sass.usual_path(sass.instructions(CODE))


def test_the_loop_and_its_waits_are_read():
    assert [(each.opcode, each.wait) for each in PATH] == [("LDG", 1), ("MUFU", 4), ("F2FP", 12), ("BRA", 5)]


@pytest.mark.parametrize(
    ("code", "usual"),
    [
        ("A: LDG SHFL B: LDG FMUL >B STG >A", "LDG SHFL STG BRA"),  # A repeat in the loop over rows.
        ("A: LDG FADD >A SHFL B: FSEL C: LDG FMUL >C SHFL >B STG", "LDG FADD BRA"),  # A repeat of a whole loop.
        ("A: LDG FADD >A SHFL B: LDG FMUL STG >B", "LDG FADD BRA LDG FMUL STG BRA"),
    ],
)
def test_a_repeat_that_loads_again_is_not_on_the_usual_path(code, usual):
    def line(word):
        if word.endswith(":"):
            return f".L_{word}"
        return f"/*0000*/ BRA `(.L_{word[1:]}) ;" if word.startswith(">") else f"/*0000*/ {word} R0 ;"

    path = sass.usual_path(sass.instructions("\n".join(map(line, [*code.split(), "EXIT"]))))
    assert " ".join(each.opcode for each in path) == usual


def test_each_limit():
    shares = arithmetic.shares(PATH, bytes_per_thread=4, warps_per_sm=8, gpu=H100)
    slots = 44.6  # That an H100 has for 4 bytes.
    want = {"issue": 4, "special": 8, "integer": 2, "waits": 22 / 2, "float": 0, "shuffle": 0, "double": 0}
    assert shares == pytest.approx({limit: count / slots for limit, count in want.items()}, rel=0.01)
    assert 2 < arithmetic.shares(PATH, 4, 8, B200)["issue"] / shares["issue"] < 2.3


@pytest.mark.parametrize(
    ("gpu", "of_an_h100s"),
    [
        (Gpu("NVIDIA H200", 90, 132), 4.8 / 3.35),
        (Gpu("NVIDIA H200 MIG 1g.18gb", 90, 16), 4.8 / 3.35),
        (Gpu("NVIDIA GH200 480GB", 90, 132), 4.0 / 3.35),
        (Gpu("NVIDIA H800", 90, 132), 1),
        (Gpu("NVIDIA B300 SXM6 AC", 103, 148), 2.08),
        (Gpu("NVIDIA GeForce RTX 3080", 86, 68), 0.53),
        (Gpu("NVIDIA GB10", 121, 48), 0.34),
        (Gpu("A later generation", 140, 200), 2.16),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_every_gpu_has_a_share_by_its_own_bandwidth_or_its_nearest_relatives(gpu, of_an_h100s):
    own, h100 = (arithmetic.shares(PATH, 4, 8, each)["issue"] for each in (gpu, H100))
    assert own / h100 == pytest.approx(of_an_h100s, rel=0.02)
