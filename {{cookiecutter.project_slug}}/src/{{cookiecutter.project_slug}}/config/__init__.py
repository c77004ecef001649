from .loading import load_config, restore_config
from .schema import Config
from .targets import build, locate

__all__ = ["Config", "build", "load_config", "locate", "restore_config"]
