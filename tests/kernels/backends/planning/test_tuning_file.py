import dataclasses
import json
import os
import pathlib

import pytest

from fusednorm.bench.workloads import selection, shapes
from fusednorm.kernels import backends
from fusednorm.kernels.backends import choice
from fusednorm.kernels.backends.planning import atomic_file, tuning
from fusednorm.kernels.ir.device import A100, H100
from tests.processes import ROOT

CHOICE = tuning.Choice("pallas", {"triton": {"warps": 8}})


def call_of(operation="layer_norm", rows=64, width=256, kind="forward", gpu=H100, **changes):
    return shapes.calls(dataclasses.replace(selection.case_of(operation, rows, width), **changes), gpu)[kind]


def save_choice():
    call = call_of()
    tuning.save(H100, {tuning.key(call): CHOICE})
    return call


def test_saved_choices_apply_to_that_gpu_model_only():
    assert tuning.fingerprint(H100) == ""
    call = save_choice()
    assert (tuning.tuned_backend(call), tuning.tuned_plan("triton", call)) == ("pallas", {"warps": 8})
    assert tuning.tuned_plan("pallas", call) is None
    assert tuning.fingerprint(H100) != ""
    for other in (A100, dataclasses.replace(H100, sm_count=60)):
        assert tuning.tuned_backend(call_of(gpu=other)) is None


def test_saving_keeps_other_choices():
    first, second = save_choice(), call_of(width=512)
    before = tuning.fingerprint(H100)
    tuning.save(H100, {tuning.key(second): tuning.Choice("triton", {})})
    assert (tuning.tuned_backend(first), tuning.tuned_backend(second)) == ("pallas", "triton")
    assert tuning.fingerprint(H100) != before


@pytest.mark.parametrize("kind", ["forward", "backward"])
def test_key_ignores_the_rows(kind):
    assert len({tuning.key(call_of(rows=rows, kind=kind)) for rows in (1, 255, 2**20)}) == 1
    assert tuning.key(call_of(kind=kind, shape=(3, 5, 256))) == tuning.key(call_of(kind=kind))


def test_key_tells_apart_what_needs_its_own_plan():
    changes = [{}, {"width": 512}, {"kind": "backward"}, {"dtype": "float16"}, {"out_dtype": "float32"}]
    changes += [{"param_dtype": "float16"}, {"promote_stats": False}, {"use_fast_variance": False}]
    changes += [{"operation": name} for name in selection.NORMS[1:]]
    assert len({tuning.key(call_of(**change)) for change in changes}) == len(changes)


def test_a_shard_that_widens_its_gradients_has_the_same_key():
    call = call_of(kind="backward", param_dtype="bfloat16")
    wide = tuple(t._replace(dtype=call.spec.compute_dtype) if t.name != "dx" else t for t in call.results)
    assert wide != call.results
    assert tuning.key(dataclasses.replace(call, results=wide)) == tuning.key(call)


def test_calls_with_one_key_have_the_same_candidates():
    candidates = {}
    for rows in (2, 16, 24, 150**2, 383**2, 8192, 16384, 589824):
        call = call_of(kind="backward", operation="layer_norm_axis0", rows=rows, width=128)
        plans = backends.candidate_plans("triton", call)
        assert candidates.setdefault(tuning.key(call), plans) == plans
    assert len(candidates) < 8


def test_a_trial_ends_with_its_block():
    call = save_choice()
    saved = tuning.fingerprint(H100)
    with pytest.raises(ZeroDivisionError), tuning.trying(call, "triton", {"warps": 2}):
        assert (tuning.tuned_backend(call), tuning.tuned_plan("triton", call)) == ("triton", {"warps": 2})
        assert tuning.tuned_plan("triton", call_of(width=512)) is None
        assert tuning.fingerprint(H100) != saved
        raise ZeroDivisionError
    assert (tuning.tuned_plan("triton", call), tuning.fingerprint(H100)) == ({"warps": 8}, saved)


@pytest.fixture(autouse=True)
def tuning_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDNORM_TUNING_DIR", str(tmp_path / "tuning"))
    return tmp_path / "tuning"


@pytest.mark.filterwarnings("error")
def test_a_file_from_another_release_keeps_its_choices_through_a_save():
    call, file = save_choice(), tuning.path(H100)
    file.write_bytes(edited(code="0")(file.read_bytes()))
    tuning.save(H100, {"another": CHOICE})
    assert tuning.tuned_backend(call) == "pallas" and list(file.parent.iterdir()) == [file]


def test_the_digest_covers_all_of_the_kernels_source(monkeypatch):
    read = []
    monkeypatch.setattr(pathlib.Path, "read_bytes", lambda file: read.append(file.resolve()) or b"")
    tuning.code_version.__wrapped__()
    assert set(read) == set((ROOT / "kernels").rglob("*.py"))


def edited(**fields):
    return lambda text: json.dumps(json.loads(text) | fields).encode()


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text[:80], "damaged"),
        (lambda text: b"", "damaged"),
        (lambda text: b"\x80\xff\x00abc", "damaged"),
        (lambda text: b"[" * 100_000, "damaged"),
        (lambda text: b"[]", "not a tuning file"),
        (edited(format="fusednorm-results"), "not a tuning file"),
        (edited(version=2), "format version 2"),
        (edited(gpu=dataclasses.asdict(A100)), "it is for .*A100"),
        (edited(choices=[]), "damaged"),
    ],
)
def test_an_unusable_file_warns_once_and_is_set_aside_by_the_next_save(edit, cause):
    call, file = save_choice(), tuning.path(H100)
    contents = edit(file.read_bytes())
    file.write_bytes(contents)
    with pytest.warns(RuntimeWarning, match=f"built-in plans.*{cause}.*fusednorm-bench tune") as caught:
        assert (tuning.tuned_backend(call), tuning.tuned_plan("triton", call)) == (None, None)
    assert len(caught) == 1
    assert tuning.tuned_backend(save_choice()) == "pallas"
    assert file.with_suffix(".json.old").read_bytes() == contents


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"backend": 1, "plans": {}}, "damaged"),
        ({"backend": "Pallas", "plans": {}}, "triton, pallas and xla, not 'Pallas'"),
        ({"backend": None, "plans": {"tritn": {}}}, "triton, pallas and xla, not 'tritn'"),
    ],
)
def test_a_bad_choice_warns_and_costs_no_other(entry, cause):
    call, file = save_choice(), tuning.path(H100)
    file.write_bytes(edited(choices={"bad": entry, tuning.key(call): CHOICE._asdict()})(file.read_bytes()))
    with pytest.warns(RuntimeWarning, match=f"ignoring the choice for 'bad'.*{cause}") as caught:
        assert (tuning.tuned_backend(call), list(tuning.stored(H100))) == ("pallas", [tuning.key(call)])
    assert len(caught) == 1


def test_a_back_end_loses_its_first_place_with_its_plan():
    call = call_of()
    for plan, first in ((backends.candidate_plans("pallas", call)[1], "pallas"), ({"threads_per_row": "7"}, "triton")):
        with tuning.trying(call, "pallas", plan):
            assert next(choice.in_turn(call))[0] == first


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_on_windows_still_works(encoding):
    call, file = save_choice(), tuning.path(H100)
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert tuning.tuned_backend(call) == "pallas"


def test_an_interrupted_save_leaves_the_old_file(monkeypatch, tuning_folder):
    save_choice()
    before = tuning.path(H100).read_bytes()

    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tuning.save(H100, {"another": CHOICE})
    assert [file.read_bytes() for file in tuning_folder.iterdir()] == [before]


def test_only_regular_files_are_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        atomic_file.write(tmp_path / "pipe", "")
    assert (tmp_path / "pipe").is_fifo()


def test_the_default_folder_is_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("FUSEDNORM_TUNING_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert tuning.path(H100) == tmp_path / "fusednorm" / "nvidia-h100-80gb-hbm3-132sm.json"
