"""Rounds with 100 ms of delay, and through partitions: python -m benchmarks.slow_network.

It needs root, and Debian's iproute2, nftables, vde-switch and vde-wirefilter. The coordinator and
the far worker each run in a new network namespace, and nothing leads out of the two.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROUND_TRIP_MS = 100
ROUNDS = 30
TIMEOUT = 5
NEAR, FAR = "192.0.2.1", "192.0.2.2"
_TOOLS = ("unshare", "nsenter", "ip", "nft", "vde_switch", "wirefilter")


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextlib.contextmanager
def running(*command: Any, **options: Any) -> Iterator[subprocess.Popen]:
    # The VDE programs end when their input does, so it is kept open.
    options.setdefault("stdout", subprocess.DEVNULL)
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition: Any) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("The link did not come up.")
        time.sleep(0.05)


def start_worker(stack: contextlib.ExitStack, prefix: list[str], *flags: Any) -> tuple[int, int]:
    """Returns its process ID and its port."""
    command = [*prefix, sys.executable, "-m", "fedexec", "worker", "--port", 0, *flags]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    process = stack.enter_context(running(*command, **options))
    return process.pid, int(process.stdout.readline().rpartition(":")[2])


def lay_link(stack: contextlib.ExitStack, folder: Path, far_pid: int) -> None:
    """Two tap devices with a delay between them, one of which moves to the far namespace."""

    def is_attached(device: str) -> bool:
        return "LOWER_UP" in subprocess.getoutput(f"ip link show {device}")

    for device in ("near", "far"):
        run(f"ip tuntap add {device} mode tap")
        run(f"ip link set {device} up")
    hub = folder / "hub"
    stack.enter_context(running("vde_switch", "--hub", "--tap", "near", "--sock", hub))
    wait_until(lambda: (hub / "ctl").exists() and is_attached("near"))
    stack.enter_context(running("wirefilter", "-v", f"{hub}:tap://far", "-d", ROUND_TRIP_MS // 2))
    wait_until(lambda: is_attached("far"))
    run(f"ip link set far netns {far_pid}")
    run(f"ip address add {NEAR}/30 dev near")
    run(f"nsenter --net --target {far_pid} ip address add {FAR}/30 dev far")
    run(f"nsenter --net --target {far_pid} ip link set far up")


def partition() -> None:
    run("nft add table inet cut")
    for hook, side in (("input", "iifname"), ("output", "oifname")):
        run(f"nft add chain inet cut {hook} {{ type filter hook {hook} priority 0 ; }}")
        run(f"nft add rule inet cut {hook} {side} near drop")


def heal() -> None:
    run("nft delete table inet cut")


def round_trip_seconds(port: int) -> float:
    def handshake() -> float:
        started = time.monotonic()
        socket.create_connection((FAR, port), timeout=10).close()
        return time.monotonic() - started

    return statistics.median(handshake() for _ in range(9))


def compare(addresses: dict[str, str], round_trip: float) -> bool:
    import tensorflow as tf

    import fedexec
    from harness.soak_model import build_process

    def bits(state: Any) -> list[bytes]:
        return [weight.tobytes() for weight in tf.nest.flatten(state.global_model_weights)]

    passed = True
    for hidden in (3200, 32):
        process, seconds, states = build_process(hidden), {}, {}
        for where, address in addresses.items():
            with fedexec.connect([address], insecure=True) as federation:
                clients, state, durations = federation.client_ids, process.initialize(), []
                for _ in range(ROUNDS):
                    state = process.next(state, clients).state
                    durations.append(federation.last_call.seconds)
                seconds[where], states[where] = statistics.median(durations), bits(state)
        extra = (seconds["far"] - seconds["near"]) / round_trip
        print(
            f"{sum(map(len, states['far'])) / 1e3:4.0f} kB of weights: "
            f"{seconds['near'] * 1e3:.0f} ms a round on loopback, {seconds['far'] * 1e3:.0f} ms "
            f"over the link, so {extra:.2f} round trips more"
        )
        passed &= states["far"] == states["near"]
    passed &= extra < 1.5  # For the small model, whose transfer takes no time.

    with fedexec.connect([addresses["far"]], insecure=True, timeout=TIMEOUT) as federation:
        expected = bits(process.next(state, clients).state)
        partition()
        (healing := threading.Timer(2, heal)).start()
        passed &= bits(process.next(state, clients).state) == expected
        healing.join()
        print(f"a partition of 2 s: the round took {federation.last_call.seconds:.1f} s")
        partition()
        try:
            process.next(state, clients)
            passed = False
        except fedexec.WorkerUnavailableError as error:
            print(f"a lasting partition, after {federation.last_call.seconds:.1f} s: {error}")
        heal()
        passed &= bits(process.next(state, clients).state) == expected
        print(f"once it had healed, the round took {federation.last_call.seconds:.1f} s")
    print("every result had the same bits" if passed else "FAILED")
    return passed


def main() -> int:
    if missing := [tool for tool in _TOOLS if shutil.which(tool) is None]:
        sys.exit(f"Not installed: {', '.join(missing)}.\n{__doc__}")
    if sys.argv[1:] != ["--inside"]:
        os.execvp("unshare", ["unshare", "--net", sys.executable, "-m", __spec__.name, "--inside"])
    if re.search(r"^\d+: (?!lo:).*,UP", subprocess.getoutput("ip link"), re.MULTILINE):
        sys.exit("This is not a new network namespace. Run the benchmark without arguments.")
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        os.environ.pop(name, None)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from harness.soak_model import write_site

    run("ip link set lo up")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        data = ["--data", write_site(folder / "site", seed=0), "--unrestricted"]
        _, near_port = start_worker(stack, [], *data)
        pid, port = start_worker(stack, ["unshare", "--net"], *data, "--host=0.0.0.0", "--insecure")
        lay_link(stack, folder, pid)
        round_trip = round_trip_seconds(port)
        print(f"a round trip takes {round_trip * 1e3:.0f} ms")
        addresses = {"near": f"127.0.0.1:{near_port}", "far": f"{FAR}:{port}"}
        return int(not compare(addresses, round_trip))


if __name__ == "__main__":
    sys.exit(main())
