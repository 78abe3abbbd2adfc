"""A run is archived even if its files exceed the parsers' limits on size, depth or expansion."""

import io
import json
import pickle
import resource
import struct
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_torch_file, run_cli, run_cli_json, write_files

from artsync._checkpoints.formats.huggingface import read_state
from artsync._limits import MAX_HEADER_BYTES, MAX_JSON_DEPTH, LimitExceededError, parse_json

DEEP_JSON = "[" * 500_000
LONG_KEY_JSON = json.dumps({"k" * 400_000: {f"{index}": 1 for index in range(40_000)}})
INTERPOLATED_INI = "[a]\nv0 = x\n" + "".join(f"v{index + 1} = {f'%(v{index})s' * 12}\n" for index in range(9))
DEFAULTS_INI = "[DEFAULT]\n" + "".join(f"k{index}=1\n" for index in range(5000))
DEFAULTS_INI += "".join(f"[s{index}]\n" for index in range(5000))
ALIASED_YAML = "a0: &a0 [x]\n" + "".join(f"a{index + 1}: &a{index + 1} [{f'*a{index},' * 9}]\n" for index in range(9))
SHARED_PYTHON = "a = dict(x=1)\n" + "a = dict(x=a, y=a)\n" * 40


def set_resource_limits():
    resource.setrlimit(resource.RLIMIT_AS, (1_500_000_000, 1_500_000_000))
    resource.setrlimit(resource.RLIMIT_CPU, (8, 8))


def push_with_limits(run):
    """Push `run` in a process with resource limits, and return its warnings."""
    stderr = run_cli("push", run, preexec_fn=set_resource_limits).stderr
    assert "archived.txt" in {row["path"] for row in run_cli_json("ls", Path(run).name)}
    return stderr


def write_safetensors(path, header_bytes):
    """Write a sparse file that is as long as its header claims."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", header_bytes) + b'{"a":[')
        file.truncate(8 + header_bytes)


def make_torch_zip(pickle_bytes):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", pickle_bytes)
    return buffer.getvalue()


OVERSIZED_CONFIGS = {
    "interpolation": {"config.ini": INTERPOLATED_INI},
    "defaults": {"config.ini": DEFAULTS_INI},
    "long key": {"config.json": LONG_KEY_JSON},
    "deep json": {"config.json": DEEP_JSON},
    "deep toml key": {"config.toml": "[" + "a." * 900 + "a]\n" + "".join(f"k{index}=1\n" for index in range(50_000))},
    "deep toml array": {"config.toml": "a = " + DEEP_JSON},
    "aliases in includes": {"config.yaml": "a: [" + "!include b.yaml, " * 90 + "]", "b.yaml": ALIASED_YAML},
    "python merge": {"config.py": SHARED_PYTHON + "a.update(a)"},
    "python include": {"config.py": SHARED_PYTHON + "_base_ = [[a]]"},
    "python bytes": {"config.py": f"a = [b'{'x' * 500_000}'] * 50_000"},
    "pickle": {"training_args.bin": b"\x80\x02" + b"N0" * 400_000 + b"}."},
    "trainer state": {"trainer_state.json": DEEP_JSON},
}


@pytest.mark.default_cases("interpolation", "deep json", "aliases in includes", "python merge")
@pytest.mark.parametrize("kind", OVERSIZED_CONFIGS)
def test_config_over_limit_is_archived_with_a_warning(local_destination, kind):
    run = write_files("run", {"archived.txt": "1", **OVERSIZED_CONFIGS[kind]})
    oversized_name = list(OVERSIZED_CONFIGS[kind])[-1]
    assert oversized_name in push_with_limits(run)


def test_metric_files_over_limit_do_not_affect_other_metric_files(local_destination):
    files = {
        "archived.txt": "1",
        "metrics.json": DEEP_JSON,
        "results.json": LONG_KEY_JSON,
        "history.json": json.dumps({f"m{index}": [1] for index in range(20_000)}),
        "log.jsonl": '{"a":' * 100_000 + '\n{"step": 1, "loss": 0.5}\n',
    }
    assert "metrics.json: no metrics were read" in push_with_limits(write_files("run", files))
    assert "loss" in run_cli("compare", "run.zip").stdout


def test_checkpoints_over_limit_are_archived_and_never_cleaned(local_destination):
    run = write_files("run", {"archived.txt": "1"})
    for step in range(1, 4):
        write_safetensors(run / f"model-{step}.safetensors", MAX_HEADER_BYTES + 1)
    oversized_steps = range(1, 21)
    for step in oversized_steps:
        write_files(run, {f"ckpt-{step}.pt": make_torch_zip(b"\x80\x02" + b"N0" * 300_000 + b"}.")})
    write_files(run, {"ckpt-21.pt": make_torch_file(), "ckpt-22.pt": make_torch_file(1), "DONE": ""})
    assert "ckpt-1.pt was not parsed" in push_with_limits(run)
    run_cli("clean", run, "--keep-last", "1", "--yes", "--settle", 0)
    assert len(list(run.glob("*.safetensors"))) == 3
    assert {path.name for path in run.glob("*.pt")} == {f"ckpt-{step}.pt" for step in (*oversized_steps, 22)}


@pytest.mark.parametrize("name", ["model-5.safetensors", "checkpoint-5/trainer_state.json"])
def test_snapshot_includes_a_checkpoint_over_limit(local_client, caplog, name):
    run = Path("run")
    if name.endswith(".json"):
        write_files(run, {name: DEEP_JSON, "checkpoint-5/pytorch_model.bin": make_torch_file()})
    else:
        write_safetensors(run / name, 60_000_000)
    local_client.push(run, snapshot=True)
    assert f"{name} was not parsed" in caplog.text
    local_client.pull("run", "restored", resume=True)
    assert Path("restored", name).stat().st_size == (run / name).stat().st_size
    assert name.partition("/")[0] in run_cli("checkpoints", "run.zip").stdout


def test_state_files_over_limit_do_not_stop_a_push(local_destination):
    run = write_files("run", {"archived.txt": "1", "ckpt-1.pt": make_torch_file()})
    run_cli("run", run, "--", "true")
    state_paths = [*run.glob(".artsync/**/*"), *Path.home().rglob("*.json"), run / ".artsync/hold.json"]
    state_paths += [path for path in Path(local_destination).rglob(".*") if path.is_file()]
    for path in state_paths:
        if not path.is_dir():
            is_index = "index" in path.as_posix().rpartition(".artsync")[2]
            first_line = path.read_bytes().partition(b"\n")[0] + b"\n" if is_index else b""
            path.write_bytes(first_line + DEEP_JSON.encode())
    write_files(run, {"ckpt-2.pt": make_torch_file(2)})
    assert "record.json is damaged" in push_with_limits(run)
    assert "ckpt-2.pt" in run_cli("ls", "run").stdout


def test_trainer_state_with_a_long_log_is_still_read():
    history = [{"loss": 0.5, "note": "x" * 20_000, "step": step} for step in range(1, 1001)]
    content = json.dumps({"global_step": 1000, "log_history": history, "max_steps": 1000}, indent=2).encode()
    assert len(content) > MAX_HEADER_BYTES
    state = read_state(io.BytesIO(content), len(content))
    assert state["step"] == 1000
    assert state["ended"] is True
    assert state["metrics"] == {"loss": 0.5}
    assert read_state(io.BytesIO(content[:-5]), len(content) - 5) is None


def test_pickle_that_repeats_a_large_state_is_refused():
    state = pickle.dumps({f"k{index}": 1 for index in range(5000)}, 2)[:-1]
    write_files("run", {"training_args.bin": state + b"}h\x00b0" * 10_000 + b"."})
    assert "exceeds the limit" in run_cli("show", "run/training_args.bin", status=1).stderr


json_values = st.recursive(
    st.integers() | st.text('[]{}",\\é'),
    lambda children: st.lists(children) | st.dictionaries(st.text('[{"\\'), children),
    max_leaves=8,
)


@given(json_values)
def test_brackets_in_strings_do_not_count_as_depth(value):
    document = [value, "[" * 500, value]
    assert parse_json(json.dumps(document, ensure_ascii=False)) == document
    with pytest.raises(LimitExceededError):
        parse_json(f"[{json.dumps(value)}, {'[' * MAX_JSON_DEPTH}{']' * MAX_JSON_DEPTH}]")
