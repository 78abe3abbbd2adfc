"""Let a test choose the step at which a trainer is stopped."""

import os
import time
from pathlib import Path


def pause_if_requested(step, is_stopping):
    """If `step` is $PAUSE_AT, create the file `paused` and block until `is_stopping()` is true."""
    if str(step) == os.environ.get("PAUSE_AT"):
        Path("paused").touch()
        while not is_stopping():
            time.sleep(0.02)
