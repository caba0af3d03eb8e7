"""Parses user-supplied XML with entity declarations rejected, under size and depth limits."""

from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder, XMLParser
from xml.parsers import expat

from synvis.errors import SynvisError

MAX_XML_BYTES = 256 << 20
MAX_XML_DEPTH = 100
_CHUNK_BYTES = 1 << 18
_PARSE_ERRORS = (ParseError, expat.ExpatError, ValueError, LookupError)


def _reject_entity(name: str, *_: Any) -> None:
    raise ValueError(f"it declares the entity {name}; remove its DOCTYPE")


def _validate_content(content: bytes) -> None:
    """Raise ValueError if `content` is too large or declares an entity, before any expansion."""
    if len(content) > MAX_XML_BYTES:
        raise ValueError(f"it exceeds the XML limit of {MAX_XML_BYTES >> 20} MiB")
    # Every encoding that expat accepts spells markup in ASCII, except UTF-16, which has NUL bytes.
    if b"<!ENTITY" in content or b"\0" in content:
        parser = expat.ParserCreate()
        parser.EntityDeclHandler = _reject_entity
        parser.Parse(content, True)


def _validate_depth(root: Element) -> None:
    elements = [root]
    for _ in range(MAX_XML_DEPTH):
        if not (elements := [child for element in elements for child in element]):
            return
    raise ValueError(f"it exceeds the XML nesting limit of {MAX_XML_DEPTH} levels")


def parse_document(content: bytes, name: str) -> Element:
    """Return the root element of `content`. `name` is for error messages."""
    try:
        _validate_content(content)
        parser = XMLParser()
        parser.feed(content)
        root = parser.close()
        if content.count(b"<") > MAX_XML_DEPTH:
            _validate_depth(root)
    except _PARSE_ERRORS as error:
        raise SynvisError(f"{name} cannot be read as XML: {error}") from error
    return root


def iterate_children(content: bytes, name: str) -> Iterator[Element]:
    """Yield each child of the root element of `content`, without holding the whole tree."""
    builder = TreeBuilder()
    document, parser = builder.start("document", {}), XMLParser(target=builder)
    try:
        _validate_content(content)
        for start in range(0, len(content) or 1, _CHUNK_BYTES):
            parser.feed(content[start : start + _CHUNK_BYTES])
            if is_final := start + _CHUNK_BYTES >= len(content):
                parser.close()
            for root in document:
                _validate_depth(root)
                complete_count = len(root) if is_final else max(len(root) - 1, 0)
                yield from root[:complete_count]
                del root[:complete_count]
    except _PARSE_ERRORS as error:
        raise SynvisError(f"{name} cannot be read as XML: {error}") from error
