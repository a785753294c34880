"""Schedules against ones that were worked out by hand."""

import pytest

import npusim
from npusim.host.pipeline import Chunk, play
from npusim.host.schedules import dual_pipe_v, one_by_one


def starts(turns):
    return " ".join(f"{own.turn.kind[0].upper()}{own.turn.chunk}.{own.turn.batch}@{own.start_us:g}" for own in turns)


def test_one_forward_one_backward():
    played = play([one_by_one(stage, 2, 3) for stage in range(2)], [Chunk(0, 1, 2), Chunk(1, 1, 2)], overlap=False)
    assert starts(played[0]) == "F0.0@0 F0.1@1 B0.0@4 F0.2@6 B0.1@7 B0.2@10"
    assert starts(played[1]) == "F1.0@1 B1.0@2 F1.1@4 B1.1@5 F1.2@7 B1.2@8"


def test_interleaved():
    chunks = [Chunk(number % 2, 1, 2) for number in range(4)]
    played = play([one_by_one(stage, 2, 2, chunks=2) for stage in range(2)], chunks, overlap=True)
    assert starts(played[0]) == "F0.0@0 F0.1@1 F2.0@2 F2.1@3 B2.0@6 B2.1@9 B0.0@11 B0.1@13"
    assert starts(played[1]) == "F1.0@1 F1.1@2 F3.0@3 B3.0@4 F3.1@6 B3.1@7 B1.0@9 B1.1@11"


@pytest.mark.parametrize(("stages", "batches", "each"), [(4, 4, 1), (8, 32, 1), (4, 8, 2), (4, 16, 3), (3, 6, 5)])
def test_the_bubble_of_even_stages(stages, batches, each):
    """Interleaving cuts it from (stages - 1) passes through a stage to as many through a chunk."""
    chunks = [Chunk(number % stages, 1, 2) for number in range(stages * each)]
    played = play([one_by_one(stage, stages, batches, each) for stage in range(stages)], chunks, overlap=True)
    assert played[0][-1].end_us == 3 * (batches * each + stages - 1)


@pytest.mark.parametrize(("overlap", "second_us"), [(True, 1), (False, 1.5)])
def test_a_stage_waits_for_its_send_unless_they_overlap(overlap, second_us):
    played = play(
        [one_by_one(stage, 2, 2) for stage in range(2)], [Chunk(0, 1, 2, hop_us=0.5), Chunk(1, 1, 2)], overlap
    )
    assert (played[0][1].start_us, played[1][0].start_us) == (second_us, 1.5)


@pytest.mark.parametrize(("stages", "batches"), [(2, 4), (4, 8), (4, 11)])
def test_dualpipev_does_all_the_work_with_a_smaller_bubble(stages, batches):
    chunks = [Chunk(min(number, 2 * stages - 1 - number), 1, 2, 1) for number in range(2 * stages)]
    played = play([dual_pipe_v(stage, stages, batches) for stage in range(stages)], chunks, overlap=True)
    assert {sum(own.end_us - own.start_us for own in turns) for turns in played} == {6 * batches}
    assert max(turns[-1].end_us for turns in played) < 6 * batches + 3 * (stages - 1)


def test_a_run_sends_micro_batches_through_its_stages(dense):
    plan = npusim.compile(dense, pp=2, params={"seq_len": 64})
    one, five = (npusim.simulate(plan, micro_batches=count).summary for count in (1, 5))
    assert one["makespan_us"] == one["latency_us"] == five["latency_us"]
    assert five["makespan_us"] == pytest.approx(one["latency_us"] + 4 * one["period_us"])
    with pytest.raises(npusim.OptionError, match="needs a pipeline"):
        npusim.simulate(npusim.compile("softmax"), micro_batches=2)
