"""Where the token comes from: a named file, else MESHCOORD_TOKEN, else the user's own file."""

import contextlib
import os
import re
import secrets
import tempfile
from pathlib import Path

from meshcoord_protocol.errors import UsageError

TOKEN_VARIABLE = "MESHCOORD_TOKEN"
HOW_TO_SHARE = (
    "Run `coordinator token` on the coordinator's machine, and give its output to this one\n"
    f"in {TOKEN_VARIABLE}, in ~/.config/meshcoord/token, or with --token-file."
)


def new_token() -> str:
    return secrets.token_hex(32)


def find_token(file: Path | None = None) -> str | None:
    """The token, or None if its file isn't there yet."""
    if file is None and (token := os.environ.get(TOKEN_VARIABLE)):
        return _checked(token, TOKEN_VARIABLE)
    path = token_path(file)
    try:
        return _checked(path.read_text(encoding="utf-8-sig", errors="replace"), str(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UsageError(f"can't read the token in {path}: {error.strerror}.") from None


def ensure_token(file: Path | None = None) -> str:
    """The token, made first if there is none. Of several callers at once, all get the same."""
    if token := find_token(file):
        return token
    path = token_path(file)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(new_token(), file=draft, flush=True)
            os.fsync(draft.fileno())
            # Unlike a rename, a link never replaces the token that another process has just made.
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
        return _checked(path.read_text(), str(path))
    except OSError as error:
        raise UsageError(
            f"can't write a token to {path}: {error.strerror}.\n"
            f"Set {TOKEN_VARIABLE}, or choose another place with --token-file."
        ) from None


def token_path(file: Path | None) -> Path:
    return file or Path(os.path.expanduser("~/.config/meshcoord/token"))


def _checked(text: str, source: str) -> str:
    token = text.strip()
    if not re.fullmatch(r"[!-~]{1,1024}", token):
        raise UsageError(f"the token in {source} must be one word of 1 to 1024 ASCII characters.")
    return token
