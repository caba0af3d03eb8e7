"""Decodes image files to 8-bit RGB, with EXIF orientation applied and alpha over white."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pillow_heif
import pyarrow as pa
from PIL import ExifTags, Image, ImageCms, ImageFile, JpegImagePlugin, PngImagePlugin

from synvis.errors import ImageError
from synvis.images.value_ranges import ValueRanges, measure_extent, scale_to_uint8
from synvis.kernels.resize import render_view
from synvis.kernels.view import View

MAX_PIXELS = 210_000_000
_MAX_GPU_PIXELS = 16_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF", "PPM")
_PNG_BIT_DEPTH = slice(24, 25)
_MAX_PNG_TEXT_BYTES = 64 << 20
_BYTE_SWAPPED_MODES = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B", "RGB;16N": "RGB;16B"}
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener(thumbnails=False, decode_threads=1)
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
# Pillow rejects a text chunk or ICC profile over 1 MB by default, but editors write larger ones.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = _MAX_PNG_TEXT_BYTES
# Keeps each image in one block of memory, which Arrow can then share without a copy.
Image.core.set_use_block_allocator(1)
warnings.filterwarnings("ignore", module=r"PIL\.")


def _open_image(data: bytes) -> ImageFile.ImageFile:
    if not data:
        raise ImageError("empty: the file has no bytes")
    oversized_message = f"oversized: more than {MAX_PIXELS // 10**6} megapixels"
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise ImageError(oversized_message) from None
    except Image.UnidentifiedImageError:
        format_names = "JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP, TIFF or Netpbm"
        raise ImageError(f"not an image: no {format_names}") from None
    if image.width * image.height > MAX_PIXELS:
        raise ImageError(oversized_message)
    return image


def _get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of `image`, from 1 to 8."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return int(orientation) if orientation in _TRANSPOSE_BY_ORIENTATION else 1
    except Exception:  # corrupt metadata must not fail a valid image
        return 1


def _has_deep_greyscale(image: Image.Image) -> bool:
    return image.mode.startswith(("F", "I"))


def _read_greyscale_values(image: Image.Image) -> np.ndarray:
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", None)
    if image.mode == "I" and tags and tags.get(ExifTags.Base.SampleFormat, (1,)) == (1,):
        return values.view(np.uint32)  # Pillow has only signed 32-bit pixels
    return values


def _convert_to_rgb(image: Image.Image, value_ranges: ValueRanges | None) -> Image.Image:
    if _has_deep_greyscale(image):
        grey = scale_to_uint8(values := _read_greyscale_values(image), value_ranges)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with contextlib.suppress(ImageCms.PyCMSError):  # fall back to naive CMYK conversion
            source_profile, srgb_profile = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, source_profile, srgb_profile, outputMode="RGB")
                or image
            )
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def convert_to_oriented_rgb(
    image: Image.Image, value_ranges: ValueRanges | None = None
) -> Image.Image:
    """Convert `image` to 8-bit RGB and apply its EXIF orientation."""
    image.load()
    orientation = _get_orientation(image)  # after load(), which transposes a TIFF
    image = _convert_to_rgb(image, value_ranges)
    return image if orientation == 1 else image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])


def _get_raw_mode(tile: ImageFile._Tile) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _has_16_bit_colour(image: ImageFile.ImageFile) -> bool:
    tiles = () if image.format == "JPEG" else image.tile
    return bool(tiles) and all(_get_raw_mode(tile) in _BYTE_SWAPPED_MODES for tile in tiles)


def _read_16_bit_colour(data: bytes) -> np.ndarray:
    """Decode 16-bit RGB. Pillow keeps only the high bytes; a byte-order swap yields the low."""
    high = np.asarray(convert_to_oriented_rgb(_open_image(data)), np.uint16)
    image = _open_image(data)
    for index, tile in enumerate(image.tile):
        mode = _BYTE_SWAPPED_MODES[_get_raw_mode(tile)]
        args = (mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode
        image.tile[index] = tile._replace(args=args)
    return np.asarray(high << 8 | np.asarray(convert_to_oriented_rgb(image)))


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except Exception as error:  # Pillow's plugins raise many exception types on corrupt data
        cause = "truncated" if "truncated" in str(error).lower() else "corrupt"
        raise ImageError(f"{cause}: {error or type(error).__name__}") from error


def decode_image(
    data: bytes, min_side: int | None = None, value_ranges: ValueRanges | None = None
) -> Image.Image:
    """Decode the first frame of `data` as RGB. Raises ImageError, with the cause, if invalid.

    With `min_side`, a JPEG is downscaled while decoding, to no less than that many pixels a side.
    `value_ranges` scales an image with over 8 bits per channel; by default, its own values do.
    """
    with _translate_errors():
        image = _open_image(data)
        if min_side:
            image.draft(None, (min_side, min_side))
        if _has_16_bit_colour(image):
            return Image.fromarray(scale_to_uint8(_read_16_bit_colour(data), value_ranges))
        return convert_to_oriented_rgb(image, value_ranges)


def measure_file_extent(data: bytes) -> np.ndarray:
    """Return the `measure_extent` of the image file `data`. An 8-bit image is not decoded."""
    if data.startswith(b"\x89PNG") and data[_PNG_BIT_DEPTH] != b"\x10":
        return measure_extent(None)
    with _translate_errors():
        image = _open_image(data)
        if _has_16_bit_colour(image):
            return measure_extent(_read_16_bit_colour(data))
        return measure_extent(_read_greyscale_values(image) if _has_deep_greyscale(image) else None)


def decode_views(
    data: bytes,
    views: Sequence[View],
    outputs: Sequence[np.ndarray],
    value_ranges: ValueRanges | None = None,
) -> tuple[int, int]:
    """Decode `data` and render its `views` into `outputs`. Returns the image's (height, width)."""
    render_views(image := decode_image(data, None, value_ranges), views, outputs)
    return image.height, image.width


def render_views(image: Image.Image, views: Sequence[View], outputs: Sequence[np.ndarray]) -> None:
    """Render each of `views` of the RGB `image` into its uint8 [height, width, 3] in `outputs`."""
    rgbx = pa.array(image).values.to_numpy().reshape(image.height, image.width, 4)
    for view, output in zip(views, outputs, strict=True):
        render_view(rgbx, view, output)


def measure_level_range(data: bytes) -> int:
    """Return the largest range of any channel of the image file `data`, alpha included."""
    image = decode_image(data)
    ranges = [np.ptp(image.getextrema(), axis=1).max()]
    if (original := _open_image(data)).has_transparency_data:  # such as a white logo
        ranges.append(np.ptp(original.convert("RGBA").getchannel("A").getextrema()))
    return int(max(ranges))


def read_quantization_table(data: bytes) -> list[int] | None:
    """Return the first quantization table of the image file `data`, or None if it is no JPEG."""
    return next(iter(getattr(_open_image(data), "quantization", {}).values()), None)


class GpuJpeg(NamedTuple):
    data: bytes  # without EXIF and XMP segments, whose orientation only some decoders apply
    size: tuple[int, int]  # height and width, with `orientation` applied
    orientation: int


def prepare_gpu_jpeg(data: bytes) -> GpuJpeg | None:
    """Parse the header of `data`. Returns None unless nvJPEG would match `decode_image` on it."""
    try:
        image = _open_image(data)
    except Exception:
        return None
    if not (
        isinstance(image, JpegImagePlugin.JpegImageFile)
        and JpegImagePlugin.get_sampling(image) >= 0  # three components: 4:4:4, 4:2:2 or 4:2:0
        and image.info.get("adobe_transform") != 0  # the components are YCbCr, not RGB
        and image.layer[0][0] != ord("R")
        and image.width * image.height <= _MAX_GPU_PIXELS
        and data.endswith(b"\xff\xd9")  # nvJPEG does not report truncation
        and image.format == "JPEG"  # in an MPO file, that marker ends another frame
    ):
        return None
    for name, content in image.applist:
        if name == "APP1":
            data = data.replace(b"\xff\xe1" + (len(content) + 2).to_bytes(2) + content, b"", 1)
    orientation = _get_orientation(image)
    return GpuJpeg(data, image.size if orientation > 4 else image.size[::-1], orientation)
