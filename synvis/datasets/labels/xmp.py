"""Parses XMP packets, from sidecar files or from image headers."""

import codecs

from synvis.errors import SynvisError
from synvis.store import xml_files
from synvis.store.records import Record

KEYWORD_FIELDS = ("keywords", "subject")  # IPTC's and XMP's names for the same list
SIDECAR_LAYOUT = "XMP sidecars"
_MAX_PACKET_BYTES = 1 << 20
_DUBLIN_CORE = "{http://purl.org/dc/elements/1.1/}"
_HIERARCHICAL_SUBJECT = "{http://ns.adobe.com/lightroom/1.0/}hierarchicalSubject"
_LIST_ITEM = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}li"


def parse_packet(packet: bytes) -> Record:
    """Return the keywords, title and description in `packet`. Raise if it is invalid."""
    if len(packet) > _MAX_PACKET_BYTES:
        raise SynvisError(f"the XMP packet exceeds {_MAX_PACKET_BYTES:,} bytes")
    if not packet.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        packet = packet.strip(b"\0 \t\r\n")  # writers pad with NUL bytes
    root = xml_files.parse_document(packet, "the XMP packet")
    record: Record = {}
    for name in ("subject", "title", "description"):
        for element in root.iter(_DUBLIN_CORE + name):
            items = [item.text or "" for item in list(element.iter(_LIST_ITEM)) or [element]]
            if name == "subject":
                record |= dict.fromkeys(KEYWORD_FIELDS, items)
            else:  # the first item is in the default language
                record[name] = items[0]
    if "subject" not in record:
        for element in root.iter(_HIERARCHICAL_SUBJECT):
            items = [(item.text or "").rpartition("|")[2] for item in element.iter(_LIST_ITEM)]
            record |= dict.fromkeys(KEYWORD_FIELDS, items)
    return record
