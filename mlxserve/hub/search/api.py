"""The three requests that a search makes: a page of ids, a repository's files, and one file.

They use huggingface_hub's session, token and errors. Its `list_models` is not used, since that has
no timeout, and takes 23 seconds to report that there is no network.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, TypeVar
from urllib.parse import urlsplit

import msgspec
from huggingface_hub import constants, get_session, hf_hub_url, hf_raise_for_status
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from mlxserve.hub.download.asking import retried
from mlxserve.hub.names import hub_id

if TYPE_CHECKING:
    import httpx2

T = TypeVar("T")

# The most that the Hub puts on a page. An item takes about 150 bytes.
PAGE_SIZE = 1000
MAX_PAGES = 5


class Listed(msgspec.Struct, frozen=True):
    """A repository in the Hub's list."""

    id: str
    downloads: int = 0
    # Its latest commit.
    sha: Annotated[str, msgspec.Meta(pattern=r"^\w+$")] | None = None


class _File(msgspec.Struct):
    rfilename: str
    size: Annotated[int, msgspec.Meta(ge=0)] | None = None


class _Files(msgspec.Struct):
    siblings: list[_File]


class TooManyPagesError(Exception):
    """The Hub has more repositories for a query than are read."""


def list_mlx_models(query: str, page_size: int = PAGE_SIZE) -> Iterator[Listed]:
    """The repositories that are tagged `mlx` and have `query` in their id, the most used first.

    A page is fetched only when the one before it has been used up.
    """
    url = f"{constants.ENDPOINT}/api/models"
    parameters = {"search": query, "filter": "mlx", "sort": "downloads", "limit": page_size}
    response = _get(url, parameters | {"expand": ["downloads", "sha"]})
    for page in range(1, MAX_PAGES + 1):
        for listed in _decoded(response, list[Listed]):
            # An id goes into URLs, paths, and commands that people paste.
            if hub_id(listed.id) == listed.id and "@" not in listed.id:
                yield listed
        following = response.links.get("next")
        if following is None:
            return
        if page < MAX_PAGES:
            # Only its query is taken, so that the token goes to no other host.
            response = _get(f"{url}?{urlsplit(following['url']).query}")
    raise TooManyPagesError


def file_sizes(listed: Listed) -> dict[str, int]:
    """The size of each of a repository's files.

    The list's counts of parameters cannot give these. For packed weights, some repositories count
    the packed integers, and others the weights in them.
    """
    revision = f"/revision/{listed.sha}" if listed.sha else ""
    response = _get(f"{constants.ENDPOINT}/api/models/{listed.id}{revision}", {"blobs": True})
    return {file.rfilename: file.size or 0 for file in _decoded(response, _Files).siblings}


def read_file(listed: Listed, name: str) -> bytes:
    return _get(hf_hub_url(listed.id, name, revision=listed.sha)).content


def _get(url: str, parameters: dict[str, Any] | None = None) -> "httpx2.Response":
    def ask() -> "httpx2.Response":
        response = get_session().get(
            url,
            params=parameters,
            headers=build_hf_headers(),
            timeout=constants.HF_HUB_ETAG_TIMEOUT,
        )
        hf_raise_for_status(response)
        return response

    return retried(ask)


def _decoded(response: "httpx2.Response", shape: type[T]) -> T:
    try:
        return msgspec.json.decode(response.content, type=shape)
    except msgspec.DecodeError as error:
        # Such as a hotel network's login page.
        raise ConnectionError(f"its reply is not the Hub's: {error}") from None
