"""A script that the embedded raylet runs in place of its two agents.

Each real agent would add half a second to every start. This imports only the standard library.
"""

import glob
import os
import signal
import socket
import sys
from contextlib import suppress


def dashboard_agent() -> None:
    """Wait for the raylet to exit, and then kill the other processes of its Unix session.

    The other agent, or a worker that was starting, would otherwise linger for a minute.
    """
    leader = int(os.environ["RAY_RAYLET_PID"])
    sys.stdin.read()
    if os.getsid(0) != leader:
        return
    for path in glob.glob("/proc/[0-9]*"):
        pid = int(os.path.basename(path))
        with suppress(OSError):
            if pid != os.getpid() and os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)
    os.killpg(0, signal.SIGKILL)  # the most that can be done without /proc


def runtime_env_agent(port_file: str, host: str, *real: str) -> None:
    """Listen for the raylet's first call, and then exec the real agent. The raylet retries."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as server:
        port = server.getsockname()[1]
        with open(f"{port_file}.new", "w") as file:
            file.write(str(port))
        os.rename(file.name, port_file)
        with server.accept()[0] as call:
            call.shutdown(socket.SHUT_WR)  # closing first keeps the port reserved, in TIME_WAIT
            while call.recv(1 << 16):
                pass
    os.execv(real[0], [*real, f"--runtime-env-agent-port={port}"])


if __name__ == "__main__":
    if sys.argv[1] == "dashboard":
        dashboard_agent()
    else:
        runtime_env_agent(*sys.argv[2:])
