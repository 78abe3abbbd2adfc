"""A name that artsync substitutes into a command, or prints for one, is never parsed as code or as an option."""

import os
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import ARTSYNC_COMMAND, make_run, make_torch_file, run_cli, run_cli_json, write_files

from artsync._errors import UsageError
from artsync._service.placeholder import CHECKPOINT_VARIABLE, fill_placeholder, remove_placeholder

NAMES = ["$(touch x)", "`touch x`", "';touch x;'", '";touch x;"', "a b*\\\ntouch x\n", "'+open('x','w').name+'"]
SCRIPTS = [
    "cat {checkpoint}",
    'cat "{checkpoint}"',
    "cat '{checkpoint}'",
    'echo "$(cat {checkpoint})"',
    "echo `cat {checkpoint}`",
    "eval cat {checkpoint}",
    "sh -c 'cat {checkpoint}'",
    "echo cat {checkpoint} | sh",
    "sh <<END\ncat {checkpoint}\nEND",
    ": # it's\ncat {checkpoint}",
]
COMMANDS = [
    *([shell, "-c", script] for shell in ("sh", "bash") for script in SCRIPTS),
    ["cat", "{checkpoint}"],
    ["env", "bash", "-eo", "pipefail", "-c", "cat {checkpoint}"],
    ["sh", "-c", 'cat "$0"', "{checkpoint}"],
    ["sh", "-c", "{checkpoint}"],
    [sys.executable, "-S", "-c", "print(open('{checkpoint}').read())"],
]


@pytest.mark.parametrize("name", NAMES)
def test_placeholder_expands_to_checkpoint_in_every_quoting_context(name):
    path = write_files(name, {"1.pt": "echo weights"}).absolute() / "1.pt"
    path.chmod(0o755)
    environment = os.environ | {CHECKPOINT_VARIABLE: str(path)}
    for template in COMMANDS:
        with ExitStack() as cleanup:
            command = fill_placeholder(template, str(path), cleanup)
            output = subprocess.check_output(command, env=environment, text=True)
        assert output.strip().removeprefix("echo ") == "weights", template
        assert os.listdir() == [name], template


def test_follow_and_run_pass_literal_path_to_shell(local_destination):
    run_cli("push", write_files("runs/run", {"$(touch x)/ckpt-1.pt": make_torch_file()}))
    command = ["--", "sh", "-c", "ls {checkpoint} >> paths"]

    run_cli("follow", "run", *command)
    run_cli("run", "runs/run", "--resume", *command)

    paths = Path("paths").read_text().splitlines()
    assert len(paths) == 2
    assert all(path.endswith("/$(touch x)/ckpt-1.pt") for path in paths)
    assert not os.path.exists("x")


def test_printed_names_round_trip_through_xargs(local_destination):
    names = ["-O2", "--force", "~", "a\nb", "it's a\trun"]
    runs = [make_run(f"runs/{name}", steps=()) for name in names]
    run_cli("push", *runs)

    listing = run_cli("compare", "--names").stdout
    output = subprocess.check_output(["xargs", *ARTSYNC_COMMAND, "compare", "--json"], input=listing, text=True)
    assert output == run_cli("compare", "--json").stdout
    assert "./-O2.zip\n" in listing

    assert run_cli_json("ls", "./-O2")
    run_cli("pull", "./-O2")
    assert os.path.exists("-O2/train.log")
    run_cli("mv", "./-O2", "./-O3")
    run_cli("rm", "./-O3", "-y", "--permanent")
    assert not list(local_destination.glob("-O*"))


def test_suggested_command_is_shell_quoted(local_destination):
    run_cli("push", make_run("runs/-$(touch x)"))
    message = run_cli("cat", "./-$(touch x)", "absent", status=1).stderr
    suggested_command = shlex.split(message.split("`")[1])
    assert "train.log" in run_cli(*suggested_command[1:]).stdout


@pytest.mark.parametrize(
    "script",
    [
        "echo a {checkpoint} b",
        'echo a --from="{checkpoint}" b',
        "echo a '--from={checkpoint}/model.pt' b",
        "cd . && X=1 echo a \\\n --from={checkpoint} \\\n b 2>&1|cat",
        'if true; then echo "${X:-a}" b {checkpoint};fi',
    ],
)
def test_only_placeholder_argument_is_removed_from_script(script):
    for shell in (["sh", "-c"], ["env", "bash", "-eo", "pipefail", "-c"]):
        assert subprocess.check_output(remove_placeholder([*shell, script]), text=True) == "a b\n"


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", "sh -c 'cat {checkpoint}'"],
        ["sh", "-c", 'echo "$(cat {checkpoint})"'],
        ["sh", "-c", "cat <{checkpoint}"],
        ["sh", "-c", "FROM={checkpoint}; train"],
        ["sh", "-c", "export FROM={checkpoint}; train"],
        ["sh", "-c", "if [ -e {checkpoint} ]; then train; fi"],
        ["python", "-c", "train('{checkpoint}')"],
        ["sbatch", "--wrap=train {checkpoint}"],
        ["ssh", "host", "train --from={checkpoint}"],
    ],
)
def test_code_that_requires_placeholder_is_rejected(command):
    with pytest.raises(UsageError, match=CHECKPOINT_VARIABLE):
        remove_placeholder(command)


@pytest.mark.parametrize("argument", ["{checkpoint}", "--from={checkpoint}", "+ckpt={path: '{checkpoint}'}"])
def test_plain_argument_with_placeholder_is_removed(argument):
    assert remove_placeholder(["sh", "-c", "train", "sh", argument, "last"]) == ["sh", "-c", "train", "sh", "last"]


def test_run_starts_script_without_checkpoint(local_destination):
    result = run_cli("run", make_run(steps=()), "--resume", "--", "sh", "-c", "echo a --from {checkpoint} > arguments")
    assert Path("arguments").read_text() == "a --from\n"
    assert "--from is left with no value" in result.stderr
