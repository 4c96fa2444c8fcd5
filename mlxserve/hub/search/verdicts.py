"""Judges the models that a search lists, by a pull's rules but with two requests for each."""

import functools
import logging
import tempfile
from dataclasses import replace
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
# These concern one repository. Any other failure would meet the next request too.
_OWN_FAILURES = (
    errors.RepositoryNotFoundError,
    errors.RevisionNotFoundError,
    errors.EntryNotFoundError,
    errors.DisabledRepoError,
)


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
        except _OWN_FAILURES as error:
            return replace(found, unchecked=explain(error, listed.id))
        except Exception as error:
            log.debug("%s could not be checked", listed.id, exc_info=True)
            outages.append(explain(error))
            return replace(found, unchecked=outages[0])
        return _with_verdict(found, checkpoint, settings, memory_limit)

    with thread_pool() as pool:
        return list(pool.map(judge, models))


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
    """Inspect a repository in a scratch folder, where most of its files are empty stand-ins."""
    sizes = api.file_sizes(listed)
    with tempfile.TemporaryDirectory(prefix="mlxserve-search-") as scratch:
        # Messages name a file by its folder.
        folder = Path(scratch, listed.id.partition("/")[2])
        folder.mkdir()
        try:
            for name in supporting_files(sizes):
                _stand_in(folder / name)
        except (OSError, ValueError) as error:
            raise ServeError(f"its files cannot be written ({plain_cause(error, 60)})") from None

        def fetch(*names: str) -> None:
            for name in names:
                if 0 < sizes.get(name, 0) <= _MAX_FILE_BYTES:
                    (folder / name).write_bytes(api.read_file(listed, name))

        fetch(*_READ)
        checkpoint = _inspect(listed.id, folder, sizes)
        if checkpoint.fault and INDEX in sizes:
            # The index is large, and matters only if the weights' names leave a doubt.
            fetch(INDEX)
            checkpoint = _inspect(listed.id, folder, sizes)
    return checkpoint


# A server's page often asks about the same models again.
_remembered = functools.lru_cache(maxsize=256)(_describe)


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
