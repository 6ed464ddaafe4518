from hypothesis import given

from meshcoord_agent.workers import stack_parsing
from meshcoord_protocol import codec
from tests.support.fuzzing import made_of


@given(made_of("f", "\\x00", "\\ud800", "\\U00110000", '"', "\n"), made_of("1"))
def test_any_stack_dump_is_read(name, line):
    for frame in stack_parsing.read_frames(f'  File "{name}", line {line} in {name}\n'):
        assert codec.from_bytes(type(frame), codec.to_bytes(frame)).file.isprintable()
