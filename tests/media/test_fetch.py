"""Downloads, and their guard against private addresses.

Every connection here is to the test's own server, and no name is really looked up.
"""

import asyncio

import pytest

from mlxserve.media import fetch
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.declared import Settings
from tests.support.web import Site


@pytest.fixture
def site(monkeypatch):
    def redirect(target):
        return lambda handler: handler.reply(
            302, location=target.format(site.port), set_cookie="a=b"
        )

    pages = {
        "/cat": b"cat",
        "/moved": redirect("/cat"),
        "/loop": redirect("/loop"),
        "/inward": redirect("http://inside.test:{}/cat"),
        "/to-file": redirect("file:///cat"),
        "/large": b"x" * 5000,
        "/stated": lambda handler: handler.reply(200, b"x", content_length=5000),
        "/slow": lambda handler: site.closing.wait(),
    }

    async def resolve(host):
        return ["127.0.0.1"]

    monkeypatch.setattr(fetch, "resolve", resolve)
    with Site(pages) as site:
        yield site


def download(site, path, host="outside.test", **settings):
    async def scenario():
        fetcher, reserved = fetch.Fetcher(Settings(**settings)), []

        async def reserve(size):
            reserved.append(size)

        try:
            content = await fetcher.fetch(f"http://{host}:{site.port}{path}", reserve)
        finally:
            await fetcher.close()
        assert sum(reserved) == len(content.getvalue())
        return content.getvalue()

    return asyncio.run(scenario())


@pytest.fixture
def outside_is_public(monkeypatch, site):
    """Make the one loopback server count as public under one of its names only."""
    asked = []

    async def resolve(host):
        asked.append(host)
        return ["127.0.0.1"]

    monkeypatch.setattr(fetch, "resolve", resolve)
    monkeypatch.setattr(fetch, "is_public", lambda _: asked[-1] == "outside.test")
    return asked


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1"),
        *("100.64.0.1", "224.0.0.1", "::1", "::", "fe80::1%1", "fd00::1", "fec0::1", "ff02::1"),
        *("::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"),
    ],
)
def test_what_is_not_public(address):
    assert not fetch.is_public(address)


@pytest.mark.parametrize("address", ["1.2.3.4", "2a00::1", "::ffff:1.2.3.4", "64:ff9b::102:304"])
def test_what_is_public(address):
    assert fetch.is_public(address)


def test_a_name_that_leads_to_a_private_address_is_not_connected_to(site):
    with pytest.raises(ServeError, match="--allow-private-urls"):
        download(site, "/cat")
    assert site.seen == []


def test_each_hop_is_looked_up_once_and_carries_its_name_but_no_cookie(site, outside_is_public):
    assert download(site, "/moved") == b"cat"
    assert outside_is_public == ["outside.test"] * 2
    _, headers = site.seen[-1]
    assert (headers["host"], headers["cookie"]) == (f"outside.test:{site.port}", None)


def test_a_redirect_is_checked_too(site, outside_is_public):
    with pytest.raises(ServeError, match=r"inside\.test is a private address"):
        download(site, "/inward")
    assert [path for path, _ in site.seen] == ["/inward"]
    assert download(site, "/inward", allow_private_urls=True) == b"cat"


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/absent", "answered 404"),
        ("/loop", "more than 5 times"),
        ("/to-file", "only valid http"),
        ("/large", r"over 4 KB \(--media-max-size\)"),
        ("/stated", "--media-max-size"),
    ],
)
def test_limits(site, path, cause):
    with pytest.raises(ServeError, match=cause):
        download(site, path, allow_private_urls=True, media_max_size=4096)


def test_a_download_that_stalls_or_is_cut_short(site):
    with pytest.raises(ServeError, match="--media-timeout"):
        download(site, "/slow", allow_private_urls=True, media_timeout=0.1)
    with pytest.raises(ServeError, match="the download failed"):
        download(site, "/stated", allow_private_urls=True)
