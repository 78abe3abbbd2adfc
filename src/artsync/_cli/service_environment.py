"""Selects the environment variables that `service install` copies into the unit, since a service inherits none."""

import os
import re

from artsync._config import Config
from artsync._disk import decode_text

AWS_SECRET_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN",
)

_SEARCH_PATH_VARIABLES = ("PYTHONPATH", "LD_LIBRARY_PATH")
_PATH_VARIABLES = (
    *("XDG_CONFIG_HOME", "XDG_STATE_HOME", "PYTHONUSERBASE"),
    *("ARTSYNC_CREDENTIALS", "GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG", "ARTSYNC_KEY_FILE"),
    *("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "HTTPLIB2_CA_CERTS", "SSL_CERT_DIR"),
    *("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CREDENTIAL_FILE", "BOTO_CONFIG", "AWS_CA_BUNDLE"),
    *("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "AWS_LOGIN_CACHE_DIRECTORY"),
)
# The values of `_PATH_VARIABLES` that are keywords, not paths.
_KEYWORD_VALUES = {"ARTSYNC_CREDENTIALS": "adc", "ARTSYNC_KEY_FILE": "none"}
_PROXY_VARIABLES = (
    *("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"),
    *("ALL_PROXY", "all_proxy", "NO_PROXY", "no_proxy"),
)
# Prefixes of the variables that select a bucket's server or identity. None of them matches a secret.
_AWS_SETTING_PREFIXES = (
    *("AWS_ENDPOINT_URL", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "AWS_USE_FIPS_", "AWS_USE_DUALSTACK_"),
    *("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_REGION", "AWS_DEFAULT_REGION", "AWS_DEFAULTS_MODE"),
    *("AWS_ROLE_", "AWS_CONTAINER_CREDENTIALS_", "AWS_EC2_METADATA_", "AWS_STS_", "AWS_S3_US_EAST_1_", "AWS_S3_USE_"),
)
_VARIABLE_REFERENCE = re.compile(r"\$\{?([A-Za-z_]\w*)")


def get_service_environment() -> dict[str, str]:
    """Return the variables that locate the program, its files and the network. Paths are made absolute."""
    environment = {}
    for name in _PROXY_VARIABLES:
        if value := os.environ.get(name):
            environment[name] = value
    for name, value in sorted(os.environ.items()):
        if value and name.startswith(_AWS_SETTING_PREFIXES):
            environment[name] = value
    for name in _PATH_VARIABLES:
        if value := os.environ.get(name):
            is_keyword = value.lower() == _KEYWORD_VALUES.get(name)
            environment[name] = value if is_keyword else os.path.abspath(os.path.expanduser(value))
    for name in _SEARCH_PATH_VARIABLES:
        if value := os.environ.get(name):
            absolute_paths = [os.path.abspath(path) for path in value.split(os.pathsep) if path]
            environment[name] = os.pathsep.join(absolute_paths)
    return environment


def get_config_variables(config: Config) -> dict[str, str]:
    """Return the variables that the files of `config` refer to, except those of hooks, which may be secrets."""
    names: set[str] = set()
    for path in config.files:
        for line in decode_text(path.read_bytes()).splitlines():
            if not line.lstrip().startswith(("#", ";", "on_success", "on_failure")):
                names.update(_VARIABLE_REFERENCE.findall(line))
    hook_variable_names = _VARIABLE_REFERENCE.findall(f"{config.on_success} {config.on_failure}")
    names.difference_update(hook_variable_names, AWS_SECRET_VARIABLES)
    return {name: os.environ[name] for name in sorted(names) if os.environ.get(name)}
