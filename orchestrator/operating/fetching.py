"""A run's model, from whichever peer has the newest."""

import asyncio

from peer.folder import Folder
from peer.protocol.values import Stamp
from peer.transport.generated import rwpeer_pb2 as pb
from peer.transport.remote import Remote, best_answer, best_status, remotes_of

_STALL_S = 60  # the peer may have to import torch, and to read gigabytes


async def fetch_model(folder: Folder, run_number: int, via: str | None = None) -> tuple[str, bytes]:
    """What it is, for people, and its safetensors file. Run 0 is the present one."""

    async def export(remote: Remote, without_file: bool = True) -> list[pb.Exported]:
        wanted, parts = pb.Wanted(run_number=run_number, without_file=without_file), []
        async with remote.calling() as stub, asyncio.timeout(_STALL_S) as deadline:
            async for part in stub.Export(wanted):
                parts.append(part)
                deadline.reschedule(asyncio.get_running_loop().time() + _STALL_S)
        return parts

    async def stamp(remote: Remote) -> Stamp:
        await remote.status()  # a host that is down shows sooner in this
        header = (await export(remote))[0]
        return Stamp(header.stamp.updates, header.stamp.final)

    run_number = run_number or (await best_status(folder, via))[1]["run"]  # a host may lag
    source, _ = await best_answer(remotes_of(folder, via), stamp, lambda s: s.final, lambda s: s)
    parts = await export(source, without_file=False)
    return f"{parts[0].about} from {source.member.name}", b"".join(part.chunk for part in parts)
