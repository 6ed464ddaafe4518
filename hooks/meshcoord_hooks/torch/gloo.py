"""Gives Gloo this host's IP, where no variable of Gloo's can."""

import os

from meshcoord_hooks.features import GLOO_ADDRESS
from meshcoord_hooks.hints import Any

ADDRESS_VARIABLE = "MESHCOORD_AGENT_GLOO_ADDRESS"


def wrap(torch: Any) -> None:
    gloo, usual_timeout = torch.distributed.ProcessGroupGloo, torch.distributed.default_pg_timeout
    make = gloo.__init__

    def with_options(
        store: Any, rank: Any, size: Any, timeout: Any = usual_timeout, **more: Any
    ) -> Any:
        options, address = gloo._Options(), os.environ[ADDRESS_VARIABLE]
        options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
        for name, value in more.items():
            setattr(options, name, value)
        return store, rank, size, options

    def make_at_our_address(self: object, *arguments: Any, **named: Any) -> None:
        is_wanted = os.environ.get(ADDRESS_VARIABLE) and not os.environ.get("GLOO_SOCKET_IFNAME")
        if is_wanted and not any(hasattr(v, "_devices") for v in (*arguments, *named.values())):
            with GLOO_ADDRESS:
                arguments, named = with_options(*arguments, **named), {}
        make(self, *arguments, **named)

    GLOO_ADDRESS.replace(gloo, "__init__", make_at_our_address)
