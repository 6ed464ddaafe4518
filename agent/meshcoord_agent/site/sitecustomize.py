"""Python runs this as it starts, so our hooks reach a script even behind a wrapper."""

import importlib
import importlib.util
import os
import sys

_HERE = os.path.dirname(__file__)
if os.environ.get("MESHCOORD_AGENT"):
    _hooks = importlib.import_module("meshcoord_hooks").Hooks()
    _hooks.connect()
    _hooks.exit.watch_sys_exit()
sys.path[:] = [entry for entry in sys.path if entry != _HERE]

if os.environ.get("MESHCOORD_AGENT_HOOKS") == "jax" and importlib.util.find_spec("meshcoord"):
    from meshcoord._runtimes.jax import hooks

    hooks.install()

if os.environ.pop("MESHCOORD_AGENT_TEMPLATE", None):
    # The user's start-up modules wait for the workers, which have their own variables.
    sys.modules["usercustomize"] = sys.modules[__name__]
else:
    # We have taken the place of any sitecustomize that the installation has.
    _ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, _ours)
