"""`artsync login`: signs in to Google Drive."""

import logging
import sys
from pathlib import Path

import click

from artsync._cli.command import define_command
from artsync._cli.output import print_json, wrap_for_terminal
from artsync._cli.session import Session
from artsync._config.credentials import get_token_file
from artsync._errors import UsageError
lazy from artsync._storage.drive.auth import FULL_SCOPE
lazy from artsync._storage.drive.login import (
    TEST_USER_ADVICE,
    get_oauth_client,
    import_rclone_token,
    log_in,
    read_oauth_client,
)
lazy from artsync._storage.drive.rclone import read_rclone_remote

log = logging.getLogger(__name__)


@define_command(
    "login",
    click.option("--client-secret", type=click.Path(path_type=Path), metavar="FILE", help="Your OAuth client's JSON."),
    click.option("--rclone", metavar="REMOTE", help="Take over the sign-in of this rclone remote."),
    click.option("--full-access", is_flag=True, help="Also reach what artsync did not create."),
    click.option("--no-browser", is_flag=True, help="Only print the link."),
    examples=["artsync login --client-secret ~/client_secret.json", "artsync login --rclone gdrive"],
)
def login_command(
    session: Session, client_secret: Path | None, rclone: str | None, full_access: bool, no_browser: bool
) -> int:
    """Sign in to Google Drive, with or without a browser here.

    It takes an OAuth client of your own, of the type "Desktop app", or an rclone remote that has one.
    docs/drive-setup.md shows how to make one. Later logins remember it.
    """
    if client_secret and rclone is not None:
        raise UsageError("--client-secret and --rclone each name an OAuth client. Give one of them.")
    config = session.context.config
    token_path = get_token_file()
    rclone_remote = None if rclone is None else read_rclone_remote(rclone)
    if rclone_remote and (rclone_remote.scope == FULL_SCOPE or not full_access):
        import_rclone_token(rclone_remote, token_path)
        full_access = rclone_remote.scope == FULL_SCOPE
    else:
        client = get_oauth_client(rclone_remote) if rclone_remote else read_oauth_client(client_secret, token_path)
        log_in(
            client, token_path, full_access=full_access, open_browser=not no_browser, show_link=_print_authorization_url
        )

    if config.credentials and config.credentials != str(token_path):
        log.warning(
            "ARTSYNC_CREDENTIALS or the config names %s, which is used instead of this login.", config.credentials
        )
    folder_url = rclone_remote.folder_url if rclone_remote else ""
    if folder_url and folder_url.partition("?")[0] != str(config.to):
        log.warning(
            "That remote starts in a shared drive or a folder, but artsync's destination is %s. "
            "To push where rclone does, set this under [artsync]:\n  to = %s",
            config.to,
            folder_url,
        )
    if session.is_json:
        print_json({"token_file": token_path, "full_access": full_access, "remote_folder": folder_url or None})
    session.print_info(f"Signed in. The token is in {token_path}.")
    session.print_info("Check the set-up with `artsync doctor`.")
    return 0


def _print_authorization_url(url: str) -> None:
    is_interactive = sys.stdin and sys.stdin.isatty()
    prompt = "Paste its address here" if is_interactive else "Its address is read from standard input"
    text = (
        f"Open this link in a browser, on any machine, and allow access:\n\n{url}\n\n{TEST_USER_ADVICE}\n\n"
        f"On another machine the last page will not load. That is expected.\n{prompt} (http://127.0.0.1:...)."
    )
    print(wrap_for_terminal(text), file=sys.stderr, flush=True)
