"""Judges the models that a search lists, by a pull's rules but with two requests for each."""

import functools
import logging
import tempfile
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import errors

from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.checkpoint.contents import supporting_files
from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.inspect import check_listing, inspect_checkpoint, tokenizer_source
from mlxserve.hub.checkpoint.weights import INDEX, Listing
from mlxserve.hub.download.asking import explain
from mlxserve.hub.download.transfer import thread_pool
from mlxserve.hub.search import api
from mlxserve.hub.search.found import Found
from mlxserve.protocol.errors import ServeError, plain_cause
from mlxserve.settings.declared import Settings

log = logging.getLogger(__name__)

# The files whose content decides a model's task, and whether it is supported.
_READ = ("config.json", "config_sentence_transformers.json")
_MAX_FILE_BYTES = 2**25
_MAX_LABEL = 40
# A refusal with one of these would meet the next request too.
_GENERAL_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.TOO_MANY_REQUESTS)


def judge_all(models: list[api.Listed], settings: Settings, memory_limit: int) -> list[Found]:
    """The verdict on each model. One that the Hub would not describe is listed without any."""
    outages: list[str] = []

    def judge(listed: api.Listed) -> Found:
        found = Found(listed.id, listed.downloads)
        if outages:
            return replace(found, unchecked=outages[0])
        try:
            # Without a commit, nothing would show that the files have changed.
            checkpoint = _remembered(listed) if listed.sha else _describe(listed)
        except ServeError as error:
            return replace(found, unchecked=error.message)
        except Exception as error:
            if _concerns_one_repository(error):
                return replace(found, unchecked=explain(error, listed.id))
            log.debug("%s could not be checked", listed.id, exc_info=True)
            outages.append(explain(error))
            return replace(found, unchecked=outages[0])
        return _with_verdict(found, checkpoint, settings, memory_limit)

    with thread_pool() as pool:
        return list(pool.map(judge, models))


def _concerns_one_repository(error: Exception) -> bool:
    # The Hub answers 401 for one that is gated or gone.
    if isinstance(error, errors.RepositoryNotFoundError):
        return True
    if not isinstance(error, errors.HfHubHTTPError):
        return False
    return error.response.is_client_error and error.response.status_code not in _GENERAL_REFUSALS


def _with_verdict(
    found: Found, checkpoint: Checkpoint, settings: Settings, memory_limit: int
) -> Found:
    entry = Entry(found.id, checkpoint)
    problem = entry.problem(settings, memory_limit)
    found = replace(found, fits=problem is None, problem=problem)
    if not checkpoint.stored_bytes:
        return found
    return replace(
        found,
        # A family that nothing here knows would pass for a chat model.
        task=None if checkpoint.unsupported else checkpoint.task,
        family=checkpoint.family[:_MAX_LABEL],
        precision=checkpoint.precision and checkpoint.precision[:_MAX_LABEL],
        size_bytes=checkpoint.stored_bytes,
        memory_bytes=entry.memory(settings).load_bytes,
    )


def _describe(listed: api.Listed) -> Checkpoint:
    """Fetch the few files of a repository that its verdict depends on, and inspect it."""
    sizes = api.file_sizes(listed)

    def fetch(*names: str) -> dict[str, bytes]:
        wanted = [name for name in names if 0 < sizes.get(name, 0) <= _MAX_FILE_BYTES]
        return {name: api.read_file(listed, name) for name in wanted}

    contents = fetch(*_READ)
    checkpoint = _inspect_in_scratch(listed.id, sizes, contents)
    if checkpoint.fault and INDEX in sizes:
        # The index is large, and matters only if the weights' names leave a doubt.
        checkpoint = _inspect_in_scratch(listed.id, sizes, contents | fetch(INDEX))
    return checkpoint


# A server's page often asks about the same models again.
_remembered = functools.lru_cache(maxsize=256)(_describe)


def _inspect_in_scratch(name: str, sizes: dict[str, int], contents: dict[str, bytes]) -> Checkpoint:
    """Inspect a repository in a folder where all but these files are empty stand-ins.

    Nothing waits for the network meanwhile, since Ctrl-C would then leave the folder behind.
    """
    with tempfile.TemporaryDirectory(prefix="mlxserve-search-") as scratch:
        # Messages name a file by its folder.
        folder = Path(scratch, name.partition("/")[2])
        folder.mkdir()
        try:
            for file in supporting_files(sizes):
                _stand_in(folder / file)
            for file, content in contents.items():
                (folder / file).write_bytes(content)
        except (OSError, ValueError) as error:
            raise ServeError(f"its files cannot be written ({plain_cause(error, 60)})") from None
        return _inspect(name, folder, sizes)


def _inspect(name: str, folder: Path, sizes: dict[str, int]) -> Checkpoint:
    try:
        check_listing(name, Listing.of_names(sizes, folder))
        checkpoint = inspect_checkpoint(folder, name, remote_sizes=sizes)
        if tokenizer_source(checkpoint.config, sizes):
            # A pull brings it from another repository.
            _stand_in(folder / "tokenizer.json")
            checkpoint = inspect_checkpoint(folder, name, remote_sizes=sizes)
    except ServeError as error:
        return Checkpoint(folder, fault=error.message)
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        # Anyone can publish a config, and one must not spoil the verdicts on the others.
        return Checkpoint(folder, fault=f"its config.json is not understood ({plain_cause(error)})")
    return checkpoint


def _stand_in(file: Path) -> None:
    file.parent.mkdir(exist_ok=True)
    file.write_text("{}")
