"""Keeps `destroy_process_group()` from blocking a script that is failing.

Scripts call it in a `finally`, and Lightning in an exit handler. On NCCL it waits for the other
ranks, which are in a collective that this one will never join, so the error is never even printed.

While there is an error, the call forgets the groups as usual, but their communicators stay open.
If the script recovers, they are shut down when it next makes a group.
"""

import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_C10D = "torch.distributed.distributed_c10d"


class AfterImport:
    """A finder for `sys.meta_path`. `is_failing()` says whether to put a teardown off."""

    def __init__(self, is_failing: "Callable[[], bool]") -> None:
        self._is_failing = is_failing

    def find_spec(self, name: str, path: "Any", target: object = None) -> "Any":
        if name != _C10D:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (finder.find_spec(name, path) for finder in others)
        if (spec := next(filter(None, found), None)) and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: "Any") -> None:
                execute(module)
                _wrap(vars(module), self._is_failing)

            vars(spec.loader)["exec_module"] = execute_and_wrap
        return spec


def _wrap(c10d: "dict[str, Any]", is_failing: "Callable[[], bool]") -> None:
    import functools

    destroy, make = c10d["destroy_process_group"], c10d["_new_process_group_helper"]
    # Held here also because a group's destructor would wait too.
    left_open: list[Any] = []

    def shut_down_then_make(*arguments: object, **options: object) -> object:
        c10d["_new_process_group_helper"] = make
        while left_open:
            left_open.pop(0).shutdown()
        return make(*arguments, **options)

    @functools.wraps(destroy)
    def destroy_process_group(*arguments: object, **options: object) -> object:
        backends = ",".join(c10d["_world"].pg_backend_config.values()).split(",")
        # Gloo closes its sockets and waits for no one.
        if not is_failing() or all(each.endswith("gloo") for each in backends):
            return destroy(*arguments, **options)
        group_class = c10d["ProcessGroup"]
        shutdown = vars(group_class)["shutdown"]
        group_class.shutdown = lambda group: left_open.append(group)
        try:
            return destroy(*arguments, **options)
        finally:
            group_class.shutdown = shutdown
            c10d["_new_process_group_helper"] = shut_down_then_make

    c10d["destroy_process_group"] = destroy_process_group
