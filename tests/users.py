"""Simulated users, who have separate home directories and use only the command line.

With ARTSYNC_TEST_SOURCE set to the `src` of another commit, that commit's artsync runs instead.
"""

import itertools
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from fork_server import ForkedProcess
from support import hash_files

OTHER_SOURCE = os.environ.get("ARTSYNC_TEST_SOURCE")
NODE_COMMANDS = ("push", "pull", "run")
_serial_numbers = itertools.count()


@dataclass
class CliProcess:
    """An artsync process whose output goes to files. `status` is set once `wait` returns."""

    process: ForkedProcess
    stdout_path: Path
    stderr_path: Path
    status: int | None = None

    def wait(self):
        """Wait for the exit, assert that the process did not crash, and return self."""
        try:
            self.status = self.process.wait()
        finally:
            self.process.kill()
        assert "Traceback" not in self.output, self.output
        assert "Unexpected error" not in self.output, self.output
        return self

    @property
    def output(self):
        return self.stdout_path.read_text() + self.stderr_path.read_text()

    @property
    def json(self):
        return json.loads(self.stdout_path.read_text())


class User:
    """A user with a separate home. `settings` are keys of [artsync]. `extra_config` is appended to the config file.

    With `node`, each command that takes --node receives it.
    """

    def __init__(self, destination, extra_config="", source=OTHER_SOURCE, node=None, **settings):
        self.home = Path.home().with_name(f"user-{next(_serial_numbers)}")
        self.home.mkdir()
        self.destination = destination
        self.extra_config = extra_config
        self.source = source
        self.node = node
        self.settings = settings

    def __call__(self, *arguments, status=0, **options):
        """Run artsync with `arguments`, and assert that it exits with `status`, unless that is None."""
        command = self.start(*arguments, **options).wait()
        assert status in (None, command.status), command.output
        return command

    def start(self, *arguments, kill_at=None, **settings):
        """Start artsync with `arguments`, to be killed at write `kill_at`. `settings` apply to this command only."""
        if self.node and arguments[0] in NODE_COMMANDS:
            arguments = (arguments[0], "--node", str(self.node), *arguments[1:])
        number = next(_serial_numbers)
        config_path = self.home / f"{number}.ini"
        stdout_path = self.home / f"{number}.out"
        stderr_path = self.home / f"{number}.err"
        config_path.write_text(self._format_config(settings))
        environment = os.environ | {"HOME": str(self.home), "ARTSYNC_CONFIG": str(config_path)}
        environment.pop("ARTSYNC_TO", None)
        with stdout_path.open("w") as stdout, stderr_path.open("w") as stderr:
            process = ForkedProcess(arguments, stdout, stderr, env=environment, kill_at=kill_at, source=self.source)
        return CliProcess(process, stdout_path, stderr_path)

    def _format_config(self, overrides):
        settings = {"to": self.destination} | self.settings | overrides
        if OTHER_SOURCE:
            settings.pop("layout", None)
        lines = "".join(f"{key} = {value}\n" for key, value in settings.items())
        return f"[artsync]\n{lines}[watch]\nsettle = 0s\n{self.extra_config}"

    def push(self, run):
        """Push the directory `run`."""
        return self("push", run)

    def list_archives(self, **settings):
        """Return the names that `ls` prints under `settings`, without ".zip". Return none if it fails."""
        listing = self("ls", "--json", status=None, **settings)
        if listing.status != 0:
            return []
        return [archive["name"].removesuffix(".zip") for archive in listing.json]

    def restore_hashes(self, name, read=hash_files, **settings):
        """Pull the archive `name`, and return `read` of the directory. A temporary home keeps this state unchanged."""
        temporary_user = User(self.destination, source=self.source, **self.settings)
        directory = temporary_user.home / "pulled"
        temporary_user("pull", name, directory, **settings)
        result = read(directory)
        shutil.rmtree(temporary_user.home)
        return result

    def can_restore(self, files, **settings):
        """Return whether the archives together hold all of `files`, which maps paths to hashes."""
        missing_files = set(dict(files).items())
        for name in self.list_archives(**settings):
            if missing_files:
                missing_files -= self.restore_hashes(name, **settings).items()
        return not missing_files
