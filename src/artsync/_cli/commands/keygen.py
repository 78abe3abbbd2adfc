"""`artsync keygen`: generates an encryption key."""

import logging
import os
from pathlib import Path

import click

from artsync._cli.command import define_command
from artsync._cli.output import print_json
from artsync._cli.session import Session
lazy from artsync._storage.encrypted.keys import generate_key

log = logging.getLogger(__name__)


@define_command(
    "keygen",
    click.argument("key_file", metavar="FILE", type=click.Path(path_type=Path, readable=False)),
    examples=["artsync keygen ~/.config/artsync/key.txt"],
)
def keygen_command(session: Session, key_file: Path) -> int:
    """Make a key to encrypt archives with.

    FILE gets an age identity, and is never overwritten. Archives are encrypted once key_file or ARTSYNC_KEY_FILE
    names it. A lost key is a lost archive.
    """
    path = Path(os.path.abspath(os.path.expanduser(key_file)))
    public_key = generate_key(path)
    if session.is_json:
        print_json({"file": path, "public_key": public_key})
    session.print_info(f"Wrote {path}. Its public key is:\n  {public_key}")
    session.print_info(f"To encrypt with it, set this under [artsync]:\n  key_file = {path}")
    log.warning("A lost key is a lost archive: nobody can open it again. Keep a copy of the key off this machine.")
    return 0
