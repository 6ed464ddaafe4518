"""Workers' output and input."""

import contextlib
import fcntl
import os
import random
import subprocess
import termios

import pytest

from tests.support.harness import is_alive, wait_until


def test_long_lines_written_in_pieces_stay_whole_and_in_order(lab):
    script = lab.script("""
        import os
        rank = os.environ["RANK"]
        for number in range(200):
            print(number, rank * (200_000 if number % 50 == 0 else 100), "end")
    """)
    lines = lab.meshrun("--nproc-per-node", 4, script).exits(0).out.splitlines()
    for rank in "0123":
        expected = [f"{n} {rank * (200_000 if n % 50 == 0 else 100)} end" for n in range(200)]
        assert [line for line in lines if line.endswith(f"{rank} end")] == expected
    assert len(lines) == 800


def test_any_bytes_arrive_unchanged_even_from_a_worker_that_is_killed(lab):
    data = random.Random(0).randbytes(3_000_000)
    (lab.folder / "data").write_bytes(data)
    script = lab.script("""
        import os, shutil
        with open("data", "rb") as data, open(1, "wb", closefd=False) as out:
            shutil.copyfileobj(data, out)
        os.kill(os.getpid(), 9)
    """)
    assert lab.meshrun(script).exits(137).raw == data


def test_a_progress_bar_shows_before_its_line_ends(lab):
    script = lab.script("""
        import sys, cues
        for percent in (10, 90):
            sys.stderr.write(f"\\r{percent}%")
            cues.wait(f"saw-{percent}")
    """)
    agent = lab.meshrun(script)
    for percent in (10, 90):
        agent.wait_for(f"{percent}%")
        lab.cue(f"saw-{percent}")
    agent.exits(0)


def test_stdout_and_stderr_keep_their_order_in_one_file(lab):
    script = lab.script("import os\nfor n in range(500): os.write(1 + n % 2, b'%d\\n' % n)")
    lines = lab.meshrun(script, stderr=subprocess.STDOUT).exits(0).out.splitlines()
    assert lines[1:] == [str(number) for number in range(500)]


def test_a_reader_that_stalls_or_leaves_does_not_stop_supervision(lab):
    script = lab.script("""
        import os, cues
        if os.environ["RANK"] == "0":
            print(os.getpid(), file=open("pid", "w"), flush=True)
            for _ in range(10_000):
                print("x" * 10_000)
        cues.wait("fail")
        raise SystemExit(5)
    """)
    agent = lab.meshrun("--nproc-per-node", 2, script, stdout=subprocess.PIPE)
    agent.popen.stdout.read(1)
    lab.cue("fail")
    wait_until(lambda: not is_alive(int((lab.folder / "pid").read_text())))
    agent.popen.stdout.close()
    agent.exits(5)


def test_stdin_reaches_the_worker(lab):
    lab.write("input", "a\nb\n")
    with (lab.folder / "input").open() as stdin:
        agent = lab.meshrun(lab.script("import sys; print(list(sys.stdin))"), stdin=stdin)
    assert agent.exits(0).out == "['a\\n', 'b\\n']\n"


@pytest.mark.parametrize("start", ["--preload=json", "--no-warm"])
def test_breakpoint_works_on_a_terminal(lab, start):
    script = lab.script("import sys\nx = 21\nbreakpoint()\nprint('tty', sys.stdout.isatty())")
    keyboard, terminal = os.openpty()
    os.set_blocking(keyboard, False)
    screen = bytearray()

    def shows(text):
        with contextlib.suppress(BlockingIOError):
            screen.extend(os.read(keyboard, 4096))
        return text in screen

    agent = lab.meshrun(
        start,
        script,
        **dict.fromkeys(["stdin", "stdout", "stderr"], terminal),
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    for awaited, typed in ((b"(Pdb) ", b"p x * 2000\n"), (b"42000", b"c\n"), (b"tty True", b"")):
        wait_until(lambda: shows(awaited), awaited, screen.decode)  # noqa: B023
        os.write(keyboard, typed)
    agent.exits(0)
    os.close(keyboard)
    os.close(terminal)
