"""The daemon as a user service, under systemd or launchd. The files in deploy/ link to the same templates."""

import os
import plistlib
import re
import shlex
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

from artsync._disk import write_atomically
from artsync._errors import ArtsyncError, UsageError, translate_os_errors

# systemd accepts these in arguments, but not in the executable's path, however it is quoted.
_INVALID_EXECUTABLE_CHARACTER = re.compile(r"""["'\\$\0-\x1f\x7f\ud800-\udfff]""")
# launchd kills a daemon 20 seconds after it has asked it to stop.
_LAUNCHD_STOP_TIMEOUT_SECONDS = 60
_LAUNCHD_POLL_INTERVAL_SECONDS = 0.2


@dataclass(frozen=True)
class Invocation:
    """How the service starts the daemon."""

    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    working_directory: Path | None = None  # Set only if the config has relative paths.


class ServiceManager(ABC):
    """Installs the unit `file` with the init system `name`."""

    name: str
    file: Path
    usage_hints: tuple[str, ...]  # Printed after an installation.

    @abstractmethod
    def render(self, invocation: Invocation) -> str:
        """Return the text of a unit that runs `invocation`."""

    @abstractmethod
    def install(self, invocation: Invocation) -> None:
        """Write the unit for `invocation` and start it, is_reinstall a service that is running."""

    @abstractmethod
    def uninstall(self) -> None:
        """Stop the service and delete its unit."""

    def _read_template(self) -> str:
        return resources.files("artsync._service").joinpath("templates").joinpath(self.file.name).read_text("utf-8")

    def _write_unit(self, invocation: Invocation) -> None:
        """Write the unit with mode 0600, since a proxy URL may contain a password."""
        text = self.render(invocation)
        with translate_os_errors(f"write {self.file}"):
            self.file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.file, text.encode())

    def _remove_unit(self, *extra_paths: Path) -> None:
        with translate_os_errors(f"remove {self.file}"):
            for path in (*extra_paths, self.file):
                path.unlink(missing_ok=True)


def get_service_manager() -> ServiceManager:
    """Return the service manager of this operating system."""
    if os.name == "nt":
        raise ArtsyncError(
            "Windows has neither systemd nor launchd. Have Task Scheduler run `artsync sync -q` instead."
        )
    return Launchd() if sys.platform == "darwin" else Systemd()


class Systemd(ServiceManager):
    """A systemd user unit."""

    name = "systemd"
    usage_hints = (
        "Follow it with `journalctl --user -u artsync -f`.",
        "To keep it running when you log out, run `loginctl enable-linger`.",
    )

    def __init__(self) -> None:
        config_home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        self.file = Path(config_home, "systemd", "user", "artsync.service").absolute()

    def render(self, invocation: Invocation) -> str:
        command = invocation.command
        if _INVALID_EXECUTABLE_CHARACTER.search(command[0]):
            command = ["/bin/sh", "-c", 'exec "$0" "$@"', *command]
        quoted_arguments = [_quote_for_systemd(argument.replace("$", "$$")) for argument in command]
        lines = ["ExecStart=" + " ".join(quoted_arguments)]
        for name, value in invocation.environment.items():
            lines.append("Environment=" + _quote_for_systemd(f"{name}={value}"))
        if invocation.working_directory:
            # This setting takes no quotes. The last slash protects a name that ends in a space or a backslash.
            if not str(invocation.working_directory).isprintable():
                raise UsageError(
                    f"systemd cannot start in {invocation.working_directory}. Set workdir under [artsync]."
                )
            directory = os.path.join(invocation.working_directory, "")
            lines.append("WorkingDirectory=" + directory.replace("%", "%%"))
        return re.sub(r"(?m)^ExecStart=.*$", lambda _: "\n".join(lines), self._read_template())

    def install(self, invocation: Invocation) -> None:
        try:
            _run_command("systemctl", "--user", "show-environment")
        except ArtsyncError as error:
            raise ArtsyncError(
                f"There is no systemd user session here, so nothing was installed. {error} On a machine with "
                "systemd, run `loginctl enable-linger` and log in directly, not through su or sudo. Elsewhere, run "
                "`artsync sync -q` from cron, or keep this running in tmux or under nohup:\n  "
                + shlex.join(invocation.command)
            ) from None
        is_reinstall = self.file.exists()
        self._write_unit(invocation)
        _run_command("systemctl", "--user", "daemon-reload")
        advice = (
            "`journalctl --user -u artsync` says why. Fix that and install again, or run `artsync service uninstall`."
        )
        if is_reinstall:
            _run_command("systemctl", "--user", "try-restart", self.file.name, advice=advice)
        _run_command("systemctl", "--user", "enable", "--now", self.file.name, advice=advice)

    def uninstall(self) -> None:
        advice = "The unit is removed all the same. If `artsync status` still shows the daemon, stop that process."
        try:
            _run_command("systemctl", "--user", "disable", "--now", self.file.name, advice=advice)
        finally:
            self._remove_unit(self.file.parent / "default.target.wants" / self.file.name)
        _run_command("systemctl", "--user", "daemon-reload")


class Launchd(ServiceManager):
    """A launchd agent."""

    name = "launchd"

    def __init__(self) -> None:
        self.file = Path.home() / "Library/LaunchAgents/artsync.plist"
        self._log_file = Path.home() / "Library/Logs/artsync.log"
        self._domain = f"gui/{os.getuid()}"
        self.usage_hints = (f"Follow it with `tail -f {shlex.quote(str(self._log_file))}`.",)

    def render(self, invocation: Invocation) -> str:
        agent = plistlib.loads(self._read_template().encode())
        agent |= {"ProgramArguments": invocation.command, "EnvironmentVariables": invocation.environment}
        agent |= dict.fromkeys(("StandardOutPath", "StandardErrorPath"), str(self._log_file))
        if invocation.working_directory:
            agent["WorkingDirectory"] = str(invocation.working_directory)
        try:
            return plistlib.dumps(agent).decode()
        except ValueError:
            raise UsageError("launchd takes no path with a control character in it. Rename that directory.") from None

    def install(self, invocation: Invocation) -> None:
        self._write_unit(invocation)
        with translate_os_errors(f"make {self._log_file.parent}"):
            self._log_file.parent.mkdir(parents=True, exist_ok=True)
        self._stop_agent()
        advice = "An agent needs you to be logged in at the screen. It starts at your next login there."
        _run_command("launchctl", "bootstrap", self._domain, str(self.file), advice=advice)

    def uninstall(self) -> None:
        self._stop_agent()
        self._remove_unit()

    def _stop_agent(self) -> None:
        with suppress(ArtsyncError):  # It fails if the agent is not loaded.
            _run_command("launchctl", "bootout", f"{self._domain}/artsync")
        # bootout returns while the daemon is still stopping, and until then bootstrap fails.
        deadline = time.monotonic() + _LAUNCHD_STOP_TIMEOUT_SECONDS
        while self._is_loaded():
            if time.monotonic() > deadline:
                raise ArtsyncError("The running service has not stopped. End its process, and run this again.")
            time.sleep(_LAUNCHD_POLL_INTERVAL_SECONDS)

    def _is_loaded(self) -> bool:
        with suppress(ArtsyncError):
            _run_command("launchctl", "print", f"{self._domain}/artsync")
            return True
        return False


def _quote_for_systemd(text: str) -> str:
    """Return `text` quoted as systemd.syntax(7) specifies."""
    text = text.replace("%", "%%")
    if re.fullmatch(r"[\w%+,./:=@-]+", text, re.ASCII):
        return text

    def escape_character(match: re.Match[str]) -> str:
        character = match[0]
        if character in '"\\':
            return f"\\{character}"
        return f"\\x{ord(character) & 0xFF:02x}"  # The low byte of a surrogate is the byte that it stands for.

    return '"' + re.sub(r'["\\\0-\x1f\x7f\udc80-\udcff]', escape_character, text) + '"'


def _run_command(*command: str, advice: str = "") -> None:
    """Run `command`. If it fails, raise an ArtsyncError whose message ends with `advice`."""
    try:
        process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise ArtsyncError(f"Cannot run {command[0]}: {error.strerror}. {advice}".rstrip()) from None
    if process.returncode:
        cause = " ".join(process.stderr.split()).rstrip(".") or f"status {process.returncode}"
        raise ArtsyncError(f"`{shlex.join(command)}` failed: {cause}. {advice}".rstrip())
