"""A framework whose private names have moved runs the script as before, and the user is told."""

import re
import signal
from functools import partial

import pytest

from meshcoord_hooks import table
from tests.support.harness import ROOT, needs_jax

pytestmark = pytest.mark.torch


@pytest.fixture(autouse=True)
def moving(lab):
    lab.library("moving", (ROOT / "tests/hooks/moving.py").read_text())


@pytest.mark.faults
def test_each_of_torchs_names_in_turn(lab):
    cases = lab.python("-m", "moving", env={"GLOO_SOCKET_IFNAME": "lo"})
    for count in range(10, 51, 10):
        cases.wait_for_facts(count)
    facts = cases.exits(0).facts
    assert [(told["case"], told["error"]) for told in facts if "error" in told] == []
    usual = {told["rank"]: told for told in facts if told["case"] == "nothing"}
    assert [(told["result"][0], told["off"]) for told in usual.values()] == [
        ([3, 3, 3, 1], {}),
        ([3, 3, 3, 2], {}),
    ]
    for told in (each for each in facts if each["case"] != "nothing"):
        assert told["result"] == usual[told["rank"]]["result"], told
        name = told["case"].rpartition(".")[2]
        assert told["off"], told
        assert all(re.fullmatch(rf"torch \S+ has no \S*{name}\S*", w) for w in told["off"].values())


def after_import(lab, module, change):
    """Have every new Python change a module, before our hooks see it."""
    source = f"""
import importlib.machinery as machinery, sys
execute = machinery.SourceFileLoader.exec_module

def exec_module(loader, module):
    execute(loader, module)
    if module.__name__ == {module!r}:
        import moving
        {change}

machinery.SourceFileLoader.exec_module = exec_module
"""
    lab.library("sitecustomize", source)


@needs_jax
@pytest.mark.faults
@pytest.mark.parametrize(
    "name",
    [
        *(n for p in table.MONITORING + table.JAX_JOB if p.module == "jax" for n in p.needs),
        "_src.compiler._cache_write",
        "_src.xla_bridge.backends_are_initialized",
        "_src.xla_bridge._jax",
        "_src.distributed.global_state",
    ],
)
def test_each_of_jaxs_names_in_turn(lab, name):
    after_import(lab, "jax", f"moving.rename(module, {name!r})")
    script = lab.script("import jax; jax.distributed.initialize(); print(jax.jit(abs)(-2))")
    flags = ("--runtime", "jax", "--first-step-timeout", 60, "--no-python", "python")
    agent = lab.meshrun("--max-restarts", 1, *flags, script).exits(0)
    assert ("--first-step-timeout is off" in agent.err) is bool(
        re.search("post_hook|_default_backend", name)
    )
    assert agent.out == "2\n"
    assert re.search(rf"warning: .* is off: .*{name.rpartition('.')[2]}", agent.err)


def test_the_agent_says_it_once_and_the_status_shows_it(lab):
    name = "distributed.distributed_c10d._world.pg_backend_config"
    after_import(lab, "torch", f"moving.rename(module, {name!r})")
    script = lab.script("""
        import os, cues, torch.distributed as dist
        dist.init_process_group("gloo"), dist.destroy_process_group()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise SystemExit(1)
        cues.tell(), cues.wait("end")
    """)
    lab.serve()
    agent = lab.agent("a", "--no-warm", "--max-restarts", 1, script, nnodes=1)
    agent.wait_for_facts(1)
    lab.status(until=lambda status: len(status["features_off"]) == 2)
    shown = " ".join(lab.ask("status", "job").exits(0).out.split())
    feature = "destroying groups without blocking a failed script is off"
    assert re.search(rf"warning {feature} on a: torch \S+ has no ", shown)
    lab.cue("end")
    assert agent.exits(0).err.count(f"warning: {feature}: torch ") == 1


def test_a_private_function_may_take_one_more_argument(lab):
    """Our wrappers pass it on, and init() falls back to public calls."""
    edits = {
        r"_update_default_pg\((?!pg:|pg\) ->)": "_update_default_pg(0, ",
        r"def _update_default_pg\((0, )?": "def _update_default_pg(extra, ",
        r"(def )?_new_process_group_helper\(": r"\g<0>extra, ",
        r"\A": "extra = 0\n",
    }
    lab.library(
        "sitecustomize",
        f"""
        import importlib.machinery as machinery, re
        get_code = machinery.SourceFileLoader.get_code

        def edited(loader, name):
            if name != "torch.distributed.distributed_c10d":
                return get_code(loader, name)
            source = loader.get_source(name).replace("from __future__ import annotations", "")
            for pattern, replacement in {edits!r}.items():
                source = re.sub(pattern, replacement, source)
            return compile(source, loader.path, "exec")

        machinery.SourceFileLoader.get_code = edited
        """,
    )
    script = lab.script("""
        import meshcoord, torch.distributed as dist
        dist.init_process_group("gloo")
        print(meshcoord.init(split=False).group("dp").size())
        dist.destroy_process_group()
    """)
    agent = lab.meshrun("--no-warm", script).exits(0)
    assert agent.out.splitlines()[-1] == "1"
    [warning] = re.findall("warning: .*", agent.err)
    assert "or with fewer round trips is off: it met TypeError" in warning


def forgetful_handler(signum, frame):
    del signum, frame
    return 1 / 0


@pytest.mark.parametrize("handler", [forgetful_handler, partial(lambda *_: 1 / 0)])
def test_what_a_signals_handler_raises_inside_our_code_is_the_scripts(handler):
    from meshcoord_hooks import features

    feature, usual = features.Feature("sound"), signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(ZeroDivisionError), feature:
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert feature.is_on


def test_a_messages_peer_is_found_however_it_is_given(lab):
    script = lab.script("""
        import cues, torch, torch.distributed as dist
        from meshcoord_hooks.torch.phases import recorder
        dist.init_process_group("gloo")
        world, one = dist.group.WORLD, [torch.ones(1)]
        if dist.get_rank() == 0:
            world.send(tensors=one, tag=7, dstRank=1).wait()
        else:
            world.recv(one, tag=7, srcRank=0).wait()
        cues.tell(peers=[peer for _, peer, _ in recorder.messages])
    """)
    facts = lab.meshrun("--nproc-per-node", 2, script).exits(0).facts
    assert [told["peers"] for told in facts] == [[1], [0]]


def test_a_module_that_has_gone_is_not_awaited_for_ever(monkeypatch):
    import json

    from meshcoord_hooks import features
    from meshcoord_hooks.patches import Patch, Patcher

    monkeypatch.setattr(features, "off", {})
    applied, gone, sound = [], features.Feature("gone"), features.Feature("sound")
    Patcher().add(
        [
            Patch(gone, "json.renamed", applied.append),
            Patch(features.Feature("faulty"), "json", lambda _: 1 / 0),
            Patch(sound, "json", applied.append, "decoder.JSONDecoder"),
        ]
    )
    assert applied == [json]
    assert features.off.keys() == {"gone", "faulty"}
    assert features.off["gone"].endswith("has no json.renamed")


def test_a_feature_that_goes_off_takes_its_wrappers_and_its_parts_with_it(monkeypatch):
    from meshcoord_hooks import features

    monkeypatch.setattr(features, "off", {})
    library = type("Library", (), {"work": lambda _, n: 2 * n, "rest": lambda _: None})
    usual, part = dict(vars(library)), features.Feature("part")
    whole = features.Feature("whole", part)
    part.wrap(library, "rest", print)
    whole.wrap(library, "work", lambda _, n: 1 / n and None)
    assert [library().work(n) for n in (1, 0, 3)] == [2, 0, 6]
    assert (dict(vars(library)), list(features.off), part.is_on) == (usual, ["whole"], False)
