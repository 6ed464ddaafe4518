"""Nothing of ours calls CUDA while a graph is captured. `tests/gpu` captures real ones."""

import threading
from types import SimpleNamespace

import pytest

from meshcoord._snapshots.mappings import Mapping, Mappings
from meshcoord_hooks.torch import captures
from meshcoord_protocol.snapshots import Reserved


@pytest.mark.torch
def test_each_kind_of_graph_is_followed_and_holds_a_profile_back(lab):
    script = """
        import contextlib, types, cues, torch
        from meshcoord_hooks.torch import captures, profiles

        class Graph:
            def capture_begin(self): ...
            def capture_end(self): ...

        prepared, graph = [], Graph()
        captures.preparations.append(lambda: prepared.append(1))
        kinds = [torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", torch.cuda.CUDAGraph)]
        for kind in kinds:
            with contextlib.suppress(AttributeError, TypeError):
                kind.capture_begin(graph)
        cues.tell(prepared=len(prepared), left=len(captures.under_way))

        captures.follow(types.SimpleNamespace(cuda=types.SimpleNamespace(CUDAGraph=Graph)))
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        profiles.ask(1, "trace.json", lambda _: None)
        for before in (graph.capture_begin, graph.capture_end) * 2:
            before(), optimizer.step()
            cues.tell(is_profiled=torch.autograd._profiler_enabled())
    """
    failed, *steps = lab.meshrun(lab.script(script)).exits(0).facts
    assert (failed["prepared"], failed["left"]) == (2, 0)
    assert [each["is_profiled"] for each in steps] == [False, True, True, False]


def test_a_buffer_is_unpinned_only_after_the_capture(monkeypatch):
    mappings = Mappings(SimpleNamespace(ask=lambda _: Reserved(0, ())), print)
    mappings._mapped[1], unpinned = Mapping(memoryview(b"")), threading.Event()
    during = []
    monkeypatch.setattr(captures, "under_way", {"a graph"})
    monkeypatch.setattr("time.sleep", lambda _: captures.under_way.clear())
    with mappings.writing(1) as buffer:
        buffer.unpin = lambda: (during.extend(captures.under_way), unpinned.set())
    assert (unpinned.wait(30), during) == (True, [])
