"""Reading PDFs and text files."""

import asyncio
import contextlib
import io

import pytest

from mlxserve.media import document
from mlxserve.media.loader import MediaLoader
from mlxserve.media.pool import Cancelled, CancelToken
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.parts import Picture, Source, VisionSpec
from mlxserve.settings.declared import Settings
from tests.support.documents import pdf

RED = (255, 0, 0)
SEES = VisionSpec()


def source(content, **fields):
    return Source("part", io.BytesIO(content), "document", **fields)


def load(*sources, vision=None, **settings):
    """Return what the sources become, the pixels by digest, and the bytes that stay reserved."""

    async def run():
        loader = MediaLoader(Settings(**settings), None)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(loader.close)
            job = loader.job()
            loaded = await loader.load(job, list(sources), Settings(**settings), vision)
            return loaded, job.content, job.held

    return asyncio.run(run())


def text(content, **settings):
    return "".join(load(source(content), **settings)[0][0])


@pytest.mark.parametrize(
    ("content", "read"),
    [
        (pdf("Café, 5 €\nwell-\nknown"), "Café, 5 €\nwell-known"),
        (pdf("One", "", "Three"), "[Page 1]\nOne\n[Page 2]\n\n[Page 3]\nThree"),
        (pdf("Name:", field="Ada"), "Name:\nAda"),
        (b"\xef\xbb\xbf\r\n" + pdf("After junk"), "After junk"),
        ("\ufeffnaïve,日本".encode(), "naïve,日本"),
        (b"A PDF starts with %PDF-1.4", "A PDF starts with %PDF-1.4"),
    ],
    ids=["lines", "pages", "form", "junk", "text", "about PDFs"],
)
def test_the_text_is_read(content, read):
    assert text(content) == f"<file>\n{read}\n</file>\n\n"


def test_only_a_page_without_text_is_a_picture():
    (parts,), content, held = load(source(pdf("One", RED, "")), vision=VisionSpec(max_edge=100))
    (picture,) = [part for part in parts if isinstance(part, Picture)]
    assert parts[parts.index(picture) - 1] == "[Page 2]\n" and "One" in parts
    assert content[picture.digest] == bytes(RED) * 100 * 50
    assert held >= 15 * 100 * 50
    assert "[Page 2]\n[This page has no text" in text(pdf("One", RED))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pdf("One", encrypted=True), "encrypted"),
        (pdf("One")[:60], "damaged PDF"),
        (pdf("1", "2", "3"), "3 pages, and --pdf-max-pages is 2"),
        (pdf(RED, ""), "no text, and this model takes no pictures"),
        (b"PK\x03\x04\0\0", "neither a PDF nor text"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_or_if_optional_skipped(content, cause):
    with pytest.raises(ServeError, match=rf"`part` \(a.pdf\): .*{cause}"):
        load(source(content, name="a.pdf"), pdf_max_pages=2)
    (bad, good), *_ = load(source(content, optional=True), source(pdf("One")), pdf_max_pages=2)
    assert cause in bad.message and "One" in good


def test_what_can_never_fit_the_budget_is_refused_or_if_optional_shed():
    limits = {"vision": SEES, "media_memory": 3 * 2**20}
    with pytest.raises(ServeError, match="--media-memory"):
        load(source(pdf(*[RED] * 3)), **limits)
    sources = [source(pdf(*[RED] * pages), optional=True) for pages in (1, 3)]
    (small, large), *_ = load(*sources, **limits)
    assert isinstance(small[1], Picture) and "--media-memory" in large.message


def test_a_cancelled_request_reads_no_further_page():
    token, file = CancelToken(), io.BytesIO(pdf("One"))
    plan = document.plan(file, None, Settings(), token)
    token.cancel()
    with pytest.raises(Cancelled):
        document.plan(file, None, Settings(), token)
    with pytest.raises(Cancelled):
        document.decode(file, plan, token)
