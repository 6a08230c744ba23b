"""Where Outrider keeps what belongs to a user and not to a run."""

import os
from pathlib import Path


def state_folder() -> Path:
    if chosen := os.environ.get("OUTRIDER_STATE_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_state_path("outrider")
