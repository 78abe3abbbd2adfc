"""Setup steps and queries for the tests of only copies. A `user` is a User, and a `client` an InProcessClient."""

import json
import struct

from support import hash_files, make_run, make_torch_file, write_files

OLD_CHECKPOINTS = ("ckpt-1.pt", "ckpt-2.pt")


def delete_visible_files(run):
    """Delete the files of `run` as `rm run/*` does, which leaves hidden ones."""
    for path in run.iterdir():
        if not path.name.startswith("."):
            path.unlink()


def delete_part_of_file(destination, path):
    """Delete the part in the directory `destination` that contains the file `path`."""
    [part] = [part for part in destination.glob("*.parts-*/*.zip") if path.encode() in part.read_bytes()]
    part.unlink()


def make_safetensors_file(value, element_count=4096):
    """Return a safetensors file with one tensor of `element_count` floats that equal `value`."""
    tensor = {"dtype": "F32", "shape": [element_count], "data_offsets": [0, 4 * element_count]}
    header = json.dumps({"layer.weight": tensor}).encode()
    return struct.pack("<Q", len(header)) + header + struct.pack("<f", value) * element_count


def make_pushed_run(user_or_client, root="runs/run", **options):
    """Create a run at `root` and push it. Return its path and its file hashes."""
    run = make_run(root, **options)
    user_or_client.push(run)
    return run, hash_files(run)


def make_offloaded_run(user, root="runs/run", **options):
    """Push a new run at `root`, and clean all but its last checkpoint. Return its path and original hashes."""
    run, hashes = make_pushed_run(user, root, **options)
    user("clean", run, "--keep-last", 1, "--yes")
    assert hash_files(run).keys().isdisjoint(OLD_CHECKPOINTS)
    return run, hashes


def continue_training(run, files):
    """Write `files` to `run`, and mark it as finished again."""
    write_files(run, files)
    return write_files(run, {"DONE": ""})


def list_dated_copies(user, name="run"):
    """Return the names of the dated copies of the archive `name`."""
    return [archive_name for archive_name in user.list_archives() if archive_name.startswith(f"{name}.2")]


def find_lost_paths(client, files):
    """Return the paths of `files`, which maps paths to hashes, that no archive holds with that hash."""
    missing_files = set(files.items())
    for name in client.list_archives():
        missing_files -= client.restore_hashes(name).items()
    return sorted(path for path, _ in missing_files)


def save_and_push(client, run, step, *, deleted_step=None, size=2000):
    """Save the checkpoint of `step` in `run`, delete that of `deleted_step`, and push."""
    write_files(run, {f"ckpt-{step}.pt": make_torch_file(step, size)})
    if deleted_step:
        (run / f"ckpt-{deleted_step}.pt").unlink()
    return client.push(run)


def overwrite_checkpoint_from_fork(client, size=2000):
    """Overwrite ckpt-3.pt from a second directory, and return the name of the resulting dated copy."""
    client.pull("run", "tuned")
    client.push(write_files("tuned", {"ckpt-3.pt": make_torch_file(99, size)}))
    return client.list_dated_copies()[-1]
