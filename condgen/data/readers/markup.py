"""Parses XML an element at a time, with no external entities and with bounded expansion of internal ones."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lxml import etree

from condgen.errors import CondgenError
from condgen.textfile import extension, open_bytes

_SAFE: Any = {"resolve_entities": "internal", "no_network": True, "remove_comments": True, "remove_pis": True}
# Trados embeds the whole original file as one text. Before 2.11, allowing that also unbounds libxml2's entities.
_SAFE["huge_tree"] = etree.LIBXML_VERSION >= (2, 11)


def root_tag(path: Path) -> str | None:
    """That of a file whose name ends in .xml."""
    if extension(path) != "xml":
        return None
    with open_bytes(path) as stream, suppress(etree.XMLSyntaxError):
        return local_name(next(etree.iterparse(stream, ["start"], **_SAFE))[1])
    return None


def local_name(element: Any) -> str:
    """The tag without its namespace."""
    return element.tag.rpartition("}")[2]


def read_xml(path: Path, *tags: str) -> Iterator[Any]:
    """Yields each element that has one of `tags`, in any namespace, from a plain or compressed XML file.

    It is an lxml element, with its `sourceline` and its ancestors, and is emptied once the next is asked for.
    No other file or address is opened. Bad XML raises a `CondgenError` with the place.
    """
    with open_bytes(path) as stream:
        try:
            for _, element in etree.iterparse(stream, tag=[f"{{*}}{tag}" for tag in tags], **_SAFE):
                yield element
                element.clear(keep_tail=True)
                while (earlier := element.getprevious()) is not None and earlier.tag == element.tag:
                    element.getparent().remove(earlier)
        except etree.XMLSyntaxError as error:
            raise CondgenError(
                f"{path}:{max(error.lineno or 1, 1)}: not valid XML: {error.msg}. Mend it, or export the file again."
            ) from None
