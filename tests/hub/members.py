"""Members that speak to a switchboard by hand, without a worker or a federation behind them."""

import asyncio

from fedexec.pki.certificates import CERTIFICATE_FILE
from fedexec.pki.folders import MemberFolder, read_certificate
from fedexec.transport.dial_out.dialling import dial
from fedexec.transport.dial_out.messages import Request
from fedexec.transport.dial_out.route import Route
from harness.processes import PATIENCE


def member(folder):
    return MemberFolder(folder, read_certificate(folder / CERTIFICATE_FILE).role).current()


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


def dialled(address, membership, **request):
    return dial(Route.to_join(address), membership, Request(**request))


def ask(address, membership, **request):
    async def reply():
        async with dialled(address, membership, **request) as (_, answer):
            return answer

    return run(reply())
