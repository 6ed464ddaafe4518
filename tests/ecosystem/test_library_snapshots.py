"""`--snapshots` with unmodified Trainer, Lightning and torchtitan scripts."""

import json
import re
from random import Random

import pytest

import meshcoord
from tests.chaos.libraries import run
from tests.support.harness import ROOT

pytestmark = [pytest.mark.ecosystem, pytest.mark.timeout(400)]
OLDEST = ROOT / "build/oldest/site-packages"


def crashing(lab, case, crashes, flags=("--snapshot-every", 1), edit=("", "")):
    """Each crash is a kind of event and its step."""
    lab.write("crashes", json.dumps(crashes))
    script, *words = run.prepare(lab, case)
    source = (lab.folder / script).read_text()
    assert edit[0] in source
    lab.write(script, source.replace(*edit, 1))
    ranks = ("--nproc-per-node", run.ranks_of(case))
    agent = lab.meshrun(*ranks, "--max-restarts", len(crashes), *flags, script, *words)
    for life in range(1, len(crashes) + 1):
        agent.wait_for(f"generation {life}: mesh")
    return agent


def warnings(agent):
    return re.findall(r"meshcoord: warning: (.*)", agent.err)


def steps(*numbers):
    return [["step", number] for number in numbers]


# An epoch has 8 steps, so 8 is its last and 9 the next one's first.
CRASHES = {
    "trainer three-ranks accumulation workers": steps(4, 9),
    "trainer evaluation": [["evaluation", 8], ["step", 9], ["save", 16]],
    "trainer stream twice checkpoints": [["step", 7], ["end", 0], ["step", 110]],
    "lightning evaluation workers twice": [["evaluation", 8], ["step", 9], ["step", 103]],
    "lightning fsdp2 two-optimizers checkpoints": steps(3, 8),
    "torchtitan tp": [["step", 3], ["step", 6, "stop"], ["step", 9]],
}


LONG = ("trainer three-ranks", "trainer evaluation", "trainer stream", "lightning fsdp2")


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=pytest.mark.long if c.startswith(LONG) else ()) for c in CRASHES]
)
def test_a_crash_costs_one_step_and_changes_nothing(lab, case):
    """The last crash is one too many, so the same command is run again, and goes on from disk."""
    lab.write("crashes", json.dumps(CRASHES[case]))
    restarts = sum("stop" not in each for each in CRASHES[case]) - 1
    flags = ("--snapshot-every", 1, "--snapshot-dir", "kept", "--max-restarts", restarts)
    command = ("--nproc-per-node", run.ranks_of(case), *flags, *run.prepare(lab, case))
    first = lab.meshrun(*command)
    first.wait_for(f"generation {len(CRASHES[case]) - 1}: mesh")
    first.exits(137)
    model = "loop.model 0" if "torchtitan" in case else "loop.model.module"
    assert meshcoord.load_snapshot(lab.folder / "kept").state[model]
    second = lab.meshrun(*command).exits(0)
    assert run.repeated(lab) == [int(not {"end", "stop"} & {*each}) for each in CRASHES[case]]
    assert warnings(first) == warnings(second) == []
    assert run.history(lab) == run.undisturbed(case)


@pytest.mark.long
@pytest.mark.parametrize("case", ["trainer workers", "lightning stream"])
def test_the_oldest_releases(lab, case):
    assert OLDEST.exists(), "run `make build/oldest` first"
    lab.environment["PYTHONPATH"] += f":{OLDEST}"
    crashing(lab, case, steps(5, 12)).exits(0)
    assert run.repeated(lab) == [1, 1]
    assert run.history(lab) == run.undisturbed(case, lab.environment["PYTHONPATH"])


def test_a_drain_costs_no_step_and_a_shrink_goes_on(lab):
    job = run.Job(lab, "lightning shrink", nnodes="1:2")
    job.inject("drain", Random(0))
    job.finish()
    assert run.repeated(lab) == [0]
    assert re.search(r"Lightning goes on from batch \d+ of epoch", job.errors)
    assert len([each for each in run.events(lab) if each[1:3] == [0, "epoch"]]) == 3


def test_what_cannot_be_kept_turns_it_off_on_all_ranks_with_one_line(lab):
    step_end = "        for mean, each in zip("
    holds = "        self.rest = iter(range(9)) if story.RANK and state.global_step > 2 else None\n"
    agent = crashing(lab, "trainer", [], edit=(step_end, holds + step_end)).exits(0)
    [warning] = warnings(agent)
    assert "--snapshots is off, since training has put a range_iterator into Notes.rest" in warning
    assert run.steps(lab) == list(range(1, 25))


def test_a_loop_of_its_own_is_told_once_unless_it_takes_snapshots(lab):
    loop = "for _ in range(9): optimizer.step()"
    start = "import torch; optimizer = torch.optim.SGD([torch.ones(1)], lr=1)\n"
    [warning] = warnings(lab.meshrun("--snapshots", lab.script(start + loop)).exits(0))
    assert "session.restore(state)" in warning
    own = "import meshcoord; meshcoord.init(groups=False).restore({})\n"
    assert warnings(lab.meshrun("--snapshots", lab.script(start + own + loop)).exits(0)) == []


def test_a_lightning_checkpoint_that_is_a_folder_is_the_newest_once_saved_again(lab):
    script = """
        import os, lightning
        from lightning.pytorch.demos.boring_classes import BoringModel
        from meshcoord._loops.lightning_resuming import save_last

        class LikeDeepSpeed(lightning.pytorch.plugins.TorchCheckpointIO):
            def save_checkpoint(self, checkpoint, path, storage_options=None):
                super().save_checkpoint(checkpoint, f"{path}/checkpoint/states.pt")

        callback = lightning.pytorch.callbacks.ModelCheckpoint("out", save_last=True)
        trainer = lightning.Trainer(max_steps=1, plugins=LikeDeepSpeed(), callbacks=callback)
        trainer.fit(BoringModel())
        os.utime("out/last.ckpt", (0, 0))
        save_last(trainer)
        assert os.path.getmtime("out/last.ckpt") > 0
    """
    lab.python(lab.script(script)).exits(0)


@pytest.mark.long
def test_a_lightning_stop_on_an_epochs_last_batch_keeps_its_validation_and_the_best(lab):
    """With the callback alone. A stop comes one step after its signal."""
    source = '    devices = int(os.environ["LOCAL_WORLD_SIZE"])\n'
    linked = """    import meshcoord
    callbacks[-1].save_last, WORDS = "link", {*WORDS, "checkpoints"}
    callbacks.append(meshcoord.lightning_callback())
"""
    stops = [["step", step, "stop"] for step in (7, 15, 18)]
    crashing(lab, "lightning evaluation", stops, flags=(), edit=(source, linked + source)).exits(0)
    first = [each[2:] for each in run.events(lab) if each[1] == 0]
    rates = {step: rate for kind, step, rate in first if kind == "step"}
    assert run.steps(lab) == list(range(1, 33))
    assert [step for kind, step, _ in first if kind == "evaluation"] == [8, 16, 24, 32]
    assert [rates[step] for step in (9, 17, 25)] == pytest.approx([1e-2, 1e-3, 1e-4])
    check = """
        import glob, torch
        for path in glob.glob("out-0/epoch*"):
            assert path.endswith(f"step={torch.load(path, weights_only=False)['global_step']}.ckpt")
        assert len(glob.glob("out-0/epoch*")) == 2 and len(glob.glob("out-0/last*")) == 1
    """
    lab.python(lab.write("check.py", check)).exits(0)


DIES_IN_SAVE = (
    "    mean = 0.0\n",
    """    mean = 0.0
    def _save_rng_state(self, folder):
        story.note("saving", self.state.global_step)
        torch.distributed.barrier()
        super()._save_rng_state(folder)
""",
)


def test_a_half_written_checkpoint_is_moved_aside(lab):
    agent = crashing(lab, "trainer checkpoints", [["saving", 12]], edit=DIES_IN_SAVE).exits(0)
    [aside] = lab.folder.glob("out-0/incomplete-*-checkpoint-12")
    assert (aside / "model.safetensors").exists()
    [warning] = warnings(agent)
    assert "checkpoint-12 is half-written" in warning
    assert run.repeated(lab) == [1]


@pytest.mark.long
def test_without_the_flag_the_verdict_names_a_half_written_checkpoint(lab):
    agent = crashing(lab, "trainer checkpoints", [["saving", 12]], (), DIES_IN_SAVE).exits(1)
    verdict = agent.err.partition("generation 1 failed")[2]
    assert "out-0/checkpoint-12 is half-written: trainer_state.json is missing" in verdict
    assert (lab.folder / "out-0/checkpoint-12").exists()


def test_the_demo_ends_with_the_same_weights(lab):
    demo = lab.python(ROOT / "examples/demo_trainer.py").exits(0)
    assert re.search(r"restored step \d+ from each host's own memory; (1|no) step lost", demo.err)
    assert "The weights are the same" in demo.out
