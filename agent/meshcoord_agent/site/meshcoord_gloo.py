"""Gives Gloo this host's IP, where no variable of Gloo's can. It uses torch's private API."""

import os

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python.
if TYPE_CHECKING:
    from typing import Any

ADDRESS_VARIABLE = "MESHCOORD_AGENT_GLOO_ADDRESS"


def wrap(c10d: "dict[str, Any]") -> None:
    gloo, usual_timeout = c10d["ProcessGroupGloo"], c10d["default_pg_timeout"]
    make = gloo.__init__

    def make_at_our_address(self: object, *arguments: "Any", **named: "Any") -> None:
        address = os.environ.get(ADDRESS_VARIABLE)
        is_as_c10d_calls_it = len(arguments) == 3 and named.keys() <= {"timeout"}
        if address and is_as_c10d_calls_it and not os.environ.get("GLOO_SOCKET_IFNAME"):
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=address)]
            options._timeout = named.pop("timeout", usual_timeout)
            arguments = (*arguments, options)
        make(self, *arguments, **named)

    gloo.__init__ = make_at_our_address
