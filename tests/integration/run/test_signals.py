"""`run` delivers each signal to the trainer once, under any launcher, and pushes the checkpoint that it then saves."""

import os
import pty
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import ARTSYNC_COMMAND, make_torch_file, wait_until, write_files

# Records each signal, and saves once the file `proceed` exists. Its data loader must stay alive until then.
TRAINER = """
import os, shutil, signal, subprocess, time
def record_signal(signal_number, _):
    with open("signals", "a") as file:
        file.write(f"{signal_number} ")
for signal_number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(signal_number, record_signal)
loader = subprocess.Popen(["sleep", "150"], stdin=subprocess.DEVNULL)
os.makedirs("run")
open("run/log", "w").close()
open("training", "w").close()
while not os.path.exists("proceed"):
    time.sleep(0.02)
print("saving", flush=True)
open("loader", "w").write(str(loader.poll()))
shutil.copy("weights", "run/ckpt-1.pt")
loader.kill()
"""
# Forwards SIGTERM to a worker in another session, as torchrun does.
LAUNCHER = """
import signal, subprocess, sys
signal.signal(signal.SIGTERM, lambda signal_number, _: worker.send_signal(signal_number))
worker = subprocess.Popen(sys.argv[1:], start_new_session=True)
open("launched", "w").close()
worker.wait()
"""
TRAIN_COMMAND = f"{sys.executable} -S train.py"
SCRIPTS = {
    "plain": f"{TRAIN_COMMAND}; touch script-continued",
    "nested": f"sh -c '{TRAIN_COMMAND}; true'; true",
    "tee": f"{TRAIN_COMMAND} | tee out",
    "piped to a loop": f"{TRAIN_COMMAND} | while read line; do echo $line; done",
    "background": f"{TRAIN_COMMAND} & wait",
    "own session": f"setsid -w env -i {TRAIN_COMMAND}; true",
    "trap": f"trap 'exit 1' TERM; {TRAIN_COMMAND}; touch script-continued",
    "forwarding trap": f"trap 'kill $!' TERM; {TRAIN_COMMAND} & wait; wait",
    "launcher": f"{sys.executable} -S launch.py {TRAIN_COMMAND}; true",
}


@pytest.fixture
def start_script(spawn_cli):
    """Return a function that starts a script under `artsync run`, and waits until its trainer is training."""
    started_processes = []

    def start_wrapper(script, *flags, linger=60):
        files = {"train.py": TRAINER, "launch.py": LAUNCHER, "weights": make_torch_file(), "launch.sh": script}
        write_files(".", files | {"artsync.ini": f"[artsync]\nlinger = {linger}"})
        wrapper = spawn_cli("run", "run", *flags, "--", "bash", "launch.sh")
        wait_until(Path("training").exists)
        if "launch.py" in script:
            wait_until(Path("launched").exists)
        wrapper_process = psutil.Process(wrapper.pid)
        wait_for_signal_probes(wrapper_process)
        wrapper.process_tree = [wrapper_process, *wrapper_process.children(recursive=True)]
        started_processes.extend(wrapper.process_tree)
        return wrapper

    yield start_wrapper
    for process in started_processes:
        with suppress(psutil.Error):
            process.kill()


def wait_for_signal_probes(wrapper_process):
    """Wait until `wrapper_process` has started the two `cat` processes that detect group signals."""
    wait_until(lambda: [process.name() for process in wrapper_process.children()].count("cat") == 2)


def assert_checkpoint_is_in_snapshot(client):
    assert "ckpt-1.pt" in client.restore_hashes()
    assert client.create_context().repository.find_archive("run").is_snapshot


@pytest.mark.parametrize("script_name", SCRIPTS)
def test_trainer_receives_sigterm_once_and_checkpoint_is_pushed(local_client, start_script, script_name):
    wrapper = start_script(SCRIPTS[script_name])
    wrapper.terminate()
    wait_until(Path("signals").exists)
    write_files(".", {"proceed": ""})
    assert wrapper.wait() in (0, 1, 143)
    assert Path("signals").read_text() == "15 "
    assert Path("loader").read_text() == "None"
    assert_checkpoint_is_in_snapshot(local_client)
    assert not os.path.exists("script-continued")


@pytest.mark.parametrize(
    ("script_name", "recipient"),
    [("plain", "all"), ("own session", "all"), ("plain", "group"), ("own session", "group")],
)
def test_signal_that_trainer_received_directly_is_not_forwarded(local_client, start_script, script_name, recipient):
    wrapper = start_script(SCRIPTS[script_name])
    if recipient == "group":
        os.killpg(wrapper.pid, signal.SIGTERM)
    else:
        wrapper.send_signal(signal.SIGSTOP)  # Makes the delivery simultaneous from the wrapper's point of view.
        for process in wrapper.process_tree:
            with suppress(psutil.Error):
                process.terminate()
        wrapper.send_signal(signal.SIGCONT)
    wait_until(Path("signals").exists)
    wrapper.send_signal(signal.SIGUSR1)  # Relayed after any second SIGTERM would be.
    wait_until(lambda: "10" in Path("signals").read_text())
    write_files(".", {"proceed": ""})
    assert wrapper.wait() == 143
    assert Path("signals").read_text() == "15 10 "
    assert_checkpoint_is_in_snapshot(local_client)


def test_orphan_of_exited_script_is_awaited(local_client, start_script):
    wrapper = start_script(f"setsid {TRAIN_COMMAND} &")
    wait_until(lambda: "Waiting for what it left running" in wrapper.read_output())
    write_files(".", {"proceed": ""})
    assert wrapper.wait() == 0
    assert "ckpt-1.pt" in local_client.restore_hashes()
    assert not os.path.exists("signals")


def test_signal_is_forwarded_to_orphan_that_did_not_receive_it(local_client, start_script):
    wrapper = start_script(f"trap 'exit 1' TERM; {TRAIN_COMMAND} & wait")
    wrapper.terminate()
    wait_until(Path("signals").exists)
    write_files(".", {"proceed": ""})
    assert wrapper.wait() == 1
    assert_checkpoint_is_in_snapshot(local_client)


def test_background_logger_does_not_block_push(local_client, start_script):
    wrapper = start_script(f"(while sleep 0.1; do date >> run/gpu.log; done) 2>&- & {TRAIN_COMMAND}", linger=0.3)
    write_files(".", {"proceed": ""})
    assert wrapper.wait() == 0
    assert "raise linger" in wrapper.read_output()
    assert "ckpt-1.pt" in local_client.restore_hashes()


def test_checkpoint_is_pushed_while_descendant_ignores_sigterm(local_client, local_destination, start_script):
    wrapper = start_script(f"(trap '' TERM INT; exec sleep 150) & {TRAIN_COMMAND}; true", linger=150)
    wrapper.terminate()
    wait_until(Path("signals").exists)
    write_files(".", {"proceed": ""})
    wait_until(lambda: "Pushed a snapshot" in wrapper.read_output())
    assert_checkpoint_is_in_snapshot(local_client)
    assert wrapper.poll() is None
    wrapper.send_signal(signal.SIGUSR2)  # The descendant does not ignore this signal.
    assert wrapper.wait() == 143


def test_pdb_and_terminal_sigint_work_under_script(local_client):
    debugger_code = (
        "import signal; signal.signal(2, record_signal); import pdb; pdb.Pdb(nosigint=True).set_trace()\nloader = "
    )
    write_files(".", {"train.py": TRAINER.replace("loader = ", debugger_code), "weights": make_torch_file()})
    child_pid, terminal_fd = pty.fork()
    if not child_pid:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execv(sys.executable, [*ARTSYNC_COMMAND, "run", "run", "-q", "--", "bash", "-c", f"{TRAIN_COMMAND}; true"])
    os.write(terminal_fd, b"open('typed', 'w').close()\nc\n")
    wait_until(Path("training").exists)
    wait_for_signal_probes(psutil.Process(child_pid))
    for press_count in (1, 2):
        os.write(terminal_fd, b"\x03")
        wait_until(
            lambda count=press_count: os.path.exists("signals") and len(Path("signals").read_text().split()) >= count
        )
    os.kill(child_pid, signal.SIGUSR1)  # Relayed after any further SIGINT would be.
    wait_until(lambda: "10" in Path("signals").read_text())
    write_files(".", {"proceed": ""})
    os.waitpid(child_pid, 0)
    os.close(terminal_fd)
    assert Path("signals").read_text() == "2 2 10 "
    assert os.path.exists("typed")
    assert_checkpoint_is_in_snapshot(local_client)
