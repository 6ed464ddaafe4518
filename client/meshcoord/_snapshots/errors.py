"""Why a snapshot isn't restored. None of these reaches the script."""

from meshcoord_protocol.errors import Error


class Unrestorable(Error):
    """It can't be restored whole. An older one is tried."""

    verb = "can't be restored"


class Unreadable(Unrestorable):
    """It is damaged, or out of reach."""

    verb = "can't be read"


class Misfit(Error):
    """One value doesn't fit the script's. The message follows that value's name."""

    def __init__(self, why: str, came_in_training: bool = False) -> None:
        """Unless the difference came about in training, the script has been changed."""
        super().__init__(why)
        self.came_in_training = came_in_training
