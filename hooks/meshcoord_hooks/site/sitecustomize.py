"""Python runs this as it starts, so our hooks reach a script even behind a wrapper."""

import importlib
import importlib.util
import os
import sys

_HERE = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _HERE]

if os.environ.get("MESHCOORD_AGENT") and sys.version_info >= (3, 8):
    # This Python may have nothing of ours, and must get nothing else from the agent's.
    sys.path.insert(0, os.path.dirname(os.path.dirname(_HERE)))
    importlib.import_module("meshcoord_hooks")
    del sys.path[0]
    importlib.import_module("meshcoord_hooks.startup").in_new_python()

if os.environ.pop("MESHCOORD_AGENT_TEMPLATE", None):
    # The user's start-up modules wait for the workers, which have their own variables.
    sys.modules["usercustomize"] = sys.modules[__name__]
else:
    # We have taken the place of any sitecustomize that the installation has.
    _ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, _ours)
