"""`splitlab worker` in a process of its own, here or in a network namespace that stands for another host."""

import contextlib
import os
import re
import shutil
import subprocess
import sys


@contextlib.contextmanager
def listening(*options, inside=()):
    """Yields the process, its address and the key that it printed."""
    command = [*inside, sys.executable, "-m", "splitlab", "worker", "--threads=1", "--listen=127.0.0.1:0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            banner = process.stdout.readline() + process.stdout.readline()
            yield process, *re.search(r'connect\("(.*)", key="?([^"]*)"?\)', banner).groups()
        finally:
            process.kill()


def why_no_namespaces():
    if not hasattr(os, "geteuid") or os.geteuid() != 0:
        return "network namespaces need root"
    if not (shutil.which("ip") and shutil.which("tc")):
        return "iproute2 is not installed"
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "this machine doesn't allow network namespaces"
    return None


ADDRESSES = "10.77.0.1", "10.77.0.2"


@contextlib.contextmanager
def two_hosts(rate):
    """Two namespaces joined only to each other, at `rate` each way. Yields a command prefix for each."""
    names = [f"splitlab{os.getpid()}{side}" for side in "ab"]

    def run(command):
        subprocess.run(command.split(), check=True)

    with contextlib.ExitStack() as stack:
        for name in names:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            run(f"ip -n {name} address add {address}/24 dev wire")
            run(f"ip -n {name} link set wire up")
            run(f"ip -n {name} link set lo up")
            run(f"tc -n {name} qdisc add dev wire root tbf rate {rate} burst 32kb latency 100ms")
        yield [["ip", "netns", "exec", name] for name in names]
