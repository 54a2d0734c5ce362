"""What passes between the user's process and the driver, besides the files of the sweep."""

import errno
from pathlib import Path

from trainables.fields import Checked

DISK_FULL = errno.ENOSPC  # as an exit status


class Start(Checked):
    """What differs from one start to the next. It is sent through a pipe: a URI may hold a password."""

    where: str
    log: Path
    claim_token: str | None
    tracking_uri: str | None
    deadline: float | None
