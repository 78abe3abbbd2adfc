"""Detection of credential files. Every secret in this module is fake."""

import json

import pytest

from artsync._credential_files import MAX_CREDENTIAL_BYTES, is_credential_file

TOKEN = "hf_" + "aB3d" * 9
BASE64_LINES = "QUJD" * 16 + "\n" + "REVG" * 16 + "\n"


def make_pem(label):
    return f"-----BEGIN {label}-----\n{BASE64_LINES}-----END {label}-----\n"


PRIVATE_KEY = make_pem("OPENSSH PRIVATE KEY")
SERVICE_ACCOUNT = json.dumps({"type": "service_account", "project_id": "p", "private_key": PRIVATE_KEY})

CREDENTIAL_FILES = {
    ".env": "A=1\n",
    "code/.envrc": "export A=b\n",
    "prod.env": "DATABASE=postgres://db/main\n",
    "pin.env": "DB_PASSWORD=1234\n",
    ".env.local": "A=b\n",
    "keys.sh": f"#!/bin/sh\nexport HF_TOKEN={TOKEN}\nexport WANDB_API_KEY=0123abcd\n",
    "deploy": PRIVATE_KEY,
    "notes.txt": "for the cluster\n" + PRIVATE_KEY,
    "server.pem": make_pem("CERTIFICATE") + make_pem("RSA PRIVATE KEY"),
    "backup.asc": make_pem("PGP PRIVATE KEY BLOCK"),
    "putty": "PuTTY-User-Key-File-3: ssh-ed25519\nEncryption: none\n",
    "proj-1a2b.json": SERVICE_ACCOUNT,
    "drive.json": json.dumps({"token": "t", "refresh_token": "r", "token_uri": "u", "scopes": ["drive"]}),
    "oauth.json": json.dumps({"access_token": "made-up", "token_type": "Bearer", "expires_in": 3599}),
    "app.json": json.dumps({"installed": {"client_id": "i", "client_secret": "s", "redirect_uris": []}}),
    "kaggle (1).json": json.dumps({"username": "u", "key": "0123"}),
    "code/.git/config": '[remote "origin"]\n\turl = https://user:made-up@example.com/a.git\n',
    ".git/modules/lib/config": '[remote "origin"]\n\turl = https://ghp_madeup@example.com/a.git\n',
    ".netrc": "",
    "netrc.bak": "machine example.com\n  login user\n  password made-up\n",
    "aws/credentials": "[default]\naws_access_key_id = AKIAMADEUP\naws_secret_access_key = made-up\n",
    "accessKeys.csv": "Access key ID,Secret access key\nAKIAMADEUP,made-up\n",
    "identity.txt": "# public key: age1madeup\nAGE-SECRET-KEY-1MADEUP\n",
    "hf.txt": TOKEN + "\n",
    "wandb_api_key": "0123abcd" * 5,
    "conf/secrets.yaml": "pw: made-up\n",
}
ORDINARY_FILES = {
    "tokenizer.json": json.dumps({"model": {"vocab": {"secret": 1, "password": 2}}}),
    "tokenizer_config.json": json.dumps({"eos_token": "</s>", "token": TOKEN, "model_max_length": 512}),
    "special_tokens_map.json": json.dumps({"bos_token": "<s>", "pad_token": "[PAD]"}),
    "token.json": json.dumps({"token": 0, "access_token": 1, "refresh_token": 2, "secret": 3}),
    "tokens.txt": "token\nsecret\npassword\n",
    "pad_token.txt": "<pad>",
    "id_rsa.pub": "ssh-rsa " + "QUJD" * 30,
    "public.pem": make_pem("PUBLIC KEY"),
    "ca-bundle.pem": make_pem("CERTIFICATE") * 3,
    "answers.key": "1 a\n2 b\n",
    "cache.key": "0123abcd" * 5,
    "commit.txt": "0123abcd" * 5,
    ".env.example": "HF_TOKEN=replace-me\n",
    "hparams.env": "LR=3e-4\nMAX_TOKENS=512\n",
    "conda.env.yml": "name: train\n",
    "environment.yml": "name: train\ndependencies:\n  - python\n",
    ".env/pyvenv.cfg": "home = /usr/bin\n",
    "keys.py": 'HEADER = """\n-----BEGIN PRIVATE KEY-----\n"""\n',
    "train.log": "step 1\n" + PRIVATE_KEY,
    "config.yaml": f"lr: 0.1\nhf_token: {TOKEN}\n",
    "args.json": json.dumps({"model_id": "gpt2", "hub_token": TOKEN}),
    "job.json": json.dumps({"lr": 0.1, "account": json.loads(SERVICE_ACCOUNT)}),
    "train.sh": f"export HF_TOKEN={TOKEN}\npython train.py\n",
    ".git/config": '[remote "origin"]\n\turl = ssh://git@example.com:22/a.git\n\turl = https://me@example.com/a\n',
    "nested.json": '{"key":' + "[" * 30_000,
    "large.txt": PRIVATE_KEY + "\n" * MAX_CREDENTIAL_BYTES,
}


@pytest.mark.parametrize("path", CREDENTIAL_FILES)
def test_credential_file_is_detected_in_every_encoding(path):
    text = CREDENTIAL_FILES[path]
    for content in (text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16")):
        assert is_credential_file(path, content)


@pytest.mark.parametrize("path", ORDINARY_FILES)
def test_ordinary_file_is_not_a_credential_file(path):
    assert not is_credential_file(path, ORDINARY_FILES[path].encode())


def test_binary_file_is_a_credential_file_only_if_it_is_a_der_private_key():
    assert is_credential_file("signing.der", bytes.fromhex("302e020100300506032b657004220420") + bytes(32))
    assert not is_credential_file("public.der", bytes.fromhex("302a300506032b6570032100") + bytes(32))
    assert not is_credential_file("cartpole.env", b"\x80\x04\x95\x10\0\0\0\0\0\0\0gym")
    assert not is_credential_file("last.pt", b"PK\x03\x04\0\0\n" + PRIVATE_KEY.encode())
