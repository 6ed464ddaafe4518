"""Python runs this as it starts, so JAX's hooks reach a script even behind a wrapper."""

import importlib
import importlib.util
import os
import sys

_HERE = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != _HERE]

if importlib.util.find_spec("meshcoord"):
    from meshcoord.runtimes import jax_hooks

    jax_hooks.install()

# We have taken the place of any sitecustomize that the installation has.
_ours = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__):
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, _ours)
