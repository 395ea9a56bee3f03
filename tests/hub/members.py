"""Members that speak to a switchboard by hand, without a worker or a federation behind them."""

import asyncio
import contextlib

import pytest

from fedexec.pki.certificates import CERTIFICATE_FILE
from fedexec.pki.folders import MemberFolder, read_certificate
from fedexec.transport.dial_out.dialling import DialError, dial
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


def refusal(address, membership, **request):
    with pytest.raises(DialError) as error:
        ask(address, membership, **request)
    return str(error.value)


@contextlib.asynccontextmanager
async def line(url, coordinator, worker, rung):
    """Both ends of a line to a worker that waits on `rung`."""
    name = worker.own.certificate.name
    async with contextlib.AsyncExitStack() as ends:
        calling = asyncio.create_task(
            ends.enter_async_context(dialled(url, coordinator, wants="call", worker=name))
        )
        answer = dialled(url, worker, wants="answer", worker=name, token=await rung.recv())
        far, _ = await ends.enter_async_context(answer)
        yield (await calling)[0], far
