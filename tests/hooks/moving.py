"""Renames one of a library's private names in a running process, as a new release of it might.

Run as a script, it does that for each of torch's names that we need, and trains on two ranks.
"""

import functools
import gc
import json
import os
import sys
import traceback
import types


def rename(root, path):
    """The library's own code then uses the new name, and only ours the old."""
    *owners, old = path.split(".")
    owner, new = functools.reduce(getattr, owners, root), f"{old}_moved"
    package = root.__name__.partition(".")[0]
    if old in getattr(owner, "_config", ()):  # One of torch's modules of settings.
        owner._config[new] = owner._config.pop(old)
        return
    if not hasattr(owner, "__dict__") or old not in vars(owner):
        owner = next(kind for kind in type(owner).__mro__ if old in vars(kind))
    modules = [each for name, each in sys.modules.items() if name.partition(".")[0] == package]
    for holder in {owner, *(each for each in modules if old in vars(each))}:
        setattr(holder, new, vars(holder)[old])
        delattr(holder, old)

    def uses_it(code):
        inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
        return old in code.co_names or any(map(uses_it, inner))

    def renamed(code):
        constants = [renamed(c) if isinstance(c, types.CodeType) else c for c in code.co_consts]
        names = tuple(new if name == old else name for name in code.co_names)
        return code.replace(co_names=names, co_consts=tuple(constants))

    folder = sys.modules[package].__path__[0]
    for function in [each for each in gc.get_objects() if type(each) is types.FunctionType]:
        if function.__code__.co_filename.startswith(folder) and uses_it(function.__code__):
            function.__code__ = renamed(function.__code__)


def train(rank, store):
    """It uses all that we patch. Returns the weights, and what its groups add up to."""
    import torch
    import torch.distributed as dist

    import meshcoord

    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    session = meshcoord.init(mesh="dp=2,tp=1")
    # The ranks come to hold different numbers of groups, some of them the script's own.
    dist.new_group([0])
    can_name = hasattr(dist.distributed_c10d, "_process_group_name")
    alone = session.new_group([0], split=not can_name) if rank == 0 or not can_name else None
    totals, lazy = [], session.new_group([0, 1], eager=False)
    for group in (session.group("dp"), lazy, dist.new_group([0, 1]), alone):
        dist.all_reduce(total := torch.tensor(rank + 1), group=group or session.group("tp"))
        totals.append(total.item())

    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters())
    for batch in torch.utils.data.DataLoader(torch.ones(2, 2) + rank, num_workers=1 - rank):
        model(batch).sum().backward(), optimizer.step()
    (dist.send, dist.recv)[rank](torch.ones(1), 1 - rank)
    try:
        raise ValueError
    except ValueError:
        dist.destroy_process_group()
    return [totals, model.module.weight.tolist()]


def _rank(rank, case):
    from meshcoord_hooks import features, startup

    try:
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK=str(rank))
        startup.install()
        told = {"result": train(rank, f"store-{case}"), "off": features.off}
    except BaseException:
        told = {"error": traceback.format_exc()}
    os.write(1, f"FACTS {json.dumps({'rank': rank, 'case': case, **told})}\n".encode())
    if rank == 0:
        os.wait()
    os._exit(0)


def main():
    import importlib

    import torch

    from meshcoord._runtimes.torch import private, runtime  # noqa: F401
    from meshcoord_hooks import table

    patches = [p for p in table.EVERY_WORKER + table.MONITORING if p.module.startswith("torch")]
    names = [(p.module, name.removesuffix(".__next__")) for p in patches for name in p.needs]
    # These methods are public, and other classes have ones of the same names.
    public = ("Tensor.wait", "Stream.wait_event")
    needs = {".".join(each): each for each in names if not each[1].endswith(public)}
    needs |= {f"{private.c10d.__name__}.{n}": (private.c10d.__name__, n) for n in private.NEEDS}
    changes = {"nothing": lambda: None}
    for case, (module, name) in needs.items():
        changes[case] = functools.partial(rename, importlib.import_module(module), name)
    torch.set_num_threads(1)
    torch.optim.SGD([torch.ones(1)]).step()  # So that no case has imports to make.
    gc.disable()
    for case, change in changes.items():
        if first := os.fork():
            os.waitpid(first, 0)
        else:
            change()
            _rank(0 if os.fork() else 1, case)


if __name__ == "__main__":
    main()
