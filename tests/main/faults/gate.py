"""Takes a lease on a file, so that Linux holds up every other process that opens it until this one ends."""

import fcntl
import signal
import sys

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
with open(sys.argv[1], "rb") as file:
    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    print("the gate is shut", file=sys.stderr)
    signal.sigwait([signal.SIGIO])
    print("a reader is waiting", file=sys.stderr)
    signal.pause()
