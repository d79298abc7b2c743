"""A scheduler, its workers and the command, each a process of its own, on loopback."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
from distributed import Client

import pnp_sv as ps
from pnp_sv.pipeline.blocks.executors import workers_at
from tests.helpers import gaussian, observe, photo

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")

RUNS = int(os.environ.get("CLUSTER_RUNS", "2"))
PHYSICS = ps.ShiftVaryingBlur(np.array([[gaussian(5, 0.8), gaussian(5, 1.1)]]), (21, 400))
Y = observe(PHYSICS, photo(404)[160:185], noise=0.01)[1]


def prior_that_logs(folder, fatal):
    """Return a prior that logs its arrival in each worker. If ``fatal``, it kills one of them."""

    class Prior:
        def __init__(self):
            self.calls = 0

        def __setstate__(self, state):
            self.calls = 0
            with (folder / f"arrived-{os.getpid()}").open("a") as file:
                file.write("x")

        def __call__(self, x, sigma):
            self.calls += 1
            if fatal and self.calls == 2 and not (folder / "killed").exists():
                (folder / "killed").mkdir()
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.1 * fatal)  # Leaves work for the other worker to take.
            return x.clamp(0.1, 0.9)

    return Prior()


def until(condition):
    for _ in range(30000):
        if outcome := condition():
            return outcome
        time.sleep(0.01)
    raise TimeoutError


@pytest.fixture
def cluster(tmp_path):
    """A client, and a function that brings its cluster up to two workers and gives their ids."""
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    local += ["--scheduler-file", tmp_path / "scheduler.json"]
    # A worker that is still importing when its peer is killed gets the solver sent again.
    preloads = ["--preload", "pnp_sv.pipeline.blocks.tasks", "--preload", "pnp_sv.physics.public"]

    def address():
        with suppress(OSError, ValueError):
            return json.loads((tmp_path / "scheduler.json").read_text())["address"]

    with ExitStack() as running:

        def start(*arguments):
            command = [sys.executable, "-m", "dask", *arguments, *local]
            process = running.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            running.callback(process.kill)

        def two_workers():
            for _ in range(2 - len(client.nthreads())):
                start("worker", "--no-nanny", "--nthreads", "1", *preloads)
            client.wait_for_workers(2, timeout=300)
            return client.run(os.getpid)

        start("scheduler", "--port", "0")
        client = running.enter_context(Client(until(address)))
        yield client, two_workers


def test_the_command_outlives_a_worker_while_another_client_is_connected(run, cluster):
    client, two_workers = cluster
    PHYSICS.save("scope.safetensors")
    holed = np.where(np.arange(400) == 7, np.nan, 2 * Y)
    for name, image in {"a": Y, "b": np.stack([Y, Y[::-1]]), "c": holed}.items():
        ps.write_image(f"in/{name}.tif", image)
    command = ["deblur", "in", "--psf", "scope.safetensors", "--memory", "2MB", "--iterations", "2"]
    notes = run(*command, "-o", "local").stderr.splitlines()
    assert any("21 NaN" in note for note in notes)
    command = [sys.executable, "-m", "pnp_sv", *command, "--scheduler", client.scheduler.address]

    def busy_worker(finished):
        if process.poll() is not None:
            return True
        if len(list(Path().glob(f"{folder}/*/*.block"))) < finished:
            return None
        return [worker for worker, tasks in client.processing().items() if tasks]

    for folder in range(RUNS):
        workers = two_workers()
        with subprocess.Popen(
            [*command, "-o", str(folder)], stderr=subprocess.PIPE, text=True
        ) as process:
            victims = until(lambda: busy_worker(folder % 5))  # noqa: B023
            assert process.poll() is None, process.stderr.read()
            os.kill(workers[victims[0]], signal.SIGKILL)
            stderr = process.communicate()[1]
        assert process.returncode == 0, stderr
        assert sorted(stderr.splitlines()) == sorted(notes)
        for name in "abc":
            local, remote = (
                ps.read_image(f"{place}/{name}.tif").data for place in ("local", folder)
            )
            np.testing.assert_allclose(remote, local, atol=1e-4)


def test_a_result_that_is_lost_with_its_worker_is_made_again_in_silence(cluster, caplog):
    client, two_workers = cluster
    workers = two_workers()
    client_logger = logging.getLogger("distributed.client")
    client_logger.addHandler(caplog.handler)
    with workers_at(client.scheduler.address) as executor:
        future = executor.client.submit(os.getpid, pure=False)
        first = future.result()
        # The stopped worker receives the request for its result, and dies before it answers.
        os.kill(first, signal.SIGSTOP)
        threading.Timer(1, os.kill, (first, signal.SIGKILL)).start()
        assert {first, future.result()} == set(workers.values())
    client_logger.removeHandler(caplog.handler)
    assert "gather" not in caplog.text


def test_a_lazy_array_outlives_a_worker_and_tells_its_notes(cluster, tmp_path, caplog):
    holed = np.where(np.arange(400) == 7, np.nan, Y)

    def lazy(fatal):
        solver = ps.HQSplitting(PHYSICS, prior_that_logs(tmp_path, fatal), iterations=1)
        return ps.reconstruct_blocks(solver, holed, memory="1.5MB")

    expected, workers = lazy(fatal=False).compute(scheduler="sync"), cluster[1]().values()
    with pytest.warns(UserWarning, match="21 NaN"):
        result = lazy(fatal=True).compute()
    np.testing.assert_allclose(result, expected, atol=1e-5)
    assert (tmp_path / "killed").exists()
    arrivals = [path.read_text() for pid in workers for path in tmp_path.glob(f"arrived-{pid}")]
    assert set(arrivals) == {"x"}
    assert "Failed to serialize" not in caplog.text


def test_a_lost_scheduler_is_named(cluster):
    client, _ = cluster
    with workers_at(client.scheduler.address) as workers:
        pid = client.run_on_scheduler(lambda: os.getpid())
        threading.Timer(1, os.kill, (pid, signal.SIGKILL)).start()
        for _ in range(2):  # While a task waits, and before the next image.
            with pytest.raises(ConnectionError, match="lost the cluster's scheduler"):
                ps.pipeline.deblur_image(ps.Image(Y, "YX"), ps.Wiener(PHYSICS), workers=workers)
