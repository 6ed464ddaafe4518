"""Which of Trainer's checkpoints is resumed from, when a failure has cut one short."""

import json
import zipfile
from types import SimpleNamespace

import pytest

from meshcoord_hooks.torch import trainer_checkpoints


def save(folder):
    folder.mkdir()
    header = json.dumps({"__metadata__": {}, "w": {"data_offsets": [0, 64]}}).encode()
    (folder / "model.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + bytes(64)
    )
    for name in ("optimizer.pt", "rng_state_1.pth"):
        with zipfile.ZipFile(folder / name, "w") as archive:
            archive.writestr("data", bytes(500))
    (folder / "trainer_state.json").write_text('{"global_step": 1}')


def resumed(folder, asked):
    class Trainer:
        args = SimpleNamespace(output_dir=str(folder))
        callback_handler = SimpleNamespace(callbacks=[SimpleNamespace(meshcoord=None)])

        def train(self, resume_from_checkpoint=None):
            return resume_from_checkpoint

    trainer_checkpoints.wrap(SimpleNamespace(Trainer=Trainer))
    return Trainer().train(resume_from_checkpoint=asked)


@pytest.mark.parametrize("left", [0, 5, -1])
@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "trainer_state.json"])
def test_the_newest_whole_one_is_taken_on_every_rank(tmp_path, name, left):
    for step in (9, 10, 20):
        save(tmp_path / f"checkpoint-{step}")
    assert resumed(tmp_path, True) is True
    file = tmp_path / "checkpoint-20" / name
    file.write_bytes(file.read_bytes()[:left])
    for asked in (str(file.parent), True, str(file.parent)):
        assert resumed(tmp_path, asked) == str(tmp_path / "checkpoint-10")
    [aside] = tmp_path.glob("incomplete-*")
    assert len(list(aside.iterdir())) == 4


def test_with_no_whole_one_training_starts_afresh(tmp_path):
    (tmp_path / "checkpoint-5").mkdir()
    assert [resumed(tmp_path, True) for _ in range(2)] == [None, None]


def test_a_ranks_generators_are_not_worth_the_whole_checkpoint(tmp_path):
    save(path := tmp_path / "checkpoint-5")
    (path / "rng_state_1.pth").write_bytes(b"PK")
    assert resumed(tmp_path, str(path)) == str(path)
    assert not (path / "rng_state_1.pth").exists()


def test_a_folder_from_elsewhere_is_left_alone(tmp_path):
    (other := tmp_path / "other/checkpoint-5").mkdir(parents=True)
    assert resumed(tmp_path, str(other)) == str(other)
    assert other.exists()
