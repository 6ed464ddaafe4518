"""All our hooks in a worker's Python, whether that is forked from the template or new."""

import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python.
if TYPE_CHECKING or __package__:
    from meshcoord_agent.site import (
        meshcoord_exit,
        meshcoord_imports,
        meshcoord_loaders,
        meshcoord_sigterm,
        meshcoord_stacks,
        meshcoord_steps,
        meshcoord_teardown,
    )
else:  # Behind a wrapper, this folder may be all that the Python has of ours.
    import meshcoord_exit
    import meshcoord_imports
    import meshcoord_loaders
    import meshcoord_sigterm
    import meshcoord_stacks
    import meshcoord_steps
    import meshcoord_teardown


class Hooks:
    """Make it before any library is imported. It reports nothing until it is connected."""

    def __init__(self) -> None:
        self.exit = meshcoord_exit.ExitWatch()
        after_import = {
            meshcoord_steps.MODULE: meshcoord_steps.register,
            meshcoord_teardown.MODULE: lambda c10d: meshcoord_teardown.wrap(c10d, self.exit),
        }
        sys.meta_path.insert(0, meshcoord_imports.AfterImport(after_import))

    def connect(self) -> None:
        if (fd := meshcoord_stacks.offer()) is None:
            return
        agent = meshcoord_sigterm.Notifier(fd)
        meshcoord_sigterm.watch(agent)
        meshcoord_loaders.protect()
        meshcoord_steps.report_to(*meshcoord_stacks.address())
        self.exit.report_to(agent)
