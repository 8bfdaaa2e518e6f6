"""Reading a scheduled program, what may move in it, its memory, and edits to it, on programs written by hand."""

import pytest

from fusednorm.kernels.hlo import packing, traffic
from fusednorm.kernels.hlo.editing import Editor, Rewrite
from fusednorm.kernels.hlo.liveness import Lives, Span, most_at_once
from fusednorm.kernels.hlo.ordering import Order
from fusednorm.kernels.hlo.program import Program
from fusednorm.kernels.hlo.steps import Steps
from tests.kernels.fuse.saved import parsed

pytestmark = pytest.mark.versions
ARRAY = 4 * 8 * 128
FUSIONS = "".join(
    f"negate{k} {{\n p{k} = f32[8,128] parameter(0)\n ROOT n{k} = f32[8,128] negate(p{k})\n}}\n" for k in range(3)
)
UPDATE = """
update {
  whole = f32[8,128] parameter(0)
  other = f32[8,128] parameter(1)
  row = f32[1,128] slice(other), slice={[0:1], [0:128]}
  zero = s32[] constant(0)
  ROOT updated = f32[8,128] dynamic-update-slice(whole, row, zero, zero)
}
"""
# `a` and `b` read x, whose first row `d` then replaces in place. `c` needs only `a`.
TEXT = f"""HloModule m, is_scheduled=true, input_output_alias={{ {{0}}: (0, {{}}, may-alias) }}
{FUSIONS}{UPDATE}
ENTRY main {{
  x = f32[8,128] parameter(0)
  a = f32[8,128] fusion(x), kind=kLoop, calls=negate0
  b = f32[8,128] fusion(x), kind=kLoop, calls=negate1
  d = f32[8,128] fusion(x, b), kind=kLoop, calls=update
  c = f32[8,128] fusion(a), kind=kLoop, calls=negate2
  ROOT results = (f32[8,128], f32[8,128]) tuple(d, c)
}}
"""


@pytest.fixture
def program():
    return parsed(TEXT)


def by_name(steps):
    return {node.message.name: step for node, step in steps.of_node.items()}


def test_types():
    text = "HloModule m\nENTRY main {\n p = (bf16[2,3,4]{0,2,1}, s4[6], token[]) parameter(0)\n"
    program = parsed(text + " ROOT y = bf16[2,3,4]{0,2,1} get-tuple-element(p), index=0\n}")
    (parameter,), result = program.entry.parameters, program.entry.root.type
    assert parameter.byte_sizes == [48, 3, 0]
    assert (result.dtype, result.order, result.strides) == ("bfloat16", (1, 2, 0), (1, 8, 2))


def test_an_update_shares_its_operands_memory(program):
    steps = by_name(Steps(program.entry, None))
    (x,), (updated,) = steps["a"].reads, steps["d"].writes
    assert updated.memory is x.memory and updated.home is x and steps["a"].writes[0].memory is not x.memory


def test_no_step_passes_a_write_to_what_it_reads(program):
    order = Order(all_steps := Steps(program.entry, None))
    steps = by_name(all_steps)
    assert steps["d"] in order.conflicts(steps["a"]) and steps["c"] not in order.conflicts(steps["b"])
    merged = object()
    for new in order.orders([steps["a"], steps["c"]], merged):
        assert new.index(merged) < new.index(steps["d"])
    assert order.places([steps["a"], steps["c"]]) and not order.can_read(steps["c"], steps["a"].reads[0])


def test_a_group_that_a_path_leaves_and_comes_back_to_has_no_place():
    chain = TEXT.replace("b = f32[8,128] fusion(x)", "b = f32[8,128] fusion(a)").replace(
        "fusion(a), kind=kLoop, calls=negate2", "fusion(b), kind=kLoop, calls=negate2"
    )
    order = Order(all_steps := Steps(parsed(chain).entry, None))
    steps = by_name(all_steps)
    assert order.places([steps["a"], steps["b"]]) and not order.places([steps["a"], steps["c"]])


def test_memory(program):
    lives = Lives(Order(Steps(program.entry, None)).steps)
    assert lives.peak() == 2 * ARRAY and packing.temporary_bytes(lives) == ARRAY
    assert most_at_once([Span(1, 0, 1), Span(2, 1, 2), Span(4, 3, 3)]) == 4


def test_an_update_counts_only_the_part_that_it_changes(program):
    moved = {launch.name: launch.bytes for launch in traffic.of_program(program).launches}
    assert moved == {"a": 2 * ARRAY, "b": 2 * ARRAY, "d": 2 * ARRAY // 8, "c": 2 * ARRAY}


def rewritten(program, names, stand_ins=()):
    editor, nodes = Editor(program), {node.message.name: node for node in program.entry.nodes.values()}
    rewrite = Rewrite(editor, program.entry)
    for name in names:
        rewrite.keep(nodes[name])
    for old, new in stand_ins:
        rewrite.stand_in(nodes[old], (), nodes[new].message.id)
    rewrite.finish({})
    return Program(editor.finish().SerializeToString())


def test_an_edit_reorders_launches_and_drops_what_nothing_calls(program):
    new = rewritten(program, "acd", stand_ins=["ba"])
    assert [node.message.name for node in new.entry.in_order] == ["x", "a", "c", "d", "results"]
    assert len(new.computations) == len(program.computations) - 1


def test_an_edit_that_runs_a_launch_before_its_operand_is_refused(program):
    with pytest.raises(AssertionError, match="before its operands"):
        rewritten(program, "cabd")
