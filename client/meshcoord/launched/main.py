"""One worker of `launch()`: call the function, and leave its result or traceback in the folder."""

import os
import pickle
import sys
import traceback
from pathlib import Path

import cloudpickle


def main(folder: Path) -> None:
    rank = os.environ["RANK"]
    if rank == "0":
        (folder / "world").write_text(os.environ["WORLD_SIZE"])
    try:
        sys.path[:], call = pickle.loads((folder / "call").read_bytes())
        function, arguments = pickle.loads(call)
        result = cloudpickle.dumps(function(*arguments))
    except Exception as error:
        theirs = error.__traceback__ and (error.__traceback__.tb_next or error.__traceback__)
        lines = traceback.format_exception(type(error), error, theirs)
        (folder / f"traceback-{rank}").write_text("".join(lines), errors="replace")
        raise
    (folder / f"result-{rank}").write_bytes(result)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
