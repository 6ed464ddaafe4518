"""The read-only web port of `coordinator serve --http`: the page, the API and the metrics."""

from meshcoord_coordinator.web.access import sign_in_link
from meshcoord_coordinator.web.server import application, serving

__all__ = ["application", "serving", "sign_in_link"]
