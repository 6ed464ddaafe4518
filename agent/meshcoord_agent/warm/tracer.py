"""A child of a standby that sees each of its system calls, and kills it before one that may harm.

Only the kernel sees what compiled code does. Unlike seccomp, ptrace can be lifted afterwards.
"""

from __future__ import annotations

import ctypes
import marshal
import os
import signal
import socket
import struct
import time
from typing import Any, NoReturn

from meshcoord_agent.processes import channel, linux, messages
from meshcoord_agent.warm.files import Stamped
from meshcoord_agent.warm.system_calls import NUMBERS, Judge, Note, remove_all, tell_tracer

_SEIZE, _INTERRUPT, _SYSCALL, _DETACH, _GET_SYSCALL_INFO = 0x4206, 0x4207, 24, 17, 0x420E
_GET_REGISTERS, _SET_REGISTER = 12, 6
# Mark the stops at system calls, and kill the standby if its tracer dies.
_OPTIONS = 0x1 | 0x100000
_AT_SYSTEM_CALL = signal.SIGTRAP | 0x80
_ALL_CHILDREN = 0x40000000
_ENTRY = 1
# The kernel's ptrace_syscall_info: whether this is an entry, the call's number and its arguments.
_INFO = struct.Struct("B23x7Q")
# Of its user_regs_struct: a call's first argument, and the next instruction.
_REGISTERS = struct.Struct("112xQ8xQ80x")
# The kernel lends each process these, which tell the time with no system call. They get hardware
# breakpoints, whose addresses go in the first debug registers, and which the last switches on.
_CLOCKS = ("__vdso_clock_gettime", "__vdso_gettimeofday", "__vdso_time")
_DEBUG_REGISTERS, _ON = range(848, 912, 8), 0b10101
# The signals that a standby can get, and what they mean.
SIGNALS: dict[int, str] = {
    signal.SIGVTALRM: "it computes for a long time",
    signal.SIGTRAP: "it stops at a breakpoint",
    **dict.fromkeys((signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE), "it crashes"),
}

_ptrace = ctypes.CDLL(None, use_errno=True).ptrace
_ptrace.argtypes = (ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)


class Tracer:
    """The standby's handle on it. From when it is made, the standby's main thread is traced."""

    def __init__(self, agent: socket.socket, place: str) -> None:
        if os.uname().machine != "x86_64":
            raise OSError(0, f"we don't know the system calls of {os.uname().machine}")
        standby = os.getpid()
        self._answers, theirs = os.pipe()
        is_permitted, permit = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                os.read(is_permitted, 1)
                _trace(standby, agent, place, theirs)
            finally:
                os._exit(0)
        linux.permit_tracer(self._pid)
        os.write(permit, b"!")
        for fd in (theirs, is_permitted, permit):
            os.close(fd)
        if (error := os.read(self._answers, 1) or bytes([1])) != b"\0":
            self._end()
            raise OSError(error[0], os.strerror(error[0]))
        tell_tracer(Note.WATCH)

    def detach(self) -> dict[str, Stamped]:
        """Returns the stamps of the files that were read."""
        tell_tracer(Note.END)
        stamps: dict[str, Stamped] = marshal.loads(self._end())
        return stamps

    def _end(self) -> bytes:
        with open(self._answers, "rb") as answers:
            data = answers.read()
        linux.reap([self._pid])
        linux.permit_tracer(0)
        return data


def _trace(standby: int, agent: socket.socket, place: str, answers: int) -> None:
    linux.set_title(["meshcoord tracer"])
    info = ctypes.create_string_buffer(_INFO.size)
    try:
        _call(_SEIZE, standby, 0, _OPTIONS)
        _call(_INTERRUPT, standby)
        os.waitpid(standby, _ALL_CHILDREN)
        _call(_GET_SYSCALL_INFO, standby, _INFO.size, info)  # Linux has it from 5.3 on.
        lent = ctypes.CDLL("linux-vdso.so.1")
        clocks = [ctypes.cast(lent[name], ctypes.c_void_p).value for name in _CLOCKS]
        for register, address in zip(_DEBUG_REGISTERS, clocks, strict=False):
            _call(_SET_REGISTER, standby, register, address)
        judge = Judge(standby, agent, place)
    except OSError as error:
        os.write(answers, bytes([error.errno or 1]))
        _call(_DETACH, standby)
        return
    os.write(answers, b"\0")

    def refuse(why: str) -> NoReturn:
        remove_all(judge.own)
        channel.send(agent, messages.Refused(f"{judge.running}: {why}"[:1000], judge.place))
        os._exit(0)

    signum = breakpoints = 0
    while not judge.has_ended:
        if (wanted := 0 if judge.is_known else _ON) != breakpoints:
            _call(_SET_REGISTER, standby, _DEBUG_REGISTERS[-1], breakpoints := wanted)
        _ptrace(_SYSCALL, standby, None, signum)
        _, status = os.waitpid(standby, _ALL_CHILDREN)
        if not os.WIFSTOPPED(status):
            remove_all(judge.own)
            return
        signum = 0 if status >> 16 else os.WSTOPSIG(status)
        if signum == _AT_SYSTEM_CALL:
            signum = 0
            _call(_GET_SYSCALL_INFO, standby, _INFO.size, info)
            kind, number, *arguments = _INFO.unpack(info)
            if kind == _ENTRY and (why := judge.objection(number, arguments)):
                refuse(why)
        elif signum == signal.SIGTRAP and (clock := _clock_being_read(standby, clocks)) is not None:
            signum = 0
            if why := judge.objection(NUMBERS["clock_gettime"], [clock]):
                refuse(why)
        elif signum in SIGNALS:
            refuse(SIGNALS[signum])
    _call(_SET_REGISTER, standby, _DEBUG_REGISTERS[-1], 0)  # They would outlast the tracing.
    _call(_DETACH, standby)
    with open(answers, "wb") as file:
        marshal.dump(judge.files.stamps, file)


def _clock_being_read(standby: int, clocks: list[int | None]) -> int | None:
    registers = ctypes.create_string_buffer(_REGISTERS.size)
    _call(_GET_REGISTERS, standby, 0, registers)
    argument, instruction = _REGISTERS.unpack(registers)
    if instruction not in clocks:
        return None
    return int(argument) if instruction == clocks[0] else time.CLOCK_REALTIME


def _call(request: int, pid: int, address: int = 0, data: Any = None) -> None:
    if _ptrace(request, pid, address, data) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
