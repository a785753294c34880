import csv
import json

import pytest

from compiler.driver import compile_graph
from compiler.kernels import Lowering
from compiler.target import load_chip
from npusim.cli import main
from npusim.silicon.profiles import Operand, Row
from npusim.silicon.replay.rebuild import rebuild
from workloads import build

HEADER = ["Name", "Type", "Input Shapes", "Input Data Types", "Output Shapes", "Output Data Types"]
PRODUCT = ["fc", "MatMulV2", "2048,4096;4096,1024", "FLOAT16;FLOAT16", "2048,1024", "FLOAT16"]
RELU = ["act", "Relu", "2048,1024", "FLOAT16", "2048,1024", "FLOAT16"]
COLLECTIVE = ["sum", "hcom_allReduce_", "N/A", "N/A", "N/A", "N/A"]


@pytest.fixture
def replay(tmp_path, capsys):
    """Runs the command on these records; gives its JSON and the records that it wrote."""

    def run(records, *options, columns=(), as_json=True, status=0):
        with (tmp_path / "in.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([[*HEADER, *columns], *records])
        options = options if "--plot" in options else (*options, "--no-plot")
        with pytest.raises(SystemExit) as exit_:
            main(["replay", str(tmp_path / "in.csv"), "-o", str(tmp_path / "out.csv"), *options, *["--json"] * as_json])
        assert exit_.value.code == status
        printed = capsys.readouterr().out
        if status:
            return json.loads(printed)
        with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
            return json.loads(printed) if as_json else printed, list(csv.DictReader(file))

    return run


def times(records):
    return [float(record["Predicted(us)"] or 0) for record in records]


def test_rows_come_back_in_order_with_a_prediction_or_a_reason(replay):
    summary, records = replay([RELU, COLLECTIVE, PRODUCT, RELU])
    assert [list(record.values())[:6] for record in records] == [RELU, COLLECTIVE, PRODUCT, RELU]
    relu, collective, product, again = times(records)
    assert relu == again > 0 == collective
    assert product > 2048 * 4096 * 1024 / (24 * 4096 * 1800)
    assert "between chips" in records[1]["Note"]
    assert (summary["predicted_rows"], summary["accuracy"], summary["covered_time_share"]) == (3, None, None)


def test_measured_columns_never_change_a_prediction(replay):
    columns = ("Duration(us)", "Block Dim", "mac_time(us)", "Kernels", "Accelerator Core")
    _, measured = replay([[*PRODUCT, "9999", "1", "5000", "Cast×9", "AI_CPU"]], columns=columns)
    assert times(measured) == times(replay([PRODUCT])[1])


def test_errors_coverage_and_slow_kernels(replay):
    product, relu = times(replay([PRODUCT, RELU])[1])
    records = [[*PRODUCT, product * 4, product], [*RELU, relu / 1.1, ""], [*COLLECTIVE, product * 4 + relu / 1.1, ""]]
    summary, _ = replay(records, columns=("Duration(us)", "aic_mac_time(us)"))
    assert summary["covered_time_share"] == pytest.approx(0.5)
    biases = {name: family["accuracy"]["bias_percent"] for name, family in summary["families"].items()}
    assert biases == pytest.approx({"matmul": -75, "elementwise": 10}, abs=0.1)
    assert list(summary["pipes"]) == ["cube"] and summary["pipes"]["cube"]["bias_percent"] < 0
    assert [(slow["line"], slow["name"]) for slow in summary["slow"]] == [(2, "fc")]
    text, _ = replay(records, columns=("Duration(us)", "aic_mac_time(us)"), as_json=False)
    assert all(part in text for part in ("2 of 3 rows", "50.0%", "times slower", "between chips"))


def test_cache_timer_and_chip_are_honoured(replay):
    states = [("warm", ""), ("cold", ""), ("warm", "events"), ("tepid", "")]
    _, records = replay([[*RELU, *state] for state in states], columns=("Cache", "Timer"))
    warm, cold, events, _ = times(records)
    assert warm < cold and warm <= events
    assert "tepid" in records[3]["Note"]
    assert times(replay([PRODUCT], "--soc", "310b1")[1])[0] > 10 * times(replay([PRODUCT])[1])[0]


def test_text_stays_text_and_a_users_note_is_kept(replay):
    _, (record,) = replay([["=1+1", *RELU[1:], "-1.5", "@备注"]], columns=("Offset", "Note"))
    assert (record["Name"], record["Offset"], record["Input Note"]) == ("'=1+1", "-1.5", "'@备注")


def test_an_earlier_prediction_is_replaced(replay):
    _, (record,) = replay([[*RELU, "12345", "old"]], columns=("Predicted(us)", "Note"))
    assert list(record) == [*HEADER, "Predicted(us)", "Note"] and record["Note"] == "" and times([record]) != [12345]


def test_the_plot_names_its_families(replay, tmp_path):
    replay([[*RELU, "9", "my $_^$ group"]], "--plot", str(tmp_path / "plot.svg"), columns=("Duration(us)", "Group"))
    assert "group" in (tmp_path / "plot.svg").read_text()


def test_the_profile_is_never_overwritten(replay, tmp_path):
    assert "input" in replay([RELU], "-o", str(tmp_path / "in.csv"), status=2)["error"]
    assert "Predicted" not in (tmp_path / "in.csv").read_text()


def listed(tensors):
    return tuple(Operand(x.storage_shape, x.dtype.upper(), x.layout.format) for x in tensors)


@pytest.mark.parametrize(("model", "soc"), [("bert_base", "910B2"), ("bert_base", "310P3"), ("llama3_8b", "950PR")])
def test_the_compilers_own_kernels_rebuild_with_their_type_and_work(model, soc):
    chip = load_chip(soc)
    plan = compile_graph(build(model, {"layers": 1}), chip)
    subgraphs = plan.ranks[0].subgraphs()
    for task in plan.kernel_tasks:
        row = Row(task.kernel.type, listed(subgraphs[task.name].inputs), listed(subgraphs[task.name].outputs))
        (kernel,) = map(Lowering(chip).lower, rebuild(row, chip).subgraphs)
        assert (kernel.type, kernel.family) == (task.kernel.type, task.kernel.family)
        assert task.kernel.macs <= kernel.macs <= 16 * task.kernel.macs
