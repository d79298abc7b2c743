"""What the benchmarks share."""

import subprocess
import time
from pathlib import Path

# Runs the command, and then prints its peak memory.
WITH_PEAK = """
import atexit, re
from pnp_sv.cli import main
atexit.register(lambda: print(re.search("VmHWM.*", open("/proc/self/status").read())[0]))
main()
"""


def unpack_release(commit, folder):
    """Put the package as it was at this commit into a folder."""
    archive = ["git", "-C", Path(__file__).parents[1], "archive", commit, "pnp_sv"]
    subprocess.run(["tar", "x"], input=subprocess.check_output(archive), cwd=folder, check=True)


def timed(function, *arguments):
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started
