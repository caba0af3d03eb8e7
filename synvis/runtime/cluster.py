"""Connecting to Ray, querying the cluster's resources, and running tasks."""

import atexit
import contextlib
import functools
import json
import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tqdm import tqdm

from synvis.errors import require
from synvis.runtime import autoscaler
from synvis.runtime.logs import capture_warnings
from synvis.runtime.progress import report_progress

logger = logging.getLogger(__name__)

HEAD_NODE_RESOURCE = "node:__internal_head__"
_POLL_INTERVAL_SECONDS = 30


class Capacity(NamedTuple):
    current: int
    maximum: int  # at the autoscaler's limit


@contextlib.contextmanager
def _suppress_native_logs() -> Iterator[None]:
    """Discard file descriptor 2, where Ray's C++ core logs regardless of Python's log level."""
    stderr_copy = os.dup(2)
    with open(os.devnull, "w") as null:
        os.dup2(null.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(stderr_copy, 2)
        os.close(stderr_copy)


def connect_ray() -> None:
    """Connect to the running cluster, or start a local Ray instance for this process."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # Ray Data logs a spurious error
    warnings.filterwarnings("ignore", module=r"ray\.")
    with _suppress_native_logs():
        import ray

        ray.init(include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
    atexit.register(ray.shutdown)  # Ray's exit hook would first sleep to flush worker logs
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug(f"Connected to Ray, with resources {ray.cluster_resources()}")


def silence_ray_data() -> None:
    """Disable Ray Data's progress bars and console logging."""
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    # Ray Data still writes its log file in Ray's session directory.
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":
            handler.setLevel(logging.CRITICAL)


@functools.cache
def _get_node_types(gcs_address: str) -> dict[str, autoscaler.NodeType]:
    import ray

    local_node_id = ray.get_runtime_context().get_node_id()
    if any(
        node["NodeID"] == local_node_id and HEAD_NODE_RESOURCE in node["Resources"]
        for node in ray.nodes()
    ):
        return autoscaler.read_node_types(gcs_address)
    head_task = ray.remote(num_cpus=0, resources={HEAD_NODE_RESOURCE: 0.001})(
        autoscaler.read_node_types
    )
    return dict(ray.get(head_task.remote(gcs_address)))


def get_worker_types() -> dict[str, dict[str, float]]:
    """Return the resources of each node type that the autoscaler may add."""
    connect_ray()
    import ray

    types = _get_node_types(ray.get_runtime_context().gcs_address)
    return {name: node_type.resources for name, node_type in types.items() if node_type.max_workers}


@functools.cache
def _get_autoscaler_limits(gcs_address: str) -> dict[str, float]:
    from ray._private.state import state

    reported_limits = state.get_max_resources_from_cluster_config()  # only hosted Ray reports them
    return dict(reported_limits or autoscaler.compute_resource_limits(_get_node_types(gcs_address)))


@functools.cache
def get_driver_reservation(resource: str) -> float:
    """Return the amount of `resource` reserved by `ray job submit --entrypoint-num-*`."""
    config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    if not (submission := config.get("metadata", {}).get("job_submission_id")):
        return 0
    from ray.experimental.internal_kv import _internal_kv_get

    # Ray's client for this record needs the dashboard, which only the head can reach.
    record = _internal_kv_get(f"_ray_internal_job_info_{submission}", namespace="job")
    return float(json.loads(record or "{}").get(f"entrypoint_num_{resource.lower()}s") or 0)


def get_capacity(resource: str) -> Capacity:
    """Return the current and maximum amounts of `resource` available to this job's workers."""
    connect_ray()
    import ray

    current, reserved = ray.cluster_resources().get(resource, 0), get_driver_reservation(resource)
    limit = _get_autoscaler_limits(ray.get_runtime_context().gcs_address).get(resource, 0)
    return Capacity(int(current - reserved), int(max(current, limit) - reserved))


@contextlib.contextmanager
def log_resource_wait(resource: str, amount: int = 1) -> Iterator[None]:
    """Log the wait time periodically while the cluster has less than `amount` of `resource`."""
    import ray

    stop_event, wait_start_time = threading.Event(), None

    def check_capacity() -> None:
        nonlocal wait_start_time
        if (available := get_capacity(resource).current) >= amount:
            wait_start_time = None
            return
        wait_start_time = wait_start_time or time.monotonic()
        elapsed = tqdm.format_interval(time.monotonic() - wait_start_time)
        required = f"{amount} {resource}{'s' * (amount > 1)}"
        launch_status = autoscaler.format_launch_status(ray.get_runtime_context().gcs_address)
        logger.info(
            f"Waiting for nodes with {required}, {available} so far, for {elapsed}{launch_status}"
        )

    def poll_capacity() -> None:
        while not stop_event.wait(_POLL_INTERVAL_SECONDS):
            check_capacity()

    check_capacity()
    threading.Thread(target=poll_capacity, daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()


def has_cluster() -> bool:
    """Whether `connect_ray` would join an existing cluster instead of starting a local one."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return True
    temp_directory = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    has_local_cluster = os.path.exists(os.path.join(temp_directory, "ray", "ray_current_cluster"))
    return os.environ.get("RAY_ADDRESS", "auto" if has_local_cluster else "local") != "local"


def require_shared_paths(*locations: str | None) -> None:
    """Reject any local path in `locations` that a current or future node cannot access."""
    paths = [path for path in locations if path and path.startswith("/") and os.path.exists(path)]
    if not paths or not has_cluster():
        return
    cpus = get_capacity("CPU")
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    find_missing_paths = ray.remote(num_cpus=0)(
        lambda: [path for path in paths if not os.path.exists(path)]
    )
    local_node_id = ray.get_runtime_context().get_node_id()
    node_ids = [n["NodeID"] for n in ray.nodes() if n["Alive"] and n["NodeID"] != local_node_id]
    result_refs = [
        find_missing_paths.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(n, soft=True)
        ).remote()
        for n in node_ids
    ]
    if not cpus.current and cpus.maximum:
        result_refs.append(
            find_missing_paths.options(num_cpus=1).remote()
        )  # makes the autoscaler add a worker
    with log_resource_wait("CPU", min(cpus.maximum, 1)):
        missing_by_node = ray.get(result_refs)
    for missing_paths in missing_by_node:
        missing_path = missing_paths and (
            os.path.dirname(missing_paths[0])
            if missing_paths[0].endswith(".partial")
            else missing_paths[0]
        )
        require(
            not missing_paths,
            f"{missing_path} is on this machine only; use a bucket or a shared file system",
        )


def _require_cpus() -> None:
    require(get_capacity("CPU").maximum, "the cluster has no CPUs for workers and cannot add any")


def resolve_gpu_count(device: str) -> int:
    """Return the maximum GPU count for the --device value `device`; 0 to run on CPUs."""
    _require_cpus()
    gpus = 0 if device == "cpu" else get_capacity("GPU").maximum
    require(gpus or device != "gpu", "the cluster has no GPUs and cannot add any")
    return gpus


def run_tasks[Result](
    stage: str,
    function: Callable[..., Result],
    shards: Sequence[Any],
    *shared_args: Any,
    gpu: bool = False,
    may_crash: bool = False,
) -> Iterator[Result]:
    """Yield `function(shard, *shared_args)` for each of `shards`, in order, using Ray tasks.

    With `gpu`, each task reserves a GPU, which `devices.get_torch_device` then returns. Without it
    or `may_crash`, a single shard runs in this process, which is faster than starting a worker.
    Warnings that a task logs are logged again in this process. `stage` labels the progress report.
    """
    if len(shards) <= (0 if gpu or may_crash else 1):
        yield from (function(shard, *shared_args) for shard in shards)
        return
    resolve_gpu_count("gpu" if gpu else "cpu")
    import ray

    def run_task(*arguments: Any) -> tuple[Result, list[str]]:
        return capture_warnings(lambda: function(*arguments))

    run_task.__name__ = run_task.__qualname__ = function.__name__  # Ray's name for the task
    # Ray terminates a GPU task's process by default, which frees the GPU's memory for the next job.
    task = ray.remote(num_cpus=1, num_gpus=int(gpu))(run_task)
    shared_refs = [ray.put(value) for value in shared_args]
    pending_refs = [task.remote(shard, *shared_refs) for shard in shards][::-1]
    with (
        log_resource_wait("GPU" if gpu else "CPU"),
        report_progress(stage, len(shards), "shards") as advance,
    ):
        try:
            while pending_refs:
                result, messages = ray.get(pending_refs.pop())
                for message in messages:
                    logger.warning(message)
                yield result
                del result  # a shard's arrays must not stay referenced during the next `ray.get`
                advance(1)
        finally:
            for pending_ref in pending_refs:
                ray.cancel(pending_ref)
