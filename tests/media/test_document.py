"""Reading PDFs and text files."""

import asyncio
import contextlib
import io

import pypdfium2
import pytest

from mlxserve.media.loader import Audience, MediaLoader
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.notices import Notice, collect_notices
from mlxserve.protocol.parts import Picture, Source, VisionSpec
from mlxserve.settings.declared import Settings
from tests.support.documents import bomb, pdf

RED, BLUE = (255, 0, 0), (0, 0, 255)
SEES = VisionSpec()


def source(content, **fields):
    return Source("part", io.BytesIO(content), "document", **fields)


def load(*sources, vision=None, context_length=None, **settings):
    """Return what the sources become, the pixels by digest, and the bytes that stay reserved."""

    async def run():
        loader = MediaLoader(Settings(**settings), None)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(loader.close)
            job = loader.job()
            loaded = await loader.load(
                job, list(sources), Settings(**settings), Audience(vision, context_length)
            )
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
        (pdf("Total: 5", comment="It is 6"), "Total: 5\n[Comment: It is 6]"),
        (b"\xef\xbb\xbf\r\n" + pdf("After junk"), "After junk"),
        ("\ufeffnaïve,日本".encode(), "naïve,日本"),
        (b"A PDF starts with %PDF-1.4", "A PDF starts with %PDF-1.4"),
    ],
    ids=["lines", "pages", "form", "comment", "junk", "text", "about PDFs"],
)
def test_the_text_is_read(content, read):
    assert text(content) == f"<file>\n{read}\n</file>\n\n"


def test_a_page_without_text_is_a_picture():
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


@pytest.mark.parametrize(
    "figure",
    [
        RED,
        b"1 0 0 rg 20 5 20 30 re f 60 5 20 50 re f",
        b"10 5 m 90 80 l 190 20 l S",
        b"10 0 0 10 0 0 cm /X Do",
    ],
    ids=["scan", "bars", "line", "scaled form"],
)
def test_a_figure_beside_text_is_shown_or_else_reported(figure):
    content = pdf("One", [figure, "Scanned with ExampleScan"], form=b"1 1 4 4 re f")
    notices = collect_notices()
    (parts,), *_ = load(source(content), vision=SEES)
    assert [type(part) for part in parts[-6:-2]] == [str, str, str, Picture]
    assert parts[-6:-4] == ["[Page 2]\n", "Scanned with ExampleScan"] and not notices
    assert "ExampleScan\n[This page also has a picture" in text(content)
    message = "left out the pictures on page 2 of a document: this model takes no pictures"
    assert notices == [Notice(message, "part")]


def test_rules_shading_bullets_and_a_repeated_logo_are_no_figures():
    layout = b"1 g 0 0 200 50 re f .8 g 5 60 190 30 re f 0 g 0 55 200 1 re f 2 72 4 4 re f"
    content, notices = pdf(*[[layout, RED, "Text"]] * 3, [BLUE, "Text"], RED), collect_notices()
    text(content)
    assert "on pages 1, 4-5 of" in notices[0].message


@pytest.mark.parametrize(
    ("limit", "cause"),
    [({"context_length": 2000}, "the context"), ({"media_memory": 2**21}, "--media-memory")],
)
def test_the_largest_figures_are_shown_if_not_all_fit(limit, cause):
    chart = [b"20 5 30 30 re f", "Text"]
    notices = collect_notices()
    (parts,), *_ = load(source(pdf(chart, [RED, "Scan"], chart)), vision=SEES, **limit)
    (picture,) = [part for part in parts if isinstance(part, Picture)]
    assert parts[parts.index(picture) - 2] == "Scan"
    assert "pages 1, 3 of" in notices[0].message and cause in notices[0].message


def test_files_inside_a_pdf_are_reported():
    with pypdfium2.PdfDocument(pdf("One")) as document:
        document.new_attachment("figures.csv").set_data(b"1,2")
        document.save(file := io.BytesIO())
    notices = collect_notices()
    assert "One" in text(file.getvalue()) and "attached" in notices[0].message


def test_a_pdf_gets_more_memory_as_it_needs_it_and_no_more_than_the_budget():
    heavy = pdf([b"/X Do " * 600, "Heavy"], form=b"0 0 9 9 re f " * 300)
    assert "Heavy" in text(heavy)
    for content in (heavy, bomb()):
        with pytest.raises(ServeError, match="reading it takes more than --media-memory"):
            text(content, media_memory=2**20)
