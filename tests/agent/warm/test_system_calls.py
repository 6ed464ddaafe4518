import re
from pathlib import Path

import pytest

from meshcoord_agent.warm.system_calls import numbers

HEADERS = {"x86_64": "x86_64-linux-gnu/asm/unistd_64.h", "aarch64": "asm-generic/unistd.h"}


@pytest.mark.parametrize("machine", HEADERS)
def test_the_numbers_are_the_kernels(machine):
    if not (header := Path("/usr/include", HEADERS[machine])).exists():
        pytest.skip("needs the kernel's headers")
    found = re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", header.read_text())
    kernels = {(int(number), re.sub("^fstatat", "newfstatat", name)) for name, number in found}
    assert len(numbers(machine)) > 70
    assert numbers(machine).items() - kernels == set()
