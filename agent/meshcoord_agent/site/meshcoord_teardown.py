"""Keeps `destroy_process_group()` from blocking a script that is failing.

Scripts call it in a `finally`, and Lightning in an exit handler. On NCCL it waits for the other
ranks, which are in a collective that this one will never join, so the error is never even printed.

While there is an error, the call forgets the groups as usual, but their communicators stay open.
If the script recovers, they are shut down when it next makes a group.
"""

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python.
if TYPE_CHECKING:
    from typing import Any

    from meshcoord_agent.site.meshcoord_exit import ExitWatch

MODULE = "torch.distributed.distributed_c10d"


def wrap(c10d: "dict[str, Any]", watch: "ExitWatch") -> None:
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
        if not watch.is_failing() or all(each.endswith("gloo") for each in backends):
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
