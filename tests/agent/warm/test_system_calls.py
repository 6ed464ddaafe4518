import re
from pathlib import Path

import pytest

from meshcoord_agent.warm.system_calls import NUMBERS


def test_the_numbers_are_the_kernels():
    if not (header := Path("/usr/include/x86_64-linux-gnu/asm/unistd_64.h")).exists():
        pytest.skip("needs the kernel's headers")
    found = re.findall(r"#define __NR_(\w+)\s+(\d+)", header.read_text())
    assert len(NUMBERS) > 70
    assert NUMBERS.items() - {(name, int(number)) for name, number in found} == set()
