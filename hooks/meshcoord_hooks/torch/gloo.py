"""Gives Gloo this host's IP, where no variable of Gloo's can."""

from __future__ import annotations

import os

from meshcoord_hooks.features import GLOO_ADDRESS
from meshcoord_hooks.hints import Any

ADDRESS_VARIABLE = "MESHCOORD_AGENT_GLOO_ADDRESS"


def wrap(torch: Any) -> None:
    gloo, usual_timeout = torch.distributed.ProcessGroupGloo, torch.distributed.default_pg_timeout
    make = gloo.__init__

    def options_at(address: str, timeout: object = usual_timeout, **more: object) -> object:
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
        for name, value in more.items():
            setattr(options, name, value)
        return options

    def make_at_our_address(self: object, *arguments: Any, **named: Any) -> None:
        address = os.environ.get(ADDRESS_VARIABLE)
        has_options = "options" in named or any(hasattr(each, "_devices") for each in arguments)
        if address and not has_options and not os.environ.get("GLOO_SOCKET_IFNAME"):
            with GLOO_ADDRESS:
                store, rank, size, *timeout = arguments
                arguments, named = (store, rank, size, options_at(address, *timeout, **named)), {}
        make(self, *arguments, **named)

    GLOO_ADDRESS.replace(gloo, "__init__", make_at_our_address)
