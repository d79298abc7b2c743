"""A real scheduler and two worker processes, on loopback."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, LocalCluster

import pnp_sv as ps
from tests.helpers import gaussian, observe, photo

PHYSICS = ps.ShiftVaryingBlur(np.array([[gaussian(5, 0.8), gaussian(5, 1.1)]]), (21, 400))
Y = observe(PHYSICS, photo(404)[160:185], noise=0.01)[1]


def prior_that_logs(folder, fatal):
    """Writes down each arrival in a worker. With ``fatal``, one worker dies in its second block."""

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


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_cluster_that_loses_a_worker_gives_the_local_result(run, tmp_path):
    PHYSICS.save("scope.safetensors")
    for name, image in {"a": Y, "b": np.stack([Y, Y[::-1]]), "c": 2 * Y}.items():
        ps.write_image(f"in/{name}.tif", image)
    command = ["deblur", "in", "--psf", "scope.safetensors", "--memory", "2MB", "--iterations", 2]
    run(*command, "-o", "local")

    def lazy(fatal):
        solver = ps.HQSplitting(PHYSICS, prior_that_logs(tmp_path, fatal), iterations=1)
        return ps.reconstruct_blocks(solver, Y, memory="1.1MB")

    expected = lazy(fatal=False).compute()
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **settings) as cluster, Client(cluster) as client:
        run(*command, "--scheduler", cluster.scheduler_address, "-o", "cluster")
        workers = client.run(os.getpid).values()
        np.testing.assert_allclose(lazy(fatal=True).compute(), expected, atol=1e-5)

    assert (tmp_path / "killed").exists()
    arrivals = [path.read_text() for pid in workers for path in tmp_path.glob(f"arrived-{pid}")]
    assert set(arrivals) == {"x"}
    for name in "abc":
        local, remote = (ps.read_image(Path(f, f"{name}.tif")).data for f in ("local", "cluster"))
        np.testing.assert_allclose(remote, local, atol=1e-4)
