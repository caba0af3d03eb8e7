"""The inference workers: they decode images, run the networks and write journal entries.

A worker returns a table for each chunk, with one row per image: `key`, `error`, and the messages
for the driver to log, `fallbacks` and `engines`.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.datasets import rows
from synvis.datasets.fetch import fetch_rows
from synvis.errors import ImageError, require
from synvis.images.decoding import GpuJpeg, decode_views, prepare_gpu_jpeg
from synvis.images.isolated_decoder import IsolatedDecoder
from synvis.images.quality import QUALITY_VIEW, measure_quality
from synvis.images.signatures import SIGNATURE_VIEW, compute_content_digest, compute_signatures
from synvis.images.value_ranges import ValueRanges
from synvis.jobs.extract.journal import Journal
from synvis.kernels import fallbacks
from synvis.kernels.view import View
from synvis.models.engines.kernel_engine import CPU_BATCH_SIZE
from synvis.models.feature_sets import FEATURE_SETS
from synvis.models.networks import Engine, Network
from synvis.runtime.devices import count_cores_per_gpu, get_torch_device, is_actor_restarted
from synvis.store import storage

_FLUSH_INTERVAL_SECONDS = 20
_MAX_ATTEMPTS = 6
_JPEG_HEADER_TYPE = pa.list_(pa.uint64())  # height, width, EXIF orientation and content digest


@dataclass(frozen=True)
class InferencePlan:
    networks: Sequence[Network]
    journal: Journal
    decoder: str = "cpu"  # a --decoder value
    signature_journal: Journal | None = None  # for duplicate detection
    quality_journal: Journal | None = None
    calibration_images: pa.Table | None = None  # which a GPU worker measures at start-up
    calibration_file: str = ""  # where it stores the result, for `decode_chunk` and the driver
    value_ranges: ValueRanges | None = None  # for images with over 8 bits per channel

    def get_views(self) -> list[View]:
        """Return the view of each network, then QUALITY_VIEW and SIGNATURE_VIEW if enabled."""
        views = [network.view for network in self.networks]
        views += [QUALITY_VIEW] * bool(self.quality_journal)
        return views + [SIGNATURE_VIEW] * bool(self.signature_journal)

    def read_calibration(self) -> dict[str, Any]:
        """Return the fields of the latest `Calibration`, or defaults until a worker stores one."""
        stored = self.calibration_file and storage.read_json(self.calibration_file)
        return stored or {"gpu_fraction": float(self.decoder == "gpu"), "rates": {}}

    def store_signatures(self, keys: Sequence[str], signatures: np.ndarray) -> None:
        if self.signature_journal:
            self.signature_journal.append(keys, {"sketch": signatures[:, None].view(np.uint8)})

    def store_quality(self, record_by_key: dict[str, np.ndarray]) -> None:
        if self.quality_journal and record_by_key:
            records = np.array(list(record_by_key.values()))[:, None].view(np.uint8)
            self.quality_journal.append(list(record_by_key), {"quality": records})

    def begin_attempt(self, stage: str, chunk: pa.Table) -> int:
        """Count an attempt of `stage` on `chunk`, since Ray would retry a crash indefinitely."""
        keys = chunk["key"].to_pylist()
        attempt = self.journal.record_attempt(stage, keys)
        require(
            attempt <= _MAX_ATTEMPTS,
            f"workers died {_MAX_ATTEMPTS} times on the images around {chunk['uri'][0]}, "
            "and not in the decoder; they may be out of memory. The same command resumes",
        )
        return attempt


def decode_batches(
    chunk: pa.Table,
    plan: InferencePlan,
    batch_size: int,
    gpu_fraction: float = 0,
    stage: str = "decode",
) -> Iterator[pa.Table]:
    """Decode `chunk` into tables of `batch_size` rows, with pixels for each network of `plan`.

    The other columns are the locator's, `error`, `fallbacks`, and for up to `gpu_fraction` of the
    rows `jpeg` and `jpeg_header`, a file for the GPU to decode. Pixels are null where `jpeg` or
    `error` is set.
    """
    views = plan.get_views()
    signatures: dict[str, np.ndarray] = {}
    quality_records: dict[str, np.ndarray] = {}
    with contextlib.closing(IsolatedDecoder()) as isolated_decoder:
        is_retry = plan.begin_attempt(stage, chunk) > 1
        decode: Callable[..., tuple[int, int]] = isolated_decoder if is_retry else decode_views
        files = fetch_rows(rows.from_table(chunk))
        for start in range(0, chunk.num_rows, batch_size):
            keys = chunk["key"].slice(start, batch_size)
            pixels = [np.empty((len(keys), *view.size, 3), np.uint8) for view in views]
            errors: list[str | None] = [None] * len(keys)
            jpeg_bytes, jpeg_sizes = pa.BufferOutputStream(), np.zeros(len(keys), np.int64)
            headers: list[list[int] | None] = [None] * len(keys)
            is_decoded = np.zeros(len(keys), bool)
            decoded_count = 0
            for index, data in zip(range(len(keys)), files, strict=False):
                try:
                    if isinstance(data, ImageError):
                        raise data
                    key, digest = keys[index].as_py(), compute_content_digest(data)
                    if index < gpu_fraction * len(keys) and (jpeg := prepare_gpu_jpeg(data)):
                        jpeg_sizes[index] = jpeg_bytes.write(jpeg.data)
                        headers[index] = [*jpeg.size, jpeg.orientation, digest]
                        continue
                    outputs = [array[decoded_count] for array in pixels]
                    size = decode(data, views, outputs, plan.value_ranges)
                    if plan.quality_journal:
                        quality_pixels = pixels[len(plan.networks)][decoded_count]
                        quality_records[key] = measure_quality(data, digest, size, quality_pixels)
                    if plan.signature_journal:
                        thumbnails = pixels[-1][decoded_count, None]
                        signatures[key] = compute_signatures([digest], [size], thumbnails)[0]
                    is_decoded[index] = True
                    decoded_count += 1
                except ImageError as error:
                    errors[index] = rows.escape_invalid_utf8(str(error))
            columns = {
                **{name: chunk[name].slice(start, batch_size) for name in rows.LOCATOR_COLUMNS},
                "error": pa.array(errors, pa.string()),
                "jpeg": _create_file_column(jpeg_bytes.getvalue(), jpeg_sizes),
                "jpeg_header": pa.array(headers, _JPEG_HEADER_TYPE),
                "fallbacks": _repeat_messages(fallbacks.get_fallback_messages(), len(keys)),
            }
            for network, array in zip(plan.networks, pixels, strict=False):
                columns[network.table] = _create_pixel_column(array[:decoded_count], is_decoded)
            yield pa.table(columns)
    if signatures:
        plan.store_signatures(list(signatures), np.stack(list(signatures.values())))
    plan.store_quality(quality_records)


def _repeat_messages(messages: Iterable[str], count: int) -> pa.Array:
    return pa.repeat(pa.scalar(list(messages), pa.list_(pa.string())), count)


def _create_pixel_column(pixels: np.ndarray, is_valid: np.ndarray) -> pa.Array:
    """Wrap `pixels` as an Arrow column without copying. Null rows occupy no bytes."""
    offsets = np.append(0, np.cumsum(is_valid)) * int(np.prod(pixels.shape[1:]))
    return pa.LargeListArray.from_arrays(offsets, pixels.reshape(-1), mask=pa.array(~is_valid))


def _create_file_column(data: pa.Buffer, sizes: np.ndarray) -> pa.Array:
    """Wrap `data`, the concatenation of files of `sizes`, as a column. A size of 0 is null."""
    validity, offsets = np.packbits(sizes > 0, bitorder="little"), np.append(0, sizes.cumsum())
    buffers = [pa.py_buffer(validity), pa.py_buffer(offsets), data]
    return pa.Array.from_buffers(pa.large_binary(), len(sizes), buffers)


def decode_chunk(chunk: pa.Table, plan: InferencePlan) -> pa.Table:
    """Decode `chunk` for the networks of `plan`: the CPU stage that feeds `GpuWorker`."""
    gpu_fraction = 0 if plan.decoder == "cpu" else plan.read_calibration()["gpu_fraction"]
    return pa.concat_tables(decode_batches(chunk, plan, chunk.num_rows, gpu_fraction))


def measure_chunk(chunk: pa.Table, plan: InferencePlan) -> None:
    """Store the signatures and quality records of `chunk`, without running `plan`'s networks."""
    for _ in decode_batches(chunk, replace(plan, networks=()), CPU_BATCH_SIZE):
        pass


def _compute_finite_mask(values: np.ndarray) -> np.ndarray:
    """Compute `isfinite(values).all(1)` on the bits, since numpy is slow in half precision."""
    bits = f"u{values.itemsize}"
    infinity = np.array(np.inf, values.dtype).view(bits)
    return np.asarray((values.view(bits) << 1).max(axis=1) < infinity << 1)  # without the sign


class _JournalWriter:
    """Buffers outputs for the journal, and records the status of each image."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._keys: list[str] = []
        self._outputs: list[dict[str, np.ndarray]] = []
        self._last_flush_time = time.monotonic()
        self._error_by_key: dict[str, str | None] = {}
        self.fallbacks: set[str] = set()  # fallback messages from the decoding process

    def record_failures(self, decoded: pa.Table) -> None:
        failed = decoded.select(["key", "error"]).drop_null()
        self._error_by_key.update(zip(*failed.to_pydict().values(), strict=True))

    def add_outputs(self, keys: Sequence[str], outputs: dict[str, np.ndarray]) -> None:
        finite_mask = np.all(list(map(_compute_finite_mask, outputs.values())), axis=0)
        for key, is_finite in zip(keys, finite_mask, strict=True):
            self._error_by_key[key] = (
                None if is_finite else "overflow: the network's output is not finite"
            )
        self._keys += [key for key in keys if self._error_by_key[key] is None]
        if not finite_mask.all():
            outputs = {name: values[finite_mask] for name, values in outputs.items()}
        self._outputs.append(outputs)
        if time.monotonic() - self._last_flush_time > _FLUSH_INTERVAL_SECONDS:
            self._flush_outputs()

    def _flush_outputs(self) -> None:
        if self._keys:
            merged = {n: np.concatenate([o[n] for o in self._outputs]) for n in self._outputs[0]}
            self._journal.append(self._keys, merged)
        self._keys, self._outputs, self._last_flush_time = [], [], time.monotonic()

    def close(self) -> pa.Table:
        """Flush the buffer, and return the status table."""
        self._flush_outputs()
        errors = pa.array(self._error_by_key.values(), pa.string())
        fallback_messages = _repeat_messages(
            self.fallbacks.union(fallbacks.get_fallback_messages()), len(errors)
        )
        engine_messages = _repeat_messages(fallbacks.get_engine_messages(), len(errors))
        return pa.table(
            {
                "key": list(self._error_by_key),
                "error": errors,
                "fallbacks": fallback_messages,
                "engines": engine_messages,
            }
        )


class Worker:
    """Runs the networks of `plan` on `device`."""

    def __init__(self, plan: InferencePlan) -> None:
        self.plan = plan
        self.device = "cpu"
        self._engines: list[Engine] = []
        self._load_lock, self._inference_semaphore = threading.Lock(), threading.Semaphore(1)

    def _cast_outputs(self, values: np.ndarray, stored_type: str) -> np.ndarray:
        with np.errstate(over="ignore"):
            return values.astype(stored_type, copy=False)

    def run_networks(self, pixels: Sequence[Any]) -> dict[str, np.ndarray]:
        """Return each network's outputs for its batch in `pixels`, cast to the stored dtype."""
        networks = self.plan.networks
        with self._load_lock:  # lazy, so that retrying only corrupt files loads no network
            self._engines = self._engines or [
                network.create_engine(self.device) for network in networks
            ]
        engines = zip(networks, self._engines, pixels, strict=True)
        with self._inference_semaphore:
            outputs = {network.table: engine(batch) for network, engine, batch in engines}
        return {
            name: self._cast_outputs(values, FEATURE_SETS[name].stored_type)
            for name, values in outputs.items()
        }

    def embed_pixels(self, decoded: pa.Table, writer: _JournalWriter) -> None:
        """Run the networks on the pixels in `decoded`, and pass the results to `writer`."""
        writer.record_failures(decoded)
        writer.fallbacks.update(pc.list_flatten(decoded["fallbacks"]).unique().to_pylist())
        keys = decoded["key"].filter(decoded[self.plan.networks[0].table].is_valid()).to_pylist()
        if keys:
            pixels = [
                pc.list_flatten(decoded[network.table])
                .to_numpy()
                .reshape(-1, *network.view.size, 3)
                for network in self.plan.networks
            ]
            writer.add_outputs(keys, self.run_networks(pixels))


class CpuWorker(Worker):
    """Reads, decodes and infers on one core, so that no pixels cross between processes."""

    def __call__(self, chunk: pa.Table) -> pa.Table:
        writer = _JournalWriter(self.plan.journal)
        for decoded in decode_batches(chunk, self.plan, CPU_BATCH_SIZE):
            self.embed_pixels(decoded, writer)
        return writer.close()


class GpuWorker(Worker):
    """Infers on the output of `decode_chunk`. Calls are concurrent, except in the networks."""

    def __init__(self, plan: InferencePlan) -> None:
        super().__init__(plan)
        self.device, self._can_decode = get_torch_device(), True
        if self.device == "cuda":  # one call copies its pixels while another computes
            self._inference_semaphore = threading.Semaphore(2)
        if plan.calibration_images and (self.device == "cuda" or plan.decoder == "gpu"):
            self._calibrate_decoder(plan.calibration_images)  # while the first chunks decode

    def _calibrate_decoder(self, images: pa.Table) -> None:
        from synvis.jobs.extract import calibration

        plan = self.plan
        if is_actor_restarted() and not plan.read_calibration()["rates"]:
            fallbacks.report_fallback("A GPU worker died", "at start-up", "decoding on the CPU")
            result = calibration.Calibration(0, {})
        else:
            result = calibration.calibrate_decoder(
                plan.decoder,
                calibration.read_decodable_files(images) or calibration.read_sample_jpegs(),
                [network.view for network in plan.networks],
                self.run_networks,
                self.device,
                count_cores_per_gpu(),
            )
        self._can_decode = result.gpu_fraction > 0
        storage.write_json(plan.calibration_file, result._asdict())

    def _cast_outputs(self, values: np.ndarray, stored_type: str) -> np.ndarray:
        """Cast with torch: numpy gives the same float16 values, but too slowly for a GPU."""
        import torch

        return torch.from_numpy(values).to(getattr(torch, stored_type)).numpy()

    def _embed_jpegs(self, jpeg_rows: pa.Table, writer: _JournalWriter) -> bool:
        """Decode `jpeg_rows` on the device and embed them. Returns False if the decoder fails."""
        from synvis.images.gpu_decoding import render_jpegs

        keys, headers = jpeg_rows["key"].to_pylist(), jpeg_rows["jpeg_header"].to_pylist()
        jpegs = [
            GpuJpeg(cell.as_buffer(), (height, width), orientation)
            for cell, (height, width, orientation, _) in zip(
                jpeg_rows["jpeg"], headers, strict=True
            )
        ]
        try:
            pixels = render_jpegs(jpegs, self.plan.get_views(), self.device)
            if self.plan.quality_journal:
                thumbnails = pixels.pop(len(self.plan.networks)).cpu().numpy()
                records = [
                    measure_quality(jpeg.data, header[-1], jpeg.size, thumbnail)
                    for jpeg, header, thumbnail in zip(jpegs, headers, thumbnails, strict=True)
                ]
                self.plan.store_quality(dict(zip(keys, records, strict=True)))
        except (RuntimeError, ValueError, ImageError) as error:  # one corrupt file fails the batch
            fallbacks.report_fallback("The GPU rejected a batch of JPEGs", error, "the CPU for it")
            return False
        if self.plan.signature_journal:
            digests, sizes = [header[-1] for header in headers], [jpeg.size for jpeg in jpegs]
            thumbnails = pixels.pop().cpu().numpy()
            self.plan.store_signatures(keys, compute_signatures(digests, sizes, thumbnails))
        batches = [tensor.numpy() if self.device == "cpu" else tensor for tensor in pixels]
        writer.add_outputs(keys, self.run_networks(batches))
        return True

    def __call__(self, decoded: pa.Table) -> pa.Table:
        is_retry = self.plan.begin_attempt("infer", decoded) > 1  # the decoder may have crashed
        writer = _JournalWriter(self.plan.journal)
        self.embed_pixels(decoded, writer)
        jpeg_rows = decoded.select([*rows.LOCATOR_COLUMNS, "jpeg", "jpeg_header"])
        if decoded["jpeg"].null_count:
            jpeg_rows = jpeg_rows.filter(decoded["jpeg"].is_valid())
        if len(jpeg_rows) and (
            is_retry or not self._can_decode or not self._embed_jpegs(jpeg_rows, writer)
        ):
            for batch in decode_batches(jpeg_rows, self.plan, len(jpeg_rows), stage="fallback"):
                self.embed_pixels(batch, writer)
        return writer.close()
