"""Has the error of a distributed checkpoint keep its root cause, such as a full disk, as a note.

torch pickles the error for the other ranks, which drops the chain.
"""

from meshcoord_hooks.hints import Any


def note_root_cause(*arguments: Any, **named: Any) -> None:
    import traceback

    error, *_ = *arguments, *named.values()
    root = told = traceback.TracebackException.from_exception(error)
    while cause := root.__cause__ or (not root.__suppress_context__ and root.__context__):
        root = cause
    if root is not told:
        note = "Original " + "".join(root.format()).rstrip()
        vars(error).setdefault("__notes__", []).append(note)
