"""`mlxserve cache`: describe or empty the disk cache."""

import argparse
import contextlib
import time
from pathlib import Path

from mlxserve.cli import flags
from mlxserve.settings.declared import Settings
from mlxserve.settings.sources import Config
from mlxserve.settings.units import format_size
from mlxserve.system.disk_cache import DiskCacheFolder


def history_file(settings: Settings) -> Path:
    """The file of lines typed in chats. It holds prompts too, so `cache clear` removes it."""
    return Path(settings.cache_dir).expanduser() / "chat-history"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("info", "clear"))
    flags.add_settings(parser, ("cache_dir", "disk_cache_size"))


def main(arguments: argparse.Namespace, config: Config) -> None:
    folder = DiskCacheFolder(config.settings())
    if arguments.action == "clear":
        removed = folder.clear()
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            history_file(config.settings()).unlink()
        size = format_size(sum(file.size for file in removed))
        print(f"Removed {len(removed)} file(s), {size}, from {folder.path}")
        return
    files = folder.files()
    used_bytes = sum(file.size for file in files)
    print(f"folder: {folder.path}")
    print(f"size: {format_size(used_bytes)} of {format_size(folder.limit(used_bytes))}")
    print(f"files: {len(files)}, for {len({file.path.parent for file in files})} model(s)")
    if files:
        print(f"oldest use: {time.strftime('%Y-%m-%d %H:%M', time.localtime(files[0].used))}")
