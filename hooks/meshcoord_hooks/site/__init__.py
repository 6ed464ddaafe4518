"""A folder for PYTHONPATH, through which our hooks reach any Python that a worker starts."""

import os
from collections.abc import Mapping


def on_path(environment: Mapping[str, str]) -> dict[str, str]:
    here = os.path.dirname(__file__)
    others = [
        entry for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry != here
    ]
    return {"PYTHONPATH": os.pathsep.join([here, *others] if any(others) else [here])}


def for_template(environment: Mapping[str, str]) -> dict[str, str]:
    """What keeps a template from running the user's `sitecustomize`, which is for workers."""
    return on_path(environment) | {"MESHCOORD_AGENT_TEMPLATE": "1"}
