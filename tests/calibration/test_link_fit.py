import numpy as np
import pytest

import npusim
from compiler.errors import FileError
from compiler.target import load_chip
from compiler.target.systems import load_system
from compiler.timing.collectives import Collective, estimate_us
from npusim.calibration.links.presets import scored
from npusim.silicon.profiles.collectives import read_collectives

CHIP = load_chip("910B2")


def test_the_fit_recovers_the_links_that_made_a_table(cli, tmp_path):
    true = load_system(None, CHIP, {"server.efficiency": 0.4, "hccl.queue_us": 2, "hccl.start_us": 40})

    def time_us(system, op, ranks, nbytes):
        return estimate_us(Collective(op, tuple(range(ranks)), nbytes), system, CHIP)

    cases = [(op, ranks, 4**power) for op in ("all_reduce", "all_gather") for ranks in (2, 8) for power in range(6, 15)]
    lines = ["op,ranks,bytes,time_us", *(",".join(map(str, (*case, time_us(true, *case)))) for case in cases)]
    (tmp_path / "mine.csv").write_text("\n".join(lines))
    report = cli("calibrate", "device", "mine.csv", "-o", "mine.toml", "--folds", 2, "--json").json
    errors = report["errors"]["all"]
    assert errors["after"]["p90_percent"] < 3 < 15 < errors["before"]["median_percent"]
    assert "network.latency_us" in report["undetermined"]
    unseen = ("reduce_scatter", 4, 2**26)
    assert time_us(load_system(tmp_path / "mine.toml", CHIP), *unseen) == pytest.approx(
        time_us(true, *unseen), rel=0.05
    )


def test_a_table_reads_the_same_from_a_spreadsheet(tmp_path):
    (tmp_path / "t.csv").write_bytes(
        b"\xef\xbb\xbfMy run\r\n\r\nOp;Ranks;Nodes;Bytes;Time (ms)\r\nAllReduce;4;2;1024;0,5\r\n"
    )
    (row,) = read_collectives(tmp_path / "t.csv")
    assert (row.on(load_system(None, CHIP)), row.time_us) == (Collective("all_reduce", (0, 1, 8, 9), 1024), 500)


@pytest.mark.parametrize(
    ("line", "message"),
    [("all_reduse,2,8,1", "all_reduce"), ("broadcast,1,8,1", "ranks must"), ("broadcast,2,8,0", "above zero")],
)
def test_a_bad_row_is_named(line, message, tmp_path):
    (tmp_path / "t.csv").write_text(f"op,ranks,bytes,time_us\n{line}\n")
    with pytest.raises(FileError, match=f"line 2.*{message}"):
        read_collectives(tmp_path / "t.csv")


def test_the_built_in_systems_stay_close_to_the_rows_that_they_were_fitted_to(shared):
    errors = [abs(time_us / row.time_us - 1) for row, time_us in scored(shared / "silicon", set_aside=False)]
    assert np.all(np.percentile(errors, (50, 90)) < (0.1, 0.3))


@pytest.mark.parametrize(
    ("op", "ranks", "overrides", "measured"),
    [
        ("all_reduce", 8, {}, True),
        ("all_reduce", 16, {}, False),  # over the network
        ("send_recv", 2, {}, False),
        ("all_reduce", 8, {"system.server.gb_s": "2x"}, False),
    ],
)
def test_a_collective_has_a_range_only_where_its_like_was_measured(op, ranks, overrides, measured):
    plan = npusim.compile("collective", overrides=overrides, params={"op": op, "ranks": ranks, "bytes": 2**24})
    summary = npusim.simulate(plan).summary
    assert summary["validated_share"] == pytest.approx(float(measured))
    if measured:
        assert summary["latency_low_us"] < summary["latency_us"] < summary["latency_high_us"]
    else:
        assert summary["latency_low_us"] is summary["latency_high_us"] is None
