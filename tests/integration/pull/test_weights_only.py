"""`--weights-only` fetches the files that inference needs, and the other files stay archived."""

import pytest
from checkpoint_fixtures import writers
from support import hash_files, run_cli, write_files

import artsync
from artsync._errors import UsageError


def test_optimizer_state_stays_archived_after_weights_only_pull(local_client, tmp_path):
    run = tmp_path / "run"
    writers.write_huggingface(run, 5)
    local_client.push(run)
    run_cli("pull", "run", "restored", "--checkpoint", "latest", "--weights-only")
    assert hash_files("restored/checkpoint-5").keys() == {"config.json", "model.safetensors", "training_args.bin"}
    local_client.push(write_files("restored", {"notes": "1"}))
    assert local_client.restore_hashes().items() > hash_files(run).items()


def test_weights_only_requires_checkpoint():
    with pytest.raises(UsageError, match="--checkpoint"):
        artsync.pull("run", weights_only=True)
