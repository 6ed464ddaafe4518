"""A distributed script can't tell that it is being watched."""

import pytest

pytestmark = pytest.mark.torch

SCRIPT = """
    import copy, traceback
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    torch.manual_seed(0)
    graphs, layers = [], nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    compiled = lambda f, **options: torch.compile(
        f, backend=lambda graph, _: graphs.append(graph) or graph.forward, **options
    )
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    split = parallel.parallelize_module(copy.deepcopy(layers), init_device_mesh("cpu", (2,)), plan)
    whole = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD([*whole.parameters(), *split.parameters()], foreach=False)
    batches = iter(torch.utils.data.DataLoader(torch.randn(8, 4)))

    @compiled
    def step():
        batch = next(batches)
        whole(batch + RANK).sum().backward()
        dist.all_reduce(total := batch.sin(), async_op=True).wait()
        return total

    settle = compiled(lambda result: result.cos().sum(), fullgraph=True)
    for _ in range(6):
        settle(split(step())).backward(), optimizer.step()

    class Group(dist.ProcessGroup):
        pass

    class Unhashable(dist.Work):
        __hash__ = None

    errors = []
    for fail in (
        lambda: [next(batches) for _ in range(9)],
        lambda: Group(0, 1).allreduce([one]),
        lambda: Unhashable().wait(datetime.timedelta(milliseconds=1)),
    ):
        try:
            fail()
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            errors += [type(error).__name__, *(frame.name for frame in frames)]
    counters = torch._dynamo.utils.counters
    cues.tell(
        weights=[layers[0].weight.tolist(), split[0].weight.to_local().tolist()],
        compiled=[len(graphs), sum(counters["graph_break"].values())],
        errors=errors,
        is_wrapped=hasattr(dist.Work.wait, "__wrapped__"),
        threads=threading.active_count(),
    )
    dist.barrier(), dist.destroy_process_group()
"""


@pytest.mark.faults
def test_results_compilations_errors_and_output_are_the_same(lab, launch):
    watched = launch("watched", SCRIPT)
    plain = launch("plain", SCRIPT, "--no-monitor")
    ours, theirs = watched.exits(0).facts, plain.exits(0).facts
    assert [told.pop("is_wrapped") for told in ours + theirs] == [True, True, False, False]
    assert ours == theirs
    assert len(watched.err.splitlines()) == len(plain.err.splitlines())
