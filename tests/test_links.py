"""Real daemons over links that a proxy cuts, throttles and counts."""

import shutil

import pytest

from tests.helpers import eventually
from tests.proxy import proxy_every_link

BALLAST_BYTES = 1_000_000
PAYLOAD_BYTES = BALLAST_BYTES + 404


async def proxied(make_fleet, peers, ballast=True, **settings):
    fleet = make_fleet(peers, **{"codec": "none"} | settings)
    for folder in fleet.folders if ballast else []:
        (folder.path / "ballast").write_text(str(BALLAST_BYTES))
    return fleet, await proxy_every_link(fleet)


async def test_only_the_weights_cross_the_wire(make_fleet):
    fleet, proxies = await proxied(
        make_fleet, 2, updates=50, failure_timeout_s=10, algorithm="localized-sam"
    )
    for folder in fleet.folders:  # trained, so that the optimizer's state is as large
        task = folder.path / "tiny_task.py"
        trained = 'net.ballast = nn.Parameter(torch.rand(int((HERE / "ballast").read_text()) // 4))'
        lines = [
            f"        {trained}" if "register_buffer" in s else s
            for s in task.read_text().split("\n")
        ]
        task.write_text("\n".join(lines))
    fleet.start()
    final = await fleet.finished()
    assert final["bytes_sent"] == 9 * PAYLOAD_BYTES
    on_the_wire = sum(proxy.forwarded_bytes for proxy in proxies.values())
    assert 1 < on_the_wire / (10 * PAYLOAD_BYTES) < 1.01  # nine hops, and the final model
    assert (fleet.folders[0].path / "state" / "visit").stat().st_size > 2 * BALLAST_BYTES


async def coded(make_fleet, peers, **settings):
    """A trained model of about a megabyte, under the delta codec."""
    fleet, proxies = await proxied(make_fleet, peers, False, codec="delta", **settings)
    for folder in fleet.folders:
        task = folder.path / "tiny_task.py"
        layers = "nn.Linear(8, 500), nn.Linear(500, 500), nn.Linear(500, 3)"
        task.write_text(task.read_text().replace("nn.Linear(8, 3)", layers))
    return fleet, proxies


async def test_coded_hops_count_the_bytes_that_cross_the_wire(make_fleet):
    fleet, proxies = await coded(make_fleet, 2, updates=100, failure_timeout_s=10)
    fleet.start()
    final = await fleet.finished()
    model_bytes = len(fleet.folders[0].store.load().copy.weights)
    on_the_wire = sum(proxy.forwarded_bytes for proxy in proxies.values()) - model_bytes
    assert 1 < on_the_wire / final["bytes_sent"] < 1.04
    assert final["bytes_sent"] < 19 * model_bytes / 8
    assert all(len(list(folder.path.glob("state/reference-*"))) == 1 for folder in fleet.folders)


@pytest.mark.parametrize("harm", ["wiped", "garbled"])
async def test_a_harmed_reference_is_got_round_within_the_hand_off(make_fleet, harm):
    fleet, _ = await coded(make_fleet, 2, updates=60, failure_timeout_s=10)
    fleet.switch("hold", 1)
    fleet.start()
    await eventually(lambda: (fleet.folders[1].path / "held").exists())
    state = fleet.folders[0].path / "state"
    (reference,) = state.glob("reference-*")
    reference.write_bytes(bytes(reference.stat().st_size))
    if harm == "wiped":
        shutil.rmtree(state)
    fleet.switch("hold", on=False)
    final = await fleet.finished()
    assert (final["hops"], final["reroutes"], final["takeovers"]) == (11, 0, 0)


async def test_a_transfer_of_many_timeouts_completes_while_bytes_move(make_fleet):
    fleet, proxies = await proxied(make_fleet, 2, updates=10)
    proxies[0, 1].bytes_per_s = BALLAST_BYTES / 8  # eight failure timeouts
    fleet.start()
    final = await fleet.finished()
    assert (final["hops"], final["reroutes"], final["takeovers"]) == (1, 0, 0)


async def test_a_stream_cut_halfway_leaves_the_model_with_its_sender(make_fleet):
    fleet, proxies = await proxied(make_fleet, 2, updates=20)
    proxies[0, 1].reset_after_bytes = BALLAST_BYTES / 2
    fleet.start()
    final = await fleet.finished()
    assert final["reroutes"] == 1
    assert [(v.peer, v.updates) for v in fleet.visits()] == [(0, 5), (1, 10), (0, 15), (1, 20)]


async def test_a_lost_acknowledgement_makes_no_second_walk(make_fleet):
    fleet, proxies = await proxied(make_fleet, 3, updates=50)
    for callee in (1, 2):
        proxies[0, callee].mute_after_bytes = BALLAST_BYTES / 2
        fleet.switch("hold", callee)
    fleet.start()
    await eventually(lambda: "the hand-off to" in fleet.log(0))
    fleet.switch("hold", on=False)
    await fleet.finished()
    assert [visit.updates for visit in fleet.visits()] == list(range(5, 51, 5))


async def test_a_split_pauses_the_small_side_and_a_blackout_pauses_all(make_fleet):
    fleet, proxies = await proxied(make_fleet, 3, ballast=False, updates=1000)
    fleet.switch("slow")
    fleet.start()
    await fleet.hold_at(1)
    for pair, proxy in proxies.items():
        if 1 in pair:
            proxy.flowing.clear()
    fleet.switch("hold", on=False)
    stranded = await fleet.until(1, lambda status: status["state"] == "paused")
    await fleet.until(0, lambda status: status["updates"] > stranded["updates"] + 20)

    for proxy in proxies.values():
        proxy.flowing.clear()
    paused = [await fleet.until(peer, lambda s: s["state"] == "paused") for peer in fleet.everyone]
    fleet.switch("slow", on=False)
    for proxy in proxies.values():
        proxy.flowing.set()
    final = await fleet.finished()
    newest = max(status["updates"] for status in paused)
    assert [v.updates for v in fleet.visits() if v.updates > newest] == list(
        range(newest + 5, 1001, 5)
    )
    assert not final["unseen"]


async def test_a_nat_that_forgets_idle_connections_delays_no_hop(make_fleet):
    fleet, proxies = await proxied(make_fleet, 2, ballast=False, updates=20)
    proxies[0, 1].forget_after_s = 1.5
    fleet.switch("hold", 1)
    fleet.start()
    await fleet.until(1, lambda status: status["training"])
    heartbeats = proxies[0, 1].forwarded_bytes
    await eventually(lambda: proxies[0, 1].forwarded_bytes > heartbeats + 800)  # over 3 s of them
    fleet.switch("hold", on=False)
    assert (await fleet.finished())["reroutes"] == 0
