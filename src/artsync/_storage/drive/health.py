"""The condition of a Drive folder: the user's permissions in it, and the quota."""

from artsync._destination import DriveDestination
from artsync._errors import UnavailableError
from artsync._storage.base import Health, ObjectInfo, Quota, ReadOnlyDestinationError
from artsync._storage.drive.client import ROOT_ID, DriveClient
from artsync._storage.drive.errors import SERVICE_ACCOUNT_ADVICE, DriveFullError
from artsync._storage.drive.folders import FolderResolver
from artsync._storage.drive.quota import fetch_quota
from artsync._storage.drive.removal import REMOVAL_PERMISSION_ADVICE


class DriveHealth(Health):
    """What the role and the quota of the user of `client` allow in `destination`."""

    def __init__(self, client: DriveClient, destination: DriveDestination, folders: FolderResolver) -> None:
        self._client = client
        self._destination = destination
        self._folders = folders

    def get_quota(self) -> Quota | None:
        folders = self._folders.resolve_path(self._destination.path) or self._folders.resolve_path(())
        if folders[0].drive_id:  # A shared drive does not use the user's quota.
            return None
        return fetch_quota(self._client)

    def check_writable(self) -> None:
        """Check the permissions of the deepest existing folder on the destination's path, and the quota."""
        is_service_account = self._client.transport.identity.is_service_account
        if is_service_account and self._destination.root_id == ROOT_ID:
            raise ReadOnlyDestinationError(SERVICE_ACCOUNT_ADVICE)
        path = self._destination.path
        while not (folders := self._folders.resolve_path(path)):
            path = path[:-1]
        folder = folders[0]
        if folder.id != ROOT_ID and not self._client.get_capabilities(folder.id).get("canAddChildren", True):
            raise ReadOnlyDestinationError(
                f"No permission to add files to {self._destination}. Ask the folder's owner for edit access, or choose "
                "another `--to`."
            )
        if is_service_account and not folder.drive_id:  # It can still update an existing whole zip.
            raise UnavailableError(SERVICE_ACCOUNT_ADVICE)
        quota = self.get_quota()
        if quota and quota.limit_bytes is not None and quota.used_bytes >= quota.limit_bytes:
            raise DriveFullError(f"{quota.used_bytes} of {quota.limit_bytes} bytes are used.")

    def get_remove_error(self, info: ObjectInfo) -> str:
        permissions = self._client.get_capabilities(info.id)
        if permissions.get("canTrash", True) or permissions.get("canDelete", True):
            return ""
        return REMOVAL_PERMISSION_ADVICE

    def get_warnings(self, probe: ObjectInfo) -> list[str]:
        permissions = self._client.get_capabilities(probe.id)
        if permissions.get("canDelete", True):
            return []
        removals = "rotated checkpoints, expired history, `trim` and `rm`"
        if permissions.get("canTrash", True):
            return [
                f"Your role on Drive may trash files but not delete them, so {removals} free space only after 30 days."
            ]
        return [f"Pushes work, but {removals} cannot free any space. {REMOVAL_PERMISSION_ADVICE}"]
