"""An exception as the agent is told of it: the fields of its `Raised`."""

from __future__ import annotations

# In characters, of one frame or message, and of a whole chain.
_MOST_PART, _MOST_TRACEBACK = 2**16, 2**19
_MOST_CAUSES = 100


def exit_code_for(error: BaseException | None) -> int:
    """The code that it would end Python with."""
    if not isinstance(error, SystemExit):
        return 130 if type(error) is KeyboardInterrupt else int(error is not None)
    return error.code % 256 if isinstance(error.code, int) else int(error.code is not None)


def describe(error: BaseException) -> dict[str, object]:
    import traceback

    code = exit_code_for(error)
    # Hydra and others print an exception themselves, and then call sys.exit(1).
    if isinstance(error, SystemExit) and error.code == 1:
        error = error.__context__ if isinstance(error.__context__, Exception) else error
    if isinstance(error, SystemExit):
        message = "" if isinstance(error.code, int) else f": {error.code}"
        return {"detail": f"code {code}{message}"[:_MOST_PART], "exit_code": code, "is_exit": True}
    parts = traceback.format_exception_only(type(error), error)
    # A SyntaxError begins with its place, indented.
    detail = next(part for part in parts if not part.startswith(" ")).splitlines()[0]
    parts = traceback.format_exception(type(error), error, error.__traceback__)
    told = _both_ends("".join(_both_ends(part, _MOST_PART) for part in parts), _MOST_TRACEBACK)
    causes = [error]
    while causes[-1].__cause__ is not None and len(causes) < _MOST_CAUSES:
        causes.append(causes[-1].__cause__)
    return {
        "detail": detail[:_MOST_PART],
        "exit_code": code,
        "traceback": told.encode(errors="replace").decode(),
        "is_permanent": any(getattr(each, "_is_permanent", None) is True for each in causes),
        "is_io": any(isinstance(each, (OSError, EOFError)) for each in causes),
    }


def _both_ends(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    mark = f"\n  ... {len(text) - most} characters left out\n"
    return text[: most // 2] + mark + text[-most // 2 :]
