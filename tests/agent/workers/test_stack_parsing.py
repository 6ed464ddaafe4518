import asyncio
import threading

import pytest
from hypothesis import given

import meshcoord._agent_link
import meshcoord._runtimes.torch
import meshcoord._stepping
from meshcoord_agent.warm import worker
from meshcoord_agent.workers import disk, stack_parsing
from meshcoord_agent.workers.stack_parsing import Signs
from meshcoord_protocol import codec
from meshcoord_protocol.failure import Activity, Frame
from tests.support.fuzzing import made_of


@given(made_of("f", "\\x00", "\\ud800", "\\U00110000", '"', "\n"), made_of("1"))
def test_any_stack_dump_is_read(name, line):
    frames = stack_parsing.read_frames(f'  File "{name}", line {line} in {name}\n')
    for frame in asyncio.run(stack_parsing.with_sources(frames)):
        assert codec.from_bytes(type(frame), codec.to_bytes(frame)).file.isprintable()


def test_our_own_files_are_recognized_where_they_are_today():
    def dump(*modules):
        return "".join(f'  File "{module.__file__}", line 1 in f\n' for module in modules)

    for module in (meshcoord._agent_link, meshcoord._stepping, meshcoord._runtimes.torch):
        frames = stack_parsing.read_frames(dump(module, worker))
        assert [frame.file for frame in frames] == [module.__file__]
        assert stack_parsing.classify(frames, "running", "") is Activity.WAITING


BEHIND = Signs(device_is_behind=True)


@pytest.mark.parametrize(
    ("file", "source", "kernel", "signs", "activity"),
    [
        ("t.py", "float(loss)", ("running", "0"), BEHIND, "waiting"),
        ("t.py", "x.to(device)", ("sleeping", "futex_wait"), BEHIND, "waiting"),
        ("t.py", "float(loss)", ("running", "0"), Signs(), "busy"),
        ("t.py", "n += 1", ("running", "0"), BEHIND._replace(is_still=False), "busy"),
        ("t.py", "time.sleep(9)", ("sleeping", "hrtimer_nanosleep"), BEHIND, "busy"),
        ("/lib/python3.11/threading.py", "", ("sleeping", "futex_wait"), BEHIND, "blocked"),
        # Its own kernel is slow.
        ("t.py", "loss.item()", ("running", "0"), Signs(has_unfinished=False), "blocked"),
        ("/lib/python3.11/logging/__init__.py", "", ("running", "0"), BEHIND, "waiting"),
        # A long backward pass on the CPU, beside an asynchronous collective.
        ("/torch/autograd/graph.py", "", ("running", "0"), Signs(has_unfinished=True), "busy"),
        ("/torch/distributed/checkpoint/filesystem.py", "", ("running", "0"), Signs(), "busy"),
    ],
)
def test_a_rank_waits_wherever_its_device_holds_it(file, source, kernel, signs, activity):
    frames = (Frame(file, 1, "f", source),)
    assert stack_parsing.classify(frames, *kernel, signs) is Activity(activity)


def test_a_disk_that_is_full_or_hangs_holds_up_nothing():
    mended = threading.Event()
    for access in (mended.wait, lambda: open("/dev/full", "wb", 0).write(b"x")):  # noqa: SIM115
        assert asyncio.run(disk.unless_disk_fails(access)) is None
    mended.set()
