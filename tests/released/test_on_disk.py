"""The snapshots on disk and the record of a run that a release has left, against today's code."""

import shutil
from pathlib import Path, PurePosixPath

import pytest

import meshcoord
from meshcoord_common import run_records
from meshcoord_coordinator.cli.records import RecordedRun

HERE = Path(__file__).parent
WEIGHT = [[2 * row - 0.5, 2 * row + 0.5] for row in range(6)]


def values(folder):
    state = meshcoord.load_snapshot(folder).state
    return {name: getattr(value, "tolist", lambda v=value: v)() for name, value in state.items()}


def test_format_1_loads_whole_under_readable_names():
    found = values(HERE / "snapshots-1")
    assert meshcoord.load_snapshot(HERE / "snapshots-1").step == 7
    assert {name: found[name] for name in found if "param_groups" not in name} == {
        "model.weight": WEIGHT,
        "model.bias": [-0.5] * 6,
        "optimizer.state.model.weight.momentum_buffer": [[1, 1]] * 6,
        "optimizer.state.model.bias.momentum_buffer": [1] * 6,
        "average": [1.5] * 3,
        **{f"seen@rank{rank}": rank for rank in range(4)},
        "notes.best": 0.25,
        "notes.path": PurePosixPath("a/b"),
        "notes.raw": b"\x00\xff",
        "notes.sizes": [1, 2],
    }


def test_its_files_are_what_the_safetensors_library_reads():
    from safetensors.torch import load_file

    files = [load_file(file) for file in HERE.glob("snapshots-1/*/*.safetensors")]
    assert [each["model.weight[2:4,0:2]"].tolist() for each in files if "seen@rank1" in each] == [
        WEIGHT[2:4]
    ]
    assert [each["average"].tolist() for each in files if "average" in each] == [[1.5] * 3]


def test_no_changed_byte_or_missing_file_gives_a_wrong_value(tmp_path):
    folder = shutil.copytree(HERE / "snapshots-1", tmp_path / "kept")
    expected, noticed = values(folder), set()

    def is_noticed():
        try:
            assert values(folder) == expected
        except meshcoord.Error as error:
            return file.name in str(error)
        return False

    for file in (files := sorted(folder.glob("step-*/*"))):
        sound = file.read_bytes()
        tensors = range(len(sound))[8 + int.from_bytes(sound[:8], "little") :]
        for at in {*range(0, len(sound), len(sound) // 12), *tensors[:64:8]}:
            file.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
            noticed |= {file} if is_noticed() else set()
        file.write_bytes(sound[:100])
        assert is_noticed()
        file.unlink()
        assert is_noticed()
        file.write_bytes(sound)
    assert noticed == set(files)


def test_a_folder_with_no_snapshot_is_not_found(tmp_path):
    for folder in (tmp_path, tmp_path / "none"):
        with pytest.raises(meshcoord.NotFound):
            meshcoord.load_snapshot(folder)


@pytest.mark.faults
def test_a_run_resumes_from_format_1(lab):
    shutil.copytree(HERE / "snapshots-1", lab.folder / "kept")
    script = lab.script((HERE / "snapshots-1.py").read_text())
    agent = lab.meshrun("--nproc-per-node", 2, "--snapshot-dir", "kept", script).exits(0)
    assert agent.out.count("restored 7 [9.5, 10.5] 1.0 [1.5, 1.5, 1.5] {'best': 0.25, ") == 2


def test_a_record_of_format_1_answers():
    run = RecordedRun(file := HERE / "record-1.json", run_records.read(file))
    status = run.status("gpt")
    assert (status["phase"], status["snapshot"]["disk"]["step"]) == ("failed", 7)
    assert [rank["host"] for rank in status["ranks"]] == ["node1", "node1", "node2", "node2"]
    assert "exited with code 1" in run.why("gpt", generation=0)["message"]
    assert [event["kind"] for event in run.events("gpt")][-3:] == ["failure", "saved", "failed"]
