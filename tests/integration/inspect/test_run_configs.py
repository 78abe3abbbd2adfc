"""Saved configs, collected files, and finding checkpoints by name."""

import argparse
import hashlib
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from metric_logs import scan_tree
from support import MB, append_text, hash_files, make_run, make_torch_file, run_cli, run_cli_json, write_files

import artsync
from artsync._analysis.config_files.safe_yaml import load_yaml
from artsync._analysis.masking import mask_secret_values
from artsync._analysis.run_config import build_stored_config, load_config_file, load_tree_config, make_disk_reader
from artsync._commands.describe import load_archived_catalog, load_local_catalog
from artsync._config import CollectRule


def load_config(run="run"):
    return load_tree_config(scan_tree(run), make_disk_reader())


def serialize_config(run="run", previous=None):
    return build_stored_config(scan_tree(run), make_disk_reader(), None, lambda: previous)[0]


def test_including_file_overrides_included_values():
    files = {
        "a.yaml": "x: {p: 1, q: 1, r: 1}",
        "sub/b.yaml": "_base_: c.yaml\nx: {q: 2}",
        "sub/c.yaml": "c: 1e-3",
        "opt.yaml": "lr: 1\nwd: 2",
        "config.yaml": "_base_: [a.yaml, sub/b.yaml]\nx: {r: [3]}\nopt: {_base_: opt.yaml, lr: 5}",
    }
    run = write_files("run", files)
    assert artsync.load_run_config(run) == {"x.p": 1, "x.q": 2, "x.r": [3], "c": 0.001, "opt.lr": 5, "opt.wd": 2}
    assert "opt.lr : 5\n" in run_cli("show", run).stdout


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.ini", "[a]\r\nb = 1 ; why".encode("utf-16")),
        ("hparams.yaml", "a: !!python/object:os.system\n  b: 1"),
        (".hydra/config.yaml", "a:\r\n  b: 1".encode("utf-8-sig")),
    ],
)
def test_config_is_loaded_from_each_format_and_encoding(name, content):
    assert artsync.load_run_config(write_files("run", {name: content})) == {"a.b": 1}
    assert artsync.load_run_config(f"run/{name}") == {"a.b": 1}


def test_archive_keeps_resolved_config_after_includes_are_deleted(local_client):
    local_client.settings["workdir"] = write_files("project", {"configs/base.yaml": "a: 1"}).absolute()
    run = write_files("run", {"config.yaml": "_base_: configs/base.yaml\nb: 2"})
    local_client.push(run)
    write_files("project", {"configs/base.yaml": "a: 99"})
    local_client.push(write_files(run, {"notes": "1"}))
    shutil.rmtree("project")
    shutil.rmtree(run)

    description = run_cli_json("show", "run")
    assert description["config"] == {"a": 1, "b": 2}
    assert description["archive"]["origin"]["path"] == str(run.absolute())
    local_client.pull("run", "restored")
    assert artsync.load_run_config("restored") == {"a": 1, "b": 2}


BASE = {"base.yaml": "opt: {type: sgd, momentum: 0.9}"}
MERGED = {"opt.type": "adamw", "opt.momentum": 0.9}
REPLACED = {"opt.type": "adamw"}
FRAMEWORK_CONFIGS = {
    "detectron2": (BASE | {"config.yaml": "_BASE_: base.yaml\nopt: {type: adamw}"}, MERGED),
    "swin": (BASE | {"config.yaml": "BASE: ['', base.yaml]\nopt: {type: adamw}"}, MERGED),
    "rt-detr": (BASE | {"config.yaml": "__include__: [base.yaml]\nopt: {type: adamw}"}, MERGED),
    "nice-slam": (BASE | {"config.yaml": "inherit_from: base.yaml\nopt: {type: adamw}"}, MERGED),
    "openpcdet": ({"o.yaml": "momentum: 0.9", "config.yaml": "opt: {_BASE_CONFIG_: o.yaml, type: adamw}"}, MERGED),
    "tag": ({"o.yaml": "{type: adamw}", "config.yaml": "opt: !include o.yaml"}, REPLACED),
    "hydra": (
        {"opt/sgd.yaml": "{type: sgd, momentum: 0.9}", "config.yaml": "defaults: [opt: sgd]\nopt: {type: adamw}"},
        MERGED,
    ),
    "paddleseg": (BASE | {"config.yaml": "_base_: base.yaml\nopt: {_inherited_: false, type: adamw}"}, REPLACED),
    "inherited": (BASE | {"config.yaml": "_base_: base.yaml\nopt: {_inherited_: true, type: adamw}"}, MERGED),
    "mmengine": (BASE | {"config.py": "_base_ = ['base.yaml']\nopt = dict(_delete_=True, type='adamw')"}, REPLACED),
    "edited base": (BASE | {"config.py": "_base_ = 'base.yaml'\n_base_.opt.type = 'adamw'"}, MERGED),
    "read_base": (
        {
            "b.py": "opt = dict(momentum=0.9)",
            "config.py": "with read_base():\n from .b import *\nopt.update(type='adamw')",
        },
        MERGED,
    ),
    "references": (
        BASE | {"config.py": "_base_ = 'base.yaml'\nn = 2 * 4\nopt = dict(type=f'{n}bit', was={{_base_.opt.type}})"},
        {"opt.type": "8bit", "opt.momentum": 0.9, "opt.was": "sgd", "n": 8},
    ),
    "lists": (
        {"config.py": "a = dict(x=[n * 2 for n in range(2)], y=1)\na.pop('y')\na.x.append(5)"},
        {"a.x": [0, 2, 5]},
    ),
    "toml": ({"config.toml": "day = 2024-01-02\n[opt]\nlr = 3e-4"}, {"day": "2024-01-02", "opt.lr": 0.0003}),
    "yaml as json": ({"config.json": "opt:\n  type: adamw"}, REPLACED),
    "ray": ({"params.json": '{"lr": 0.001}'}, {"lr": 0.001}),
    "wandb": (
        {
            "wandb/run-9/files/config.yaml": "lr: {value: 1}",
            "wandb/run-10/files/config.yaml": "wandb_version: 1\n_wandb: {value: {a: 1}}\nlr: {desc: null, value: 2}",
        },
        {"lr": 2},
    ),
    "no includes": (
        {"config.yaml": "base: 10\ninclude: [cats]\nBASE: ['']\nlr: {value: 1}"},
        {"base": 10, "include": ["cats"], "BASE": [""], "lr.value": 1},
    ),
}


@pytest.mark.parametrize("framework", FRAMEWORK_CONFIGS)
def test_framework_includes_resolve_on_disk_and_in_archive(framework):
    files, expected_values = FRAMEWORK_CONFIGS[framework]
    tree = scan_tree(write_files("run", files))
    for config in (load_tree_config(tree, make_disk_reader()), load_tree_config(tree)):
        assert config.values == expected_values
        assert config.errors == ()


@pytest.mark.parametrize("directory", ["project", "project/tools", "."])
def test_includes_relative_to_trainer_directory_need_no_workdir(directory, tmp_path):
    write_files(directory, {"cfgs/data.yaml": "points: 1024"})
    run = tmp_path / "scratch" if directory == "." else "project/runs/a"
    write_files(run, {"config.yaml": "_base_: cfgs/data.yaml"})
    assert load_config(run).values == {"points": 1024}


@pytest.mark.parametrize("line", ["BASE: [absent.yaml]", "m: !include absent.yaml", "defaults: [override /m: absent]"])
def test_missing_ambiguous_include_is_reported(line):
    config = load_config(write_files("run", {"config.yaml": f"{line}\nlr: 1"}))
    assert config.values["lr"] == 1
    assert "absent" in config.errors[0]


def test_python_config_is_never_executed():
    text = "import os\nlr = 0.1\nx = os.mkdir('ran')\nif lr:\n lr = 2\nbig = 'a' * 10**12\ny = x + 'b'\nz = 9**9**9"
    config = load_config_file(str(write_files("run", {"c.py": text}) / "c.py"), make_disk_reader(), None)
    assert config.values["lr"] == 0.1
    assert config.values["x"] == "os.mkdir('ran')"
    assert config.values["y"] == "x + 'b'"
    assert "lines 3, 4, 6, 7, 8" in config.errors[0]
    assert not os.path.exists("ran")


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("config.py", "a = (", "line 1"),
        ("config.py", "a = [1]\n" + "a = [a, a]\n" * 40, "values"),
        ("config.py", "a = " + "1+" * 200_000 + "1", "deep"),
        ("config.py", "_base_ = ['absent.py']", "absent.py, which is missing"),
        ("config.toml", "a = 1\nb = ", "config.toml: Invalid value"),
        ("config.json", '{"a": 1,\n', "line 2"),
        ("config.yaml", "_BASE_: absent.yaml", "absent.yaml, which is missing"),
    ],
    ids=range(7),
)
def test_invalid_config_raises_error_with_cause(name, text, expected_message):
    with pytest.raises(artsync.ArtsyncError, match=expected_message):
        load_config(write_files("run", {name: text}))


def test_training_settings_of_a_hugging_face_run(sample_runs):
    run = sample_runs / "hf-trainer"
    expected_values = {
        "n_embd": 4,
        "learning_rate": 5e-05,
        "lr_scheduler_type": "linear",
        "bf16": False,
        "train_batch_size": 8,
    }
    assert expected_values.items() <= load_config(run).values.items()
    for name in ("config.json", "training_args.bin", "trainer_state.json"):  # They are absent during training.
        (run / name).unlink()
    write_files(run, {"checkpoint-20/training_args.bin": b"PK\3\4 half written"})
    assert expected_values.items() <= load_config(run).values.items()
    assert "checkpoint-20/training_args.bin" in load_config(run).errors[0]
    write_files(run, {".artsync/config.json": serialize_config(run)})
    assert load_tree_config(scan_tree(run)) == load_config(run)


class PickleWithSideEffect:
    def __reduce__(self):
        return os.mkdir, ("ran", 0o700)


@pytest.mark.parametrize("protocol", [2, 4])
def test_training_arguments_are_never_unpickled(protocol):
    arguments = argparse.Namespace(
        seed=7, hub_token="abc", payload=PickleWithSideEffect(), to=["a"], use_cache=True, _private=1
    )
    write_files("run", {"training_args.bin": pickle.dumps(arguments, protocol), "config.json": '{"use_cache": false}'})
    values = load_config().values
    assert "mkdir" in values.pop("payload")
    assert values == {"use_cache": False, "training_args.use_cache": True, "seed": 7, "hub_token": "***", "to": ["a"]}
    assert not os.path.exists("ran")


def test_secrets_from_outside_the_run_are_not_stored():
    write_files(".", {"private.yaml": "wandb: {api_key: hunter2}\nmax_tokens: 5"})
    write_files(
        "run", {"config.yaml": "_base_: [../private.yaml, own.yaml]", "own.yaml": "password: packed anyway\nlr: 1"}
    )
    stored_config = serialize_config()
    assert json.loads(stored_config)["config"] == {
        "wandb.api_key": "***",
        "max_tokens": 5,
        "password": "packed anyway",
        "lr": 1,
    }
    os.remove("private.yaml")
    assert serialize_config(previous=stored_config) == stored_config


def test_only_secret_values_are_masked():
    secret_keys = ["token", "HF_TOKEN", "apiKey", "wandb.key", "aws_secret_access_key"]
    secret_keys += ["db.password", "secrets.x", "my_token"]
    assert mask_secret_values(dict.fromkeys(secret_keys, "abc")) == dict.fromkeys(secret_keys, "***")

    public = {"max_tokens": 5, "tokenizer": "gpt2", "eos_token": "END", "pad_token_id": 0, "use_auth_token": True}
    public |= {"key": "image", "sort_key": "len", "sep_token": "[SEP]", "api_key": "${oc.env:KEY}", "hub_token": None}
    assert mask_secret_values(public) == public

    nested = {"db": "postgres://me:pw@host/db", "env": ["HF_TOKEN=abc"], "loggers": [{"api_key": "abc", "n": 1}]}
    assert mask_secret_values(nested) == {
        "db": "postgres://***@host/db",
        "env": ["HF_TOKEN=***"],
        "loggers": [{"api_key": "***", "n": 1}],
    }


def build_format_1_config(source_text, config):
    """Return the config.json that version 0.1.0 stored for `config`, resolved from `source_text`."""
    digest = hashlib.sha256(source_text.encode()).hexdigest()
    return json.dumps({"format": 1, "source": "config.yaml", "sha256": digest, "config": config}).encode()


def test_format_1_config_is_read_and_masked_when_stored_again():
    source_text = "_base_: absent.yaml"
    previous = build_format_1_config(source_text, {"lr": 1, "api_key": "abc"})
    run = write_files("run", {"config.yaml": source_text})
    assert json.loads(serialize_config(run, previous))["config"] == {"lr": 1, "api_key": "***"}

    write_files(run, {".artsync/config.json": previous})
    assert load_config(run).values == {"lr": 1, "api_key": "abc"}


def test_unresolved_includes_in_format_1_are_resolved_or_reported():
    source_text = "_BASE_: base.yaml"
    stored_config = build_format_1_config(source_text, {"_BASE_": "base.yaml"})
    run = write_files("run", {"config.yaml": source_text, ".artsync/config.json": stored_config})
    assert "unresolved" in load_config(run).errors[0]

    write_files(run, {"base.yaml": "lr: 1"})
    assert load_config(run).values == {"lr": 1}


def test_config_symlinked_from_outside_is_stored_with_masking():
    write_files(".", {"shared.yaml": "lr: 1\ntoken: abc", "run/log": ""})
    os.symlink("../shared.yaml", "run/config.yaml")
    run = write_files("run", {".artsync/config.json": serialize_config()})
    assert load_tree_config(scan_tree(run)).values == {"lr": 1, "token": "***"}


ALIAS_EXPANSION_YAML = "a0: &a0 {k: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(30)
)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("_base_: config.yaml", "include each other"),
        ("_base_: absent.yaml", "absent.yaml, which is missing"),
        ("_base_: 5", "takes a path"),
        ("a: " + "[" * 100_000, "50 levels"),
        ("a: &a [*a]", "holds itself"),
        (ALIAS_EXPANSION_YAML, "values|levels"),
        ("a: 1\n b: 2", "line 2"),
        ("#" * 2**21, "1 MiB"),
    ],
    ids=range(8),
)
def test_invalid_yaml_is_explained_and_does_not_block_push(local_client, text, expected_message):
    run = write_files("run", {"config.yaml": text})
    with pytest.raises(artsync.ArtsyncError, match=expected_message):
        artsync.load_run_config(run)
    assert local_client.push(run).action == "created"


PLAIN_YAML_VALUES = st.recursive(
    st.integers() | st.booleans() | st.text("ab :-"),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("xy"), inner),
    max_leaves=8,
)


@given(PLAIN_YAML_VALUES)
def test_plain_yaml_round_trips(value):
    assert load_yaml(yaml.safe_dump(value)) == value


def test_collect_rules_add_matching_external_files(local_client, caplog):
    directories = tuple(Path(name).absolute() for name in ("absent", "first", "second"))
    local_client.settings["collect"] = (
        CollectRule("slurm", directories, ("{name}-*.out",)),
        CollectRule("graphs", directories, ("ge_*",)),
    )
    write_files(".", {"first/deep/r[1]-7.out": "1", "first/r1-8.out": "2", "second/r[1]-9.out": "3"})
    run = make_run("runs/r[1]")
    local_client.push(run)
    assert "[collect graphs] found no match" in caplog.text

    def list_collected_files():
        return {
            row["path"].removeprefix(".artsync/collected/")
            for row in run_cli_json("ls", "r[1]")
            if "collected" in row["path"]
        }

    assert list_collected_files() == {"slurm/deep/r[1]-7.out"}
    append_text("first/deep/r[1]-7.out", "more")
    assert local_client.sync_actions() == {"r[1]": "updated"}
    write_files("second", {"ge_1.txt": "of some later run"})
    assert local_client.sync_actions() == {"r[1]": "unchanged"}
    shutil.rmtree("first")
    assert local_client.push(run, prune=True).action == "updated"
    assert list_collected_files() == {"slurm/deep/r[1]-7.out", "slurm/r[1]-9.out", "graphs/ge_1.txt"}


def test_sample_runs_have_same_latest_and_best_on_disk_and_in_archive(local_client, sample_runs):
    expectations = json.loads((sample_runs / "expected.json").read_text())["runs"]
    for index, (name, expected) in enumerate(expectations.items()):
        local_client.push(sample_runs / name, name=f"{index}.zip")
        local_catalog = load_local_catalog(local_client.create_context(), sample_runs / name)
        archived_catalog = load_archived_catalog(local_client.create_context(), str(index))
        expected_best = None if name == "orbax" else expected["best"]
        for catalog in (local_catalog, archived_catalog):
            assert (catalog.latest and catalog.latest.path) == expected["latest"]
            assert (catalog.best and catalog.best.path) == expected_best


def test_listing_archived_checkpoints_does_not_download_them(drive_client, drive):
    run = make_run(size=2 * MB)
    drive_client.push(run)
    assert run_cli_json("checkpoints", "run") == run_cli_json("checkpoints", run)
    assert drive.stats["bytes_down"] < 0.2 * MB


def test_resolve_searches_configured_directories_and_pulls(local_destination, switch_home):
    config = "[artsync]\nworkdir = .\n[dirs]\nlog = log\ncheckpoints = ck\n"
    write_files(
        ".", {"artsync.ini": config, "ck/A/ckpt-9.pt": make_torch_file(), "log/ex/B/best.pt": make_torch_file()}
    )
    for name in "AB":
        run_cli("push", make_run(f"log/ex/{name}"))
    assert run_cli("resolve", "A, B").stdout.split() == [
        str(Path(path).absolute()) for path in ("ck/A/ckpt-9.pt", "log/ex/B/ckpt-3.pt")
    ]
    result = run_cli("resolve", "A,typo", status=1)
    assert result.stdout == ""
    assert "ck/typo" in result.stderr
    assert "log/ex/typo" in result.stderr
    switch_home()
    os.chdir(write_files("../machine2", {"artsync.ini": config}))
    assert artsync.resolve("B", best=True, pull=True) == Path("log/ex/B/best.pt").absolute()
    with pytest.raises(artsync.ArtsyncError, match="only a part"):
        artsync.resolve("B")
    assert Path(run_cli("resolve", "B", "--pull").stdout.strip()).name == "ckpt-3.pt"
    assert hash_files("log/ex/B").keys() == {"best.pt", "ckpt-3.pt"}


def test_resolve_does_not_confuse_runs_with_same_base_name():
    for step, directory in enumerate(("exp", "a/exp")):
        make_run(directory, steps=[step])
    assert artsync.resolve("a/exp") == artsync.resolve("./a/exp") == Path("a/exp/ckpt-1.pt").absolute()
    with pytest.raises(artsync.ArtsyncError, match="b/exp"):
        artsync.resolve("b/exp")


def test_truncated_orbax_checkpoint_is_not_latest(sample_runs):
    run = sample_runs / "orbax"
    for path in [*run.glob("40/**/d/*"), *run.glob("40/**/*.ocdbt"), run / "40/default/_METADATA"]:
        original_content = path.read_bytes()
        path.write_bytes(original_content[: len(original_content) // 2 + 1])
        assert artsync.latest_checkpoint(run).step == 30, path
        path.write_bytes(original_content)
    assert artsync.latest_checkpoint(run).step == 40
