"""Parses a JSON array of objects incrementally, so that memory does not grow with its length."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from synvis.errors import SynvisError

HEAD_BYTES = 1000  # the length of a prefix that suffices for `is_object_array`
_CHUNK_BYTES = 1 << 20
_ARRAY_START = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*\{")
_DELIMITER = re.compile(r"\s*(?:,\s*(?=\S)|(\]))")


def is_object_array(content: bytes) -> bool:
    """Return whether `content` starts as a JSON array of objects."""
    return bool(_ARRAY_START.match(content[:HEAD_BYTES]))


def iterate_items(read: Callable[[int], bytes], name: str, suffix: str = "") -> Iterator[Any]:
    """Yield the items of the non-empty array at the first "[" of the stream that `read` reads.

    Only `suffix` and whitespace may follow the array. `name` is for error messages.
    """
    decode_chunk = codecs.getincrementaldecoder("utf-8-sig")().decode
    decode_item = json.JSONDecoder().raw_decode
    line_offset = 0
    try:
        text = decode_chunk(read(max(_CHUNK_BYTES, HEAD_BYTES)))
        index = text.index("{", text.index("["))
        while True:
            try:
                item, end = decode_item(text, index)
                if not (delimiter := _DELIMITER.match(text, end)):
                    raise json.JSONDecodeError("Expecting ',' and an item, or ']'", text, end)
            except json.JSONDecodeError:  # the item may continue in the next chunk
                if not (chunk := read(max(_CHUNK_BYTES, len(text) - index))):
                    raise
                line_offset += text.count("\n", 0, index)
                text, index = text[index:] + decode_chunk(chunk), 0
                continue
            yield item
            index = delimiter.end()
            if delimiter[1]:
                break
        while chunk := read(_CHUNK_BYTES):
            text += decode_chunk(chunk)
        if (text[index:] + decode_chunk(b"", True)).strip() != suffix:
            raise json.JSONDecodeError("Extra data", text, index)
    except UnicodeDecodeError as error:
        raise SynvisError(f"{name} is not UTF-8 text; save it as UTF-8 ({error})") from error
    except json.JSONDecodeError as error:
        line_number = line_offset + error.lineno
        raise SynvisError(f"{name}: not JSON ({error.msg}: line {line_number})") from error
    except (ValueError, RecursionError) as error:
        raise SynvisError(f"{name}: not JSON ({error})") from error
