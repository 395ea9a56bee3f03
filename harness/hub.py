"""`fedexec hub`, and the real servers that stand around it at hospitals. All keep to loopback."""

import contextlib
import re
import socket
import subprocess
import sys
from pathlib import Path

import portpicker

from harness.processes import PATIENCE, ROOT, wait_for

_NGINX = """
daemon off;
master_process off;
pid nginx.pid;
error_log error.log;
events {}
http {
    access_log access.log;
    client_body_temp_path temp; proxy_temp_path temp;
    fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    %s
}
"""


class Hub:
    """Listens on a free port, and on the same one after a restart.

    Without a launcher it is a new Python, as it is for a user. `constants` is as for a `Worker`.
    """

    def __init__(self, folder, certs, launcher=None, constants=None):
        self.port, self.metrics_port = 0, 0
        self._certs, self._launcher, self._constants = certs, launcher, constants or {}
        self._log = folder / f"hub-{portpicker.pick_unused_port()}.log"
        self.start()

    @property
    def url(self):
        return f"wss://127.0.0.1:{self.port}/"

    @property
    def output(self):
        return self._log.read_text()

    def start(self):
        argv = ["hub", "--certs", str(self._certs), "--port", str(self.port)]
        argv += ["--metrics-port", str(self.metrics_port)]
        self._log.write_text("")
        if self._launcher:
            start = ("harness.workers:serve", argv, self._constants)
            self.process = self._launcher.start(*start, log=self._log)
        else:
            with self._log.open("a") as log:
                command = [sys.executable, "-m", "fedexec", *argv]
                self.process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)
        pattern = r"Metrics are at \S+:(\d+)/.*listening on \S+:(\d+)\n"
        ports = wait_for(lambda: re.search(pattern, self.output, re.S), "the hub's port")
        self.metrics_port, self.port = map(int, ports.groups())

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def nginx(program, folder, hub_port, certs):
    """Yields the port of an nginx that ends TLS with `certs`, set up as `deploy/` has it."""
    port, site = portpicker.pick_unused_port(), (ROOT / "deploy/hub/nginx.conf").read_text()
    for old, new in {
        "listen 443": f"listen 127.0.0.1:{port}",
        "127.0.0.1:8480": f"127.0.0.1:{hub_port}",
        "/etc/ssl/hub.example/fullchain.pem": f"{certs}/cert.pem",
        "/etc/ssl/hub.example/privkey.pem": f"{certs}/key.pem",
    }.items():
        assert old in site
        site = site.replace(old, new)
    (folder / "nginx.conf").write_text(_NGINX % site)
    with _serving([program, "-p", folder, "-c", "nginx.conf", "-e", "error.log"], port):
        yield port


@contextlib.contextmanager
def tinyproxy(program, folder, login, *connect_ports):
    """Yields the port of a proxy that wants that login, and connects only to those ports."""
    port, settings = portpicker.pick_unused_port(), Path(folder, "tinyproxy.conf")
    settings.write_text(
        f"Listen 127.0.0.1\nPort {port}\nTimeout 600\nBasicAuth {login.replace(':', ' ')}\n"
        f'LogFile "{folder}/tinyproxy.log"\nLogLevel Connect\n'
        + "".join(f"ConnectPort {allowed}\n" for allowed in connect_ports)
    )
    with _serving([program, "-d", "-c", settings], port):
        yield port


@contextlib.contextmanager
def _serving(command, port):
    def answers():
        assert process.poll() is None, f"{command[0]} has ended."
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    process = subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL)
    try:
        wait_for(answers, command[0])
        yield
    finally:
        process.kill()
        process.wait(PATIENCE)
