"""`artsync init`: writes a starter config file."""

import os
from importlib import resources
from pathlib import Path

from artsync._cli.command import define_command
from artsync._cli.output import print_json
from artsync._cli.session import Session
from artsync._destination import parse_destination_argument
from artsync._errors import RefusedError, translate_os_errors

_LAYOUT_ADVICE_LINES = (
    "By default a run is one whole zip: any change sends it all, on one connection.",
    "For runs that are large or still training, set `layout = parts` under [artsync]:",
    "then only what changed is sent, on several connections.",
)


@define_command(
    "init", examples=["artsync init", "artsync init --to /mnt/nas/runs --config ~/.config/artsync/config.ini"]
)
def init_command(session: Session) -> int:
    """Write a starter config, ./artsync.ini or --config FILE."""
    path = Path(os.path.expanduser(session.config_file or "artsync.ini"))
    text = resources.files("artsync._config").joinpath("starter.ini").read_text()
    if session.destination is not None:
        destination = parse_destination_argument(session.destination, "--to")
        destination_text = str(destination) if isinstance(destination, Path) else session.destination
        text = text.replace(";to = drive:artsync", f'to = "{destination_text}"')
    if os.path.lexists(path):
        raise RefusedError(f"{path} exists already. Edit it, or name another file with --config.")
    with translate_os_errors(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8", "surrogateescape")
    if session.is_json:
        print_json({"file": path})
    session.print_info(f"Wrote {path}. Set runs in it, then check with `artsync doctor`.")
    session.print_info("")
    for line in _LAYOUT_ADVICE_LINES:
        session.print_info(line)
    return 0
