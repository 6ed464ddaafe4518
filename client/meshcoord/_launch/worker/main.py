"""One worker of `launch()`: call the function, and leave its result or traceback in the folder."""

import io
import os
import pickle
import sys
import traceback
from pathlib import Path
from typing import Any

import cloudpickle


class _HostPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """An array that was unpickled onto a device would make the caller hold that device."""

    def reducer_override(self, value: Any) -> Any:
        torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
        if jax and isinstance(value, jax.Array):
            return jax.device_get(value).__reduce__()
        if torch and isinstance(value, torch.Tensor) and value.device.type != "cpu":
            return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def main(folder: Path) -> None:
    rank = os.environ["RANK"]
    if rank == "0":
        (folder / "world").write_text(os.environ["WORLD_SIZE"])
    try:
        sys.path[:], call = pickle.loads((folder / "call").read_bytes())
        function, arguments = pickle.loads(call)
        _HostPickler(result := io.BytesIO()).dump(function(*arguments))
    except BaseException as error:
        theirs = error.__traceback__ and (error.__traceback__.tb_next or error.__traceback__)
        lines = traceback.format_exception(type(error), error, theirs)
        (folder / f"traceback-{rank}").write_text("".join(lines), errors="replace")
        raise
    (folder / f"result-{rank}").write_bytes(result.getvalue())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
