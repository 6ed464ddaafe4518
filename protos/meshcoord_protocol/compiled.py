"""The values of compiled.proto, which documents their fields."""

from __future__ import annotations

from dataclasses import dataclass, field

# The cache that is in the agent's memory.
EXECUTABLES = "executables"
MOST_FILE_BYTES = 2**29


@dataclass(frozen=True)
class CompiledFile:
    cache: str
    path: str
    data: bytes = field(default=b"", repr=False)
    modified: int = 0
    is_executable: bool = False
    signature: bytes = b""


@dataclass(frozen=True)
class ListCompiled:
    pass


@dataclass(frozen=True)
class GetCompiled:
    cache: str
    path: str


@dataclass(frozen=True)
class CompiledFiles:
    files: tuple[CompiledFile, ...] = ()


CompileRequest = CompiledFile | ListCompiled | GetCompiled
