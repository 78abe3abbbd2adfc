"""The usual manual backup, for comparison: `zip -r` to a temporary file, then one upload of that file."""

import os
import subprocess
import sys
from pathlib import Path

from google.auth.transport.requests import AuthorizedSession
from google.oauth2.credentials import Credentials

UPLOAD_URL = "https://www.googleapis.com/upload/drive/v3/files?uploadType=resumable"


def zip_and_upload(run: Path) -> None:
    """Zip the directory `run`, upload the zip to Drive, and delete it."""
    zip_path = Path("run.zip").absolute()
    subprocess.run(["zip", "-qr", zip_path, run.name], cwd=run.parent, check=True)
    credentials = Credentials.from_authorized_user_file(os.environ["GOOGLE_APPLICATION_CREDENTIALS"])
    session = AuthorizedSession(credentials)
    session_url = session.post(UPLOAD_URL, json={"name": zip_path.name}).headers["Location"]
    with zip_path.open("rb") as file:
        session.put(session_url, data=file).raise_for_status()
    zip_path.unlink()


if __name__ == "__main__":
    zip_and_upload(Path(sys.argv[1]))
