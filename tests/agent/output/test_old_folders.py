import os
import tempfile

from meshcoord_agent.output.log_files import LogFiles, LogFlags
from meshcoord_agent.output.old_folders import make_in_place_of_oldest


def test_only_the_newest_folders_stay_and_those_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in ("other-0", *(f"ours-{number}" for number in range(20))):
        (tmp_path / name).mkdir()
        os.utime(tmp_path / name, (0, int(name.partition("-")[2])))
    made = make_in_place_of_oldest("ours-", lambda folder: folder.name == "ours-3")
    kept = {"other-0", "ours-3", made.name, *(f"ours-{number}" for number in range(11, 20))}
    assert set(os.listdir(tmp_path)) == kept


def test_a_job_keeps_its_last_three_stalls(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    logs = LogFiles(LogFlags(None, None, None, None, None, None, "default"))
    *_, folder = [logs.for_stall(generation) for generation in (0, 2, 2, 3, 7, 8)]
    assert sorted(os.listdir(folder.parents[1])) == ["attempt_3", "attempt_7", "attempt_8"]
