import random
from collections import OrderedDict

import pytest

from compiler.ir.program import Access
from compiler.target import load_chip
from compiler.timing.l2 import L2Cache, Span, Visit


def hit_share(l2, address, nbytes):
    return l2.run([Access(nbytes)], [Span(address, nbytes)]).hit_shares[0]


def test_passes_over_more_than_it_holds_never_hit_and_passes_over_quarters_do():
    l2, whole = L2Cache(load_chip("910B2")), 302_000_000
    assert [hit_share(l2, 0, whole) for _ in range(4)] == [0, 0, 0, 0]
    l2 = L2Cache(load_chip("910B2"))
    shares = [hit_share(l2, quarter * whole // 4, whole // 4) for quarter in range(4) for _ in range(4)]
    assert sum(shares) / len(shares) == 0.75


def test_what_a_producer_wrote_hits_and_is_written_back_when_pushed_out():
    l2 = L2Cache(load_chip("910B2", {"l2.size_bytes": 6400}))
    assert l2.run([Access(written_bytes=3200)], [Span(0, 3200)]).write_back_bytes == 0
    assert hit_share(l2, 0, 3200) == 1
    assert l2.run([Access(6400)], [Span(10_000, 6400)]).write_back_bytes == 3200


@pytest.mark.parametrize("seed", range(5))
def test_it_agrees_with_an_lru_of_single_bytes(seed):
    generator, capacity = random.Random(seed), 512
    l2, lines = L2Cache(load_chip("910B2", {"l2.size_bytes": capacity})), OrderedDict()
    for _ in range(400):
        address, nbytes = generator.randrange(1000), generator.choice((16, 32, 64))
        found = sum(line in lines for line in range(address, address + nbytes))
        assert hit_share(l2, address, nbytes) == found / nbytes
        for line in range(address, address + nbytes):
            lines[line] = None
            lines.move_to_end(line)
        while len(lines) > capacity:
            lines.popitem(last=False)


@pytest.mark.parametrize("seed", range(5))
def test_warming_with_the_last_visits_leaves_what_all_of_them_would(seed):
    draw, chip = random.Random(seed), load_chip("910B2", {"l2.size_bytes": 6400})
    spans = [Span(400 * number, draw.randrange(1, 800)) for number in range(200)]
    visits = [Visit([Access(span.nbytes)], [span]) for span in draw.choices(spans, k=600)]
    whole, shortened = L2Cache(chip), L2Cache(chip)
    for visit in visits:
        whole.run(*visit)
    shortened.warm(visits)
    probes = visits[:-40:-1]
    found = [whole.run(*visit) for visit in probes]
    assert found == [shortened.run(*visit) for visit in probes] and {(0,), (1,)} <= {each.hit_shares for each in found}
