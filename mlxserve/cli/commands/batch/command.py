"""Sends a batch's requests to the API's own routes, on a running server or on one of its own."""

import argparse
import asyncio
import functools
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
from rich import progress
from rich.console import Console

from mlxserve.api.dialects.answer import new_id
from mlxserve.api.http_client import ApiClient, error_in
from mlxserve.cli.commands.batch.provenance import provenance, stamps
from mlxserve.cli.commands.batch.requests import BadLine, BatchRequest, CustomId, read_requests
from mlxserve.cli.commands.batch.results import Expected, Result, ResultsFile, open_results
from mlxserve.cli.local_server import model_server
from mlxserve.cli.resolve import resolve_served, with_model
from mlxserve.cli.running_server import ServedModel
from mlxserve.cli.server_setup import check_settings, router_for
from mlxserve.cli.terminal import note
from mlxserve.hub.catalog.catalog import scan_known, scan_served
from mlxserve.hub.catalog.entry import Entry
from mlxserve.hub.catalog.variants import with_variants
from mlxserve.protocol.errors import Fault, ServeError, describe
from mlxserve.router.router import Router
from mlxserve.settings.sources import Config

# This many more than a full batch are sent, so that one is already tokenized when a row is free.
_QUEUED = 2
# Every other request would get these statuses too.
_FATAL = (401, 503)
_RESUME = "the same command resumes the batch"
_MAX_SHOWN_ERRORS = 10

# A router with one model, and the requests for it.
_Group = tuple[Router, list[BatchRequest]]


def main(arguments: argparse.Namespace, config: Config) -> None:
    *names, file = arguments.words
    if len(names) > 1 or (names and arguments.model):
        raise ServeError("a batch is one file, and is run on one model at the most")
    if names:
        config = with_model(config, names[0])
    requests, bad = read_requests(file)
    groups = _by_model(requests, bad, config)
    expected = {}
    for router, members in groups:
        entry = _entry(router)
        answered_with = provenance(entry, router.config)
        for request in members:
            expected[request.custom_id] = Expected(request.result_id(entry.id), answered_with)
    output = arguments.output or _default_output(file)
    with open_results(output, expected) as results:
        resumed = len(results.done & {result.id for result in expected.values()})
        batch = _Batch(results, expected, total=len(expected) + len(bad), resumed=resumed)
        try:
            with batch.bar:
                for line in sorted(bad, key=lambda line: line.line):
                    batch.fail(line)
                asyncio.run(batch.run(groups, arguments.server))
        except KeyboardInterrupt:
            if output == "-":
                raise
            raise KeyboardInterrupt(f"interrupted: {_RESUME}") from None
    earlier = f" ({resumed} in an earlier run)" if resumed else ""
    summary = f"{batch.succeeded} succeeded{earlier} and {batch.failed} failed"
    if output != "-":
        summary += f": see {output}"
    if batch.failed:
        raise ServeError(summary)
    note(summary)


def _default_output(file: str) -> str:
    """Beside the input, or standard output if that is a pipe."""
    path = Path(file)
    is_saved = file != "-" and path.is_file() and path.parts[:2] != ("/", "dev")
    if not is_saved:
        return "-"
    return str(path.with_name(f"{path.stem}.results.jsonl"))


def _by_model(requests: list[BatchRequest], bad: list[BadLine], config: Config) -> list[_Group]:
    """Group the requests, so that each model loads once. Those for no known model join `bad`."""
    settings = config.settings()
    check_settings(settings)
    if settings.model:
        return [(router_for(config, resolve_served(config)), requests)]
    # As in any request, a name in the file is never a path and starts no download.
    find = functools.cache(with_variants(scan_known(config), config).require)
    answering = [entry.id for entry in scan_served(config).entries if entry.task != "drafter"]
    only_name = answering[0] if len(answering) == 1 else None
    groups: dict[str, _Group] = {}
    for request in requests:
        try:
            name = request.body.get("model") or only_name
            if not isinstance(name, str):
                raise ServeError("`body.model` must name a model, unless -m does")
            entry = find(name)
        except ServeError as error:
            bad.append(BadLine(request.line, request.custom_id, error))
            continue
        if entry.id not in groups:
            groups[entry.id] = router_for(config, entry), []
        groups[entry.id][1].append(request)
    if not groups:
        raise ServeError(f"line {bad[-1].line}: {bad[-1].error.message}. -m runs all on one model")
    return list(groups.values())


def _entry(router: Router) -> Entry:
    assert router.only
    return router.only


class _Batch:
    """Keeps a model's batch full, and records each result in the file and on the progress bar."""

    def __init__(
        self, results: ResultsFile, expected: dict[CustomId, Expected], total: int, resumed: int
    ) -> None:
        self._results, self._expected = results, expected
        self.succeeded, self.failed = resumed, 0
        self.bar = progress.Progress(
            progress.MofNCompleteColumn(),
            progress.BarColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            # Replies of one length end together, so a short window would often hold none.
            speed_estimate_period=3600,
            disable=not sys.stderr.isatty(),
        )
        self._task = self.bar.add_task("", total=total, completed=resumed)

    async def run(self, groups: list[_Group], use_server: bool) -> None:
        all_stamps = [stamps(_entry(router)) for router, _ in groups]
        for (router, requests), first_stamps in zip(groups, all_stamps, strict=True):
            entry = _entry(router)
            unanswered = [request for request in requests if not self._is_done(request)]
            if unanswered:
                async with model_server(router, entry, use_server) as served:
                    await self._send_all(served, iter(unanswered), entry, first_stamps)
            else:
                await router.close()

    def _is_done(self, request: BatchRequest) -> bool:
        return self._expected[request.custom_id].id in self._results.done

    def fail(self, line: BadLine) -> None:
        self._record(
            line.line, Result(new_id("batch_req_"), line.custom_id, None, None), line.error
        )

    async def _send_all(
        self,
        model: ServedModel,
        requests: Iterator[BatchRequest],
        entry: Entry,
        first_stamps: list[int],
    ) -> None:
        """Send the requests, and stop if the model's files no longer have `first_stamps`."""

        async def send_in_turn(client: ApiClient) -> None:
            for request in requests:
                result, error = await self._send(client, request)
                if stamps(entry) != first_stamps:
                    raise ServeError(f"the files of {entry.id} have changed")
                self._record(request.line, result, error)

        try:
            async with model.connect() as client, asyncio.TaskGroup() as senders:
                for _ in range(model.max_batch + _QUEUED):
                    senders.create_task(send_in_turn(client))
        except ExceptionGroup as group:
            error = group.exceptions[0]
            if isinstance(error, BrokenPipeError):
                raise error from None
            raise ServeError(f"stopped ({describe(error)}): {_RESUME}") from error

    async def _send(
        self, client: ApiClient, request: BatchRequest
    ) -> tuple[Result, ServeError | None]:
        body = request.body | {"stream": False}
        if request.url == "/v1/responses":
            # Stored responses would push a running server's conversations out of its store.
            body.setdefault("store", False)
        response = await client.post_unchecked(request.url, body)
        while response.status_code == 429:
            await asyncio.sleep(float(response.headers["retry-after"]))
            response = await client.post_unchecked(request.url, body)
        error = None if response.is_success else error_in(response)
        if error and (response.status_code in _FATAL or error.fault is Fault.BROKEN_CHECKPOINT):
            raise error
        reply = {
            "status_code": response.status_code,
            "request_id": response.headers["x-request-id"],
            "body": msgspec.Raw(response.content),
        }
        expected = self._expected[request.custom_id]
        return Result(expected.id, request.custom_id, reply, None, expected.answered_with), error

    def _record(self, line: int, result: Result, error: ServeError | None) -> None:
        if error:
            result.error = {"code": error.fault, "message": error.message, "line": line}
            self.failed += 1
            if self.failed <= _MAX_SHOWN_ERRORS:
                note(f"line {line}: {error.message}")
        else:
            self.succeeded += 1
        self._results.add(result)
        self.bar.update(self._task, advance=1, description=f"{self.failed} failed")
