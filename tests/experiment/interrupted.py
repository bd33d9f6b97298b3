"""Runs the pipeline, and signals itself as it is about to open or publish a chosen file.

usage: interrupted.py SIGNAL PATTERN ARGUMENTS...
"""

import fnmatch
import os
import signal
import sys

from adats_jax.main import main

name, pattern, *arguments = sys.argv[1:]


def watch(event, details):
    global pattern
    if event in ("open", "os.rename") and fnmatch.fnmatch(f"{event} {details[event == 'os.rename']}", pattern):
        pattern = ""
        os.kill(os.getpid(), signal.Signals[name])


sys.addaudithook(watch)
sys.exit(main(arguments))
