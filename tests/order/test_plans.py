"""Seeded properties of the order, with no files: plans only see row counts."""

import json
import random
from collections import Counter
from itertools import accumulate, islice, pairwise

import numpy as np
import pytest

from rowfeed._core import Shuffle
from rowfeed._order.interleaving import Interleaving, quotas
from rowfeed._order.lanes import TAILS
from rowfeed._order.mixing import MixEpoch
from rowfeed._order.plan import EpochPlan, Share
from rowfeed._order.position import Position
from rowfeed._order.quotas import Proportions
from rowfeed._order.state import State


def random_groups(rng):
    """Even, uneven, empty and giant row groups."""
    size = rng.choice([lambda: 16, lambda: rng.randrange(40), lambda: rng.choice([0, 0, 1, 1, 2, 3, 5, 300])])
    return np.array([size() for _ in range(rng.choice([1, 2, 7, 8, 9, 15, 16, 17, 40]))])


def random_share(rng, tails=TAILS):
    """All lanes of a job, as if one rank had them."""
    lanes = rng.choice([1, 2, 3, 4, 7, 8, 64, rng.randint(1, 64)])
    return Share.of(0, 1, lanes, lanes * rng.choice([1, 2, 3, 8]), rng.choice(tails))


def rows_in(parts, group_rows):
    """The rows' numbers in file order, as they are served."""
    firsts, result = list(accumulate(group_rows.tolist(), initial=0)), []
    for part in parts:
        assert all(0 <= start < stop <= group_rows[group] for group, start, stop in part.pieces)
        rows = [firsts[group] + row for group, start, stop in part.pieces for row in range(start, stop)]
        order = np.arange(len(rows), dtype=np.int32)
        if part.key is not None:
            Shuffle(order, 0, part.key).run()
        assert 0 <= part.start < part.stop <= len(rows)
        result += [rows[place] for place in order[part.start : part.stop]]
    return result


def plain_lanes(group_rows, seed, window_rows, stripes=0):
    return lambda plan: [
        rows_in(parts, group_rows) for parts in plan.parts(group_rows, seed, window_rows, stripes=stripes)
    ]


def mix_epoch(sources, weights, seed, window_rows, plan, stripes=0):
    proportions = Proportions(plan.rows, [int(groups.sum()) for groups in sources], weights)
    return MixEpoch(proportions, sources, {}, seed, window_rows, plan, [stripes] * len(sources))


def mixed_lanes(sources, weights, seed, window_rows, stripes=0):
    def lanes(plan):
        epoch, result = mix_epoch(sources, weights, seed, window_rows, plan, stripes), []
        for lane in plan.share.lanes:
            rows = [iter(rows_in(epoch.parts(source, lane), groups)) for source, groups in enumerate(sources)]
            pattern = epoch.interleaving.sources(lane, plan.taken(lane, 0), plan.taken(lane, plan.steps)).tolist()
            result.append([(source, next(rows[source])) for source in pattern])
            assert not any(map(list, rows))
        return result

    return lanes


def steps_of(plan, lanes):
    """[steps, lanes, rows]"""
    by_lane = []
    for lane, rows in zip(plan.share.lanes, map(iter, lanes(plan)), strict=True):
        sizes = plan.lane_rows(lane, 0, plan.steps)
        assert sizes == [size for step in range(plan.steps) for size in plan.lane_rows(lane, step, step + 1)]
        by_lane.append([list(islice(rows, size)) for size in sizes])
        assert list(map(len, by_lane[-1])) == sizes
        assert not list(rows)
    return list(zip(*by_lane, strict=True))


def resized_epoch(rng, rows, lanes, epoch, tails=TAILS):
    """An epoch's global batches through random resizes and saves, and the cut with which it ended."""
    identity = {"rows": rows, "selection": "", "data": "", "shuffle": True, "seed": 0}
    position, batches, resizes = Position(epoch), [], rng.choice([0, 1, 2, 6])
    while True:
        plan = EpochPlan(rows, random_share(rng, tails), position)
        cut, left = plan.share.cut, rows - sum(map(len, batches))
        if cut.tail == "short" and left < cut.lanes * plan.steps:
            with pytest.raises(ValueError, match="tail='pad'"):
                plan.check()
            continue
        plan.check()
        steps = steps_of(plan, lanes)
        smallest = {"short": 1, "drop": cut.batch, "pad": 0}[cut.tail]
        assert all(smallest <= len(batch) <= cut.batch for step in steps for batch in step)
        done = rng.randint(0, plan.steps) if resizes else plan.steps
        batches += [[row for batch in step for row in batch] for step in steps[:done]]
        if done == plan.steps:
            return batches, cut
        position = State.from_dict(json.loads(json.dumps(State(identity, 1, plan.after(done)).as_dict()))).position
        assert steps_of(EpochPlan(rows, plan.share, position), lanes) == steps[done:]
        resizes -= 1


@pytest.mark.parametrize("seed", range(8))
def test_each_row_comes_once_through_any_resizes(seed):
    rng, stripes = random.Random(seed), [0, 0, 4, 64][seed % 4]
    for _ in range(50):
        group_rows = random_groups(rng)
        rows, lanes = (
            int(group_rows.sum()),
            plain_lanes(group_rows, rng.choice([None, 0, 5]), rng.choice([1, 7, 90]), stripes),
        )
        batches, cut = resized_epoch(rng, rows, lanes, rng.randrange(3))
        seen = [row for batch in batches for row in batch]
        assert len(set(seen)) == len(seen)
        assert 0 <= rows - len(seen) < (cut.lanes * cut.batch if cut.tail == "drop" else 1)


def test_a_ranks_lanes_are_the_same_on_every_world_size():
    rng = random.Random(0)
    for _ in range(30):
        group_rows = random_groups(rng)
        lanes, rows = plain_lanes(group_rows, 3, 50), int(group_rows.sum())
        whole = lanes(EpochPlan(rows, Share.of(0, 1, 12, 24, "pad"), Position()))
        for size in 2, 3, 12:
            shares = [Share.of(rank, size, 12, 24 // size, "pad") for rank in range(size)]
            assert [lane for share in shares for lane in lanes(EpochPlan(rows, share, Position()))] == whole


def test_windows_fit_their_size_and_span_eight_row_groups():
    rng = random.Random(1)
    for _ in range(200):
        group_rows = np.array([rng.randint(50_000, 200_000) for _ in range(rng.randint(1, 70))])
        window_rows, lanes = rng.choice([20_000, 500_000, 3_000_000]), rng.choice([1, 2, 5])
        plan = EpochPlan(int(group_rows.sum()), Share.of(0, 1, lanes, lanes, "pad"), Position())
        for parts in map(list, plan.parts(group_rows, rng.randrange(99), window_rows)):
            in_lane = Counter()
            for piece in (piece for part in parts for piece in part.pieces):
                in_lane[piece.group] += piece.rows
            # A lane's edge may leave it fewer rows of a group than it has windows.
            slivers = sum(rows < len(parts) for rows in in_lane.values())
            assert all(part.rows <= window_rows for part in parts)
            assert all(len(part.pieces) >= min(8, len(in_lane)) - slivers for part in parts)


def test_a_striped_window_takes_as_much_of_each_stripe_and_the_next_goes_on_from_there():
    group_rows = np.array([1000, 0, 37, 5363])
    plan = EpochPlan(6400, Share.of(0, 1, 2, 2, "pad"), Position())
    for parts in plan.parts(group_rows, 0, 640, stripes=64):
        windows = [set(rows_in([part], group_rows)) for part in parts]
        assert all(Counter(row // 100 for row in rows) == dict.fromkeys(range(64), 10) for rows in windows)
        for rows, following in pairwise(windows):
            assert {row // 100 * 100 + (row + 10) % 100 for row in rows} == following


def test_only_row_groups_on_a_cut_are_opened_by_two_lanes():
    group_rows = np.random.default_rng(0).integers(1, 1000, 500)
    plan = EpochPlan(int(group_rows.sum()), Share.of(0, 1, 64, 64, "pad"), Position())
    opened = [{piece.group for part in parts for piece in part.pieces} for parts in plan.parts(group_rows, 0, 3000)]
    assert 500 <= sum(map(len, opened)) <= 500 + 63


def test_a_hundred_billion_rows_are_only_counted():
    group_rows = np.full(1000, 100_000_000)
    first = EpochPlan(10**11, Share.of(0, 1024, None, 4096, "short"), Position())
    resized = EpochPlan(10**11, Share.of(999, 1000, None, 4096, "short"), first.after(first.steps - 10))
    left = 10**11 - 1024 * 4096 * (first.steps - 10)
    assert sum(part.rows for part in resized.parts(group_rows, 0, 1 << 20)[0]) == left // 1000


@pytest.mark.parametrize(("seed", "stripes"), [(0, 0), (1, 0), (2, 4), (3, 64)])
def test_a_mix_uses_up_each_source_before_any_row_comes_again(seed, stripes):
    rng = random.Random(seed)
    for _ in range(8):
        sources = [np.append(random_groups(rng), rng.randint(1, 9)) for _ in range(rng.randint(1, 5))]
        weights, rows = [rng.choice([1, 3, 10, 99]) for _ in sources], rng.choice([1, 40, 257, 600])
        lanes = mixed_lanes(sources, weights, rng.choice([None, 0, 5]), rng.choice([1, 7, 90]), stripes)
        counts = [np.zeros(groups.sum(), int) for groups in sources]
        for epoch in range(4):
            for batch in resized_epoch(rng, rows, lanes, epoch, ("short", "pad"))[0]:
                for source, row in batch:
                    counts[source][row] += 1
                assert all(np.ptp(each) <= 1 for each in counts)
            drawn = [int(each.sum()) for each in counts]
            assert sum(drawn) == (epoch + 1) * rows
            assert np.abs(drawn - np.array(weights) / sum(weights) * sum(drawn)).max() <= 1.5


def test_a_mix_that_drops_its_tail_omits_less_than_a_global_batch():
    rng = random.Random(0)
    lanes = mixed_lanes([np.array([100, 900]), np.array([50] * 20)], [2, 1], 0, 64)
    for epoch in range(25):
        batches, cut = resized_epoch(rng, 500, lanes, epoch, ["drop"])
        seen = [row for batch in batches for row in batch]
        assert 0 <= 500 - len(seen) < cut.lanes * cut.batch
        assert max(Counter(seen).values(), default=0) <= 2
        if epoch < 3:
            assert len(set(seen)) == len(seen)


def test_a_mix_holds_its_proportions_in_every_stretch_of_every_lane():
    rng = random.Random(0)
    for _ in range(100):
        weights = [rng.randint(1, 100) for _ in range(rng.choice([2, 3, 4, 8]))]
        lanes, size, depth = rng.choice([1, 3, 64]), rng.randint(1, 500), (len(weights) - 1).bit_length()
        deal = Interleaving([size] * lanes, quotas(weights, lanes * size), rng.randrange(9))
        pattern = np.array([deal.sources(lane, 0, size) for lane in range(lanes)])
        for source, weight in enumerate(weights):
            drawn = np.cumsum(np.insert(pattern == source, 0, False, axis=1), axis=1)
            assert (deal.drawn(source, np.arange(size + 1)[:, None]) == drawn.T).all()
            excess = drawn - np.arange(size + 1) * weight / sum(weights)
            assert np.ptp(excess, axis=1).max() < 2 * depth
            # Lanes do not err in the same direction.
            assert np.abs(excess.sum(axis=0)).max() < (2 if depth == 1 else depth + lanes**0.5)


@pytest.mark.parametrize(("weights", "size"), [([99, 1], 10), ([7, 2, 1], 3), ([2, 1], 50)])
def test_a_lanes_roundings_cancel_over_epochs(weights, size):
    drawn, epochs, rows = np.zeros(64), 200, 64 * size
    for epoch in range(epochs):
        totals = np.subtract(quotas(weights, (epoch + 1) * rows), quotas(weights, epoch * rows)).tolist()
        drawn += Interleaving([size] * 64, totals, epoch).drawn(len(weights) - 1, np.full(64, size))
    assert np.abs(drawn - epochs * size * weights[-1] / sum(weights)).max() < epochs**0.5


def test_the_lanes_of_a_mix_decode_only_their_own_rows_but_where_an_epoch_ends():
    plan = EpochPlan(1_000_000, Share.of(0, 1, 16, 16, "pad"), Position(1))
    epoch = mix_epoch([np.full(3000, 501), np.full(70, 501)], [1, 1], 0, 4000, plan)
    for source in 0, 1:
        decoded = sum(part.window_rows for lane in range(16) for part in epoch.parts(source, lane))
        assert 500_000 <= decoded < 500_000 * 1.06


def test_a_mix_is_exact_beyond_64_bit_products():
    sources, rows = [np.array([10, 20, 7]), np.full(9, 10**9), np.array([50])], 10**18 + 1
    start = EpochPlan(rows, Share.of(0, 1, 3, 3, "pad"), Position(7))
    plan = EpochPlan(rows, Share.of(0, 1, 2, 2, "pad"), start.after(start.steps - 100))
    epoch = mix_epoch(sources, [2, 1, 1], 0, 100, plan)
    pattern = np.concatenate([epoch.interleaving.sources(lane, 0, plan.taken(lane, plan.steps)) for lane in (0, 1)])
    rows_left = Counter(row for lane in (0, 1) for row in rows_in(epoch.parts(0, lane), sources[0]))
    assert len(pattern) == 299
    assert rows_left.total() == (pattern == 0).sum() == pytest.approx(150, abs=3)
    assert max(rows_left.values()) - min(rows_left.values()) <= 2
