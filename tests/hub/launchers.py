"""Ways for the launcher to start `fedexec`. Importing this must run no TensorFlow op."""

import os

from fedexec.cli.main import main
from fedexec.transport.channels import addresses
from fedexec.worker.streaming_service import StreamingService


def is_local_host(host):
    """Takes `localhost` for another machine, so that a proxy is used without leaving this one."""
    return host == "127.0.0.1" or addresses.is_unix(host)


def at_a_hospital(argv, variables):
    os.environ.update(variables)
    addresses.is_local_host = is_local_host
    return main(argv)


def with_every_caller_afar(argv, _):
    addresses.is_local_host = lambda host: False
    return main(argv)


def claiming_to_be_south(argv):
    start = StreamingService.__init__
    StreamingService.__init__ = lambda self, runtime, name: start(self, runtime, "south")
    return main(argv)
