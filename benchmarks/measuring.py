"""What the benchmarks share."""

import time

# Runs the command, and then prints its peak memory.
WITH_PEAK = """
import atexit, re
from pnp_sv.cli import main
atexit.register(lambda: print(re.search("VmHWM.*", open("/proc/self/status").read())[0]))
main()
"""


def timed(function, *arguments):
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started
