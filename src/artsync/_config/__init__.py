"""Settings, from flags, the environment and layered INI files."""

from artsync._config.discovery import get_user_config_directory
from artsync._config.load import load_config
from artsync._config.model import CollectRule, Config

__all__ = ["CollectRule", "Config", "get_user_config_directory", "load_config"]
