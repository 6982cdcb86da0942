import itertools
import statistics

import pytest

from orchestrator.outages import Change, Outages
from peer.errors import UserError
from peer.settings import Settings

NAMES = tuple(f"peer-{i}" for i in range(20))


def changes(count, **settings):
    return list(itertools.islice(Outages(Settings(**settings), NAMES).changes(), count))


@pytest.mark.parametrize(
    "settings",
    [
        {"offline_share": 0.3, "mean_down_s": 30},
        {"offline_share": 0.3, "mean_up_s": 70},
        {"mean_up_s": 70, "mean_down_s": 30},
    ],
)
def test_the_share_is_offline_at_any_time_for_the_mean_times(settings):
    since_s, offline, spells_s = {}, set(), {True: [], False: []}
    for at_s, together in itertools.groupby(changes(8006, **settings), lambda change: change.at_s):
        for change in together:
            (offline.remove if change.up else offline.add)(change.peer)
            spells_s[not change.up].append(at_s - since_s.get(change.peer, 0))
            since_s[change.peer] = at_s
        assert len(offline) == 6
    assert statistics.mean(spells_s[False]) == pytest.approx(30, rel=0.06)
    assert statistics.mean(spells_s[True]) == pytest.approx(70, rel=0.06)


def test_the_seed_fixes_the_schedule():
    first, again, other = (changes(50, offline_share=0.3, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_listed_outages_may_overlap_or_never_end():
    assert changes(9, outages="peer-1@5-20, Peer-1@10-30s, peer-2@7.5") == [
        Change(5, 1, up=False),
        Change(7.5, 2, up=False),
        Change(30, 1, up=True),
    ]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"offline_share": 0.5}, "leave 10 of 20 peers"),
        ({"offline_share": 0.01}, "none of the 20 peers"),
        ({"outages": "peer-1@9-3"}, "not NAME@START-END"),
        ({"outages": "per-1@9"}, "Did you mean 'peer-1'"),
        ({"mean_down_s": 9}, "needs offline_share or mean_up_s"),
        ({"offline_share": 0.1, "mean_down_s": 9, "mean_up_s": 9}, "Give two of"),
    ],
)
def test_a_bad_schedule_is_named(settings, cause):
    with pytest.raises(UserError, match=cause):
        changes(1, **settings)
