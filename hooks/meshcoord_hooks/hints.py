"""Names for annotations. Importing `typing` would slow every Python."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any
else:
    Any = Callable = object

__all__ = ["TYPE_CHECKING", "Any", "Callable"]
