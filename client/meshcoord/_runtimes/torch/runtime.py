"""PyTorch: the device, the default process group, and meshes of proven groups."""

from __future__ import annotations

import atexit
import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshcoord._agent_link import AgentLink
from meshcoord._group_options import GroupOptions
from meshcoord._identity import WorkerIdentity
from meshcoord._runtimes.torch import private
from meshcoord._runtimes.torch.call_matching import CallMatcher
from meshcoord._runtimes.torch.device import Selection, device_identity, select_device
from meshcoord._runtimes.torch.recipe import Recipe
from meshcoord._runtimes.torch.shardings import TorchShardings
from meshcoord_hooks.torch import teardown
from meshcoord_protocol.errors import Error, UsageError
from meshcoord_protocol.job import GroupReport
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.text import named_ranks

# The launcher's store outlives a session, so each one keeps its keys under a prefix of its own.
_session_numbers = itertools.count()


class TorchAdapter:
    def __init__(self, identity: WorkerIdentity, options: GroupOptions) -> None:
        started = time.monotonic()
        self.axes = identity.mesh.resolve(identity.world_size)
        self.positions = [identity.rank]
        self.reports: list[GroupReport] = []
        self.shardings = TorchShardings()
        self._identity = identity
        self._options = options
        self._made: list[dist.ProcessGroup] = []
        self._times_made: Counter[tuple[Mesh, str]] = Counter()
        self._owns_world = not dist.is_initialized()
        self._pid = os.getpid()

        _check_backend(options.backend)
        teardown.finish()
        if not self._owns_world:
            self._check_adopted_world()
        selection = select_device(
            identity, options.backend if self._owns_world else dist.get_backend()
        )
        self._device = selection.device
        self.devices: list[Any] = [self._device]
        usual = "nccl" if self._device.type == "cuda" else "gloo"
        self.backend = (options.backend or usual) if self._owns_world else _adopted_backend()

        self._store = self._open_store()
        self._calls = CallMatcher(
            dist.PrefixStore("calls", self._store), identity.rank, identity.world_size
        )
        self._meet_before_connecting(selection)
        self._start_world(started)
        self.mesh, groups = self._make_mesh(self.axes, options)
        self._groups = {frozenset([axis]): group for axis, group in groups.items()}
        atexit.register(self._at_exit)

    def group(self, axes: Sequence[str]) -> dist.ProcessGroup:
        if (key := frozenset(axes)) not in self._groups:
            members = self.axes.group(self._identity.rank, axes)
            label = ",".join(axis for axis in self.axes.names if axis in key)
            recipe = self._recipe(self._options, axes)
            self._meet(f"group({label}) as {recipe}", None if recipe.split else members, recipe)
            self._groups[key] = self._make_along(self.axes, axes, label, recipe)
        return self._groups[key]

    def new_group(self, ranks: list[int], options: GroupOptions) -> dist.ProcessGroup | None:
        recipe = self._recipe(options, [None])
        label = named_ranks(ranks)
        text = f"new_group({ranks if len(ranks) <= 8 else label}) as {recipe}"
        if len(ranks) > 8:
            # For a split the whole world meets, so the text alone must tell long lists apart.
            text += f" #{hash(tuple(ranks)) % 2**32:x}"
        name = self._meet(text, None if recipe.split else ranks, recipe)
        is_everyones = recipe.split or len(ranks) == self._identity.world_size
        return self._make((lambda: [ranks]) if is_everyones else None, ranks, label, name, recipe)

    def new_mesh(self, axes: Mesh, options: GroupOptions) -> DeviceMesh:
        recipes = [self._recipe(options, [axis]) for axis in axes.names]
        text = f"new_mesh({axes}) as {', '.join(map(str, recipes))}"
        self._meet(text, None, recipes[0])
        return self._make_mesh(axes, options)[0]

    def waiting_for_all(self, call: str) -> AbstractContextManager[None]:
        return self._calls.elsewhere(call)

    def close(self, may_wait: bool) -> None:
        """Destroy what we made. A world that the script started stays the script's."""
        atexit.unregister(self._at_exit)
        self._calls.close()
        if not dist.is_initialized():
            return
        if may_wait and not teardown.has_cuda_graph():
            self._destroy()
        else:
            teardown.without_waiting(self._destroy, is_gloo=self._device.type == "cpu")

    def _destroy(self) -> None:
        for group in [None] if self._owns_world else list(filter(private.exists, self._made)):
            dist.destroy_process_group(group)

    # The world.

    def _check_adopted_world(self) -> None:
        identity, backend = self._identity, self._options.backend
        if (dist.get_rank(), dist.get_world_size()) != (identity.rank, identity.world_size):
            raise UsageError(
                f"the script started torch.distributed as rank {dist.get_rank()} of "
                f"{dist.get_world_size()}, but it was launched as rank {identity.rank} of "
                f"{identity.world_size}. Leave out rank= and world_size=."
            )
        if backend and backend not in dist.get_backend_config():
            raise UsageError(
                f"init(backend={backend!r}) contradicts the script's own init_process_group, "
                f"which chose {dist.get_backend_config()}."
            )

    def _open_store(self) -> dist.Store:
        identity = self._identity
        # A launcher's store may hold an earlier generation's keys, and rank 0's never does. There
        # we leave the generation out, as torchrun's hosts can count it differently.
        is_reused = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        prefix = f"meshcoord.{identity.generation if is_reused else 0}.{next(_session_numbers)}"
        store: dist.Store
        if not self._owns_world:
            store = private.world().get_group_store()
        elif identity.world_size == 1:
            store = dist.HashStore()
        elif identity.rendezvous:
            url, timeout = (
                f"tcp://{identity.rendezvous}",
                self._timeout(self._options, self.backend),
            )
            store, *_ = next(
                dist.rendezvous(url, identity.rank, identity.world_size, timeout=timeout)
            )
        else:
            raise UsageError(
                f"a world of {identity.world_size} needs MASTER_ADDR and MASTER_PORT. "
                "Set them, or start the script with meshrun."
            )
        return dist.PrefixStore(prefix, store)

    def _meet_before_connecting(self, selection: Selection) -> None:
        """NCCL would meet these mistakes with a hang, or with an error that names no one."""
        options = self._options
        settings = [f"mesh={self.axes}", f"backend={self.backend}"]
        for name, switch in (("eager", options.eager), ("split", options.split)):
            if switch is not None:
                in_order = switch if isinstance(switch, bool) else dict(sorted(switch.items()))
                settings.append(f"{name}={in_order}")
        text = f"init({', '.join(settings)})"
        if selection.assumed_per_host:
            text += f" with no local rank, on a host of {selection.assumed_per_host} GPUs"
        timeout = self._timeout(options, self.backend).total_seconds()
        gpu = device_identity(self._device) if self._device.type == "cuda" else ""
        self._calls.meet_first(text, gpu, timeout, AgentLink.find())

    def _start_world(self, started: float) -> None:
        identity, options = self._identity, self._options
        self._world_is_eager = options.is_eager()
        if self._owns_world:
            # Binding the world to its GPU makes the script's own new_group calls split, too.
            device_id, nccl_options = private.nccl_arguments(
                self.backend, self._device, self._world_is_eager
            )
            splits = self.backend == "nccl" and options.wants_split() is not False
            with private.gloo_connecting(self._world_is_eager):
                dist.init_process_group(
                    self.backend,
                    store=self._store,
                    rank=identity.rank,
                    world_size=identity.world_size,
                    timeout=self._timeout(options, self.backend),
                    pg_options=nccl_options,
                    device_id=device_id if splits or private.is_new_nccl(self.backend) else None,
                )
        elif "gloo" in private.world_backends() and private.gloo_is_lazy():
            self._world_is_eager = False
        if self._world_is_eager:
            self._prove("world", None, range(identity.world_size), self.backend)
        seconds = time.monotonic() - started
        self.reports.append(
            GroupReport("world", identity.world_size, self._world_is_eager, False, seconds)
        )

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        # Gloo's threads can abort an interpreter that is finalizing. NCCL's teardown can block.
        if self._device.type == "cpu":
            self.close(may_wait=True)
        else:
            self._calls.close()

    # Groups.

    def _recipe(self, options: GroupOptions, axes: Sequence[str | None]) -> Recipe:
        _check_backend(options.backend)
        backend = options.backend or self.backend
        obstacle = self._obstacle_to_splitting(backend)
        if (wish := options.wants_split(axes)) and obstacle:
            raise UsageError(f"split=True, but {obstacle}. Leave it out, or use split=False.")
        split = wish is not False and not obstacle
        timeout = self._timeout(options, backend)
        return Recipe(options.is_eager(axes), split, backend, timeout, bool(wish))

    def _obstacle_to_splitting(self, backend: str) -> str:
        if not self._world_is_eager:
            return "the world is lazy, so it has no communicator to split"
        if backend != self.backend and {backend} != private.world_backends():
            return f"a {backend} group can't be split from a {self.backend} world"
        if not private.world_can_split(self._device):
            return f"backend {self.backend} can't split on {self._device.type}"
        return ""

    def _timeout(self, options: GroupOptions, backend: str) -> timedelta:
        if options.timeout:
            return timedelta(seconds=options.timeout)
        return private.default_timeout(backend)

    def _meet(self, text: str, ranks: list[int] | None, recipe: Recipe) -> str:
        return self._calls.meet(text, ranks, recipe.timeout.total_seconds())

    def _make_mesh(
        self, axes: Mesh, options: GroupOptions
    ) -> tuple[DeviceMesh, dict[str, dist.ProcessGroup]]:
        recipes = {axis: self._recipe(options, [axis]) for axis in axes.names}
        groups = {
            axis: self._make_along(axes, [axis], axis, recipe) for axis, recipe in recipes.items()
        }
        ranks = torch.arange(axes.size, dtype=torch.int, device="cpu").reshape(axes.shape)
        mesh = DeviceMesh.from_group(
            list(groups.values()), self._device.type, mesh=ranks, mesh_dim_names=axes.names
        )
        return mesh, groups

    def _make_along(
        self, mesh: Mesh, axes: Sequence[str], label: str, recipe: Recipe
    ) -> dist.ProcessGroup:
        # DTensor caches meshes by shape, so a later session's groups must get the same names.
        self._times_made[mesh, label] += 1
        name = f"{mesh}.{label}.{self._times_made[mesh, label]}"
        members = mesh.group(self._identity.rank, axes)
        if len(members) == self._identity.world_size and self._world_serves_as(recipe):
            self.reports.append(GroupReport(label, len(members), recipe.eager, False, 0.0))
            return private.world()
        group = self._make(lambda: mesh.groups(axes), members, label, name, recipe)
        assert group
        return group

    def _world_serves_as(self, recipe: Recipe) -> bool:
        """Each NCCL communicator takes GPU memory, so we make no second one of all the ranks."""
        if private.backend_names(self.backend) == {"gloo"} or recipe.must_split:
            return False
        timeout = self._timeout(self._options if self._owns_world else GroupOptions(), self.backend)
        ours = (self.backend, self._world_is_eager, timeout)
        return (recipe.backend, recipe.eager, recipe.timeout) == ours

    def _make(
        self,
        parts: Callable[[], list[list[int]]] | None,
        members: list[int],
        label: str,
        name: str,
        recipe: Recipe,
    ) -> dist.ProcessGroup | None:
        """Make one group, as `private.make_group` does, and prove it."""
        started = time.monotonic()
        # It is the group's prefix in the store, so it differs between the parts of one call.
        name = f"meshcoord.{name}.{members[0]}"
        group = private.make_group(self._store, members, parts, name, recipe, self._device, label)
        if group is not None:
            self._made.append(group)
            if recipe.eager:
                self._prove(label, group, members, recipe.backend)
            seconds = time.monotonic() - started
            was_split = recipe.split and private.QUICK_GROUPS.is_on
            self.reports.append(GroupReport(label, len(members), recipe.eager, was_split, seconds))
        return group

    def _prove(
        self, label: str, group: dist.ProcessGroup | None, members: Sequence[int], backend: str
    ) -> None:
        """Run a collective whose answer shows that the right ranks took part."""
        device = "cpu" if private.backend_names(backend) == {"gloo"} else self._device
        probe = torch.tensor([1, self._identity.rank], dtype=torch.int64, device=device)
        dist.all_reduce(probe, group=group)
        if (answer := probe.tolist()) != [len(members), sum(members)]:
            raise Error(
                f"group {label} should hold {named_ranks(members)}, but its probe found "
                f"{answer[0]} ranks whose numbers add up to {answer[1]}."
            )


def _adopted_backend() -> str:
    """A bare init_process_group() calls its backend "undefined"."""
    only, *others = private.world_backends()
    return dist.get_backend_config() if others else only


def _check_backend(backend: str | None) -> None:
    names = private.backend_names(str(backend))
    if backend is not None and not all(map(dist.is_backend_available, names)):
        raise UsageError(f"this build of torch has no backend {backend!r}.")


start = TorchAdapter
