"""Runs a command, and writes what it took as JSON. Usage: watch.py RESULT SECONDS COMMAND...

Linux counts a parent's memory in its child's peak, so the parent has to be a process as small as this one.
"""

import json
import os
import signal
import sys
import time


def main(result: str, seconds: str, *command: str) -> None:
    began = time.perf_counter()
    process = os.posix_spawn(command[0], command, os.environ, setpgroup=0, setsigdef=[signal.SIGPIPE])
    for number in (signal.SIGALRM, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os.killpg(process, signal.SIGKILL))
    signal.setitimer(signal.ITIMER_REAL, float(seconds))
    _, status, usage = os.wait4(process, 0)
    wall, cpu = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
    with open(result, "w") as file:
        json.dump([wall, cpu, usage.ru_maxrss * 1024 / 1e6, os.waitstatus_to_exitcode(status)], file)


if __name__ == "__main__":
    main(*sys.argv[1:])
