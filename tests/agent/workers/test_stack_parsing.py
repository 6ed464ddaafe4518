from hypothesis import given

import meshcoord._agent_link
import meshcoord._runtimes.torch
import meshcoord._stepping
from meshcoord_agent.template import worker
from meshcoord_agent.workers import stack_parsing
from meshcoord_protocol import codec
from meshcoord_protocol.failure import Activity
from tests.support.fuzzing import made_of


@given(made_of("f", "\\x00", "\\ud800", "\\U00110000", '"', "\n"), made_of("1"))
def test_any_stack_dump_is_read(name, line):
    for frame in stack_parsing.read_frames(f'  File "{name}", line {line} in {name}\n'):
        assert codec.from_bytes(type(frame), codec.to_bytes(frame)).file.isprintable()


def test_our_own_files_are_recognized_where_they_are_today():
    def dump(*modules):
        return "".join(f'  File "{module.__file__}", line 1 in f\n' for module in modules)

    for module in (meshcoord._agent_link, meshcoord._stepping, meshcoord._runtimes.torch):
        frames = stack_parsing.read_frames(dump(module, worker))
        assert [frame.file for frame in frames] == [module.__file__]
        assert stack_parsing.classify(frames, "running", "") is Activity.WAITING
