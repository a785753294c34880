import csv
import io
from pathlib import Path

import pytest

from compiler.errors import FileError, LimitError
from compiler.ir.program import Pipe
from npusim.silicon.profiles import Operand, read_latencies, read_profile
from npusim.silicon.profiles.latencies import is_latency_list

SILICON = Path(__file__).parents[3] / "shared" / "silicon"
OPERANDS = [f"{side} {part}" for side in ("Input", "Output") for part in ("Shapes", "Data Types", "Formats")]
HEADER = ["Name", "Type", "Duration(us)", *OPERANDS, "aic_mte2_time(us)", "aiv_mte2_time(us)"]
RECORDS = [
    ["全连接", "MatMulV2", "1234.5", '"8,64;64,32;"', "DT_BF16;DT_BF16;DT_UNDEFINED", "ND;FORMAT_ND;NULL"],
    ["scale", "Mul", "2.125", '"1,256;"', "FLOAT;FLOAT", "ND;ND", '"1,256"', "FLOAT", "ND", "0.0", "1.5"],
]
RECORDS[0] += ['"8,32"', "DT_BF16", "ND", "3.5", "0.25"]


def text_of(records, delimiter=","):
    output = io.StringIO()
    csv.writer(output, delimiter=delimiter).writerows(records)
    return output.getvalue()


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "profile.csv").write_bytes(text.encode(encoding))
    return read_profile(tmp_path / "profile.csv")


def changed(column, value):
    record = list(RECORDS[1])
    record[HEADER.index(column)] = value
    return text_of([HEADER, record])


def test_operands_and_measurements_are_read_apart(tmp_path):
    profile = read(tmp_path, text_of([HEADER, *RECORDS]))
    product, scale = profile.rows
    assert product.inputs == (Operand((8, 64), "BF16", "ND"), Operand((64, 32), "BF16", "ND"))
    assert scale.inputs == (Operand((1, 256), "FLOAT", "ND"), Operand((), "FLOAT", "ND"))
    assert [own.duration_us for own in profile.measurements] == [1234.5, 2.125]
    assert profile.measurements[0].pipe_us == {Pipe.MTE2: 3.5, Pipe.VECTOR_MTE2: 0.25}
    assert profile.measurements[1].pipe_us == {Pipe.MTE2: 1.5}


CLEAN = text_of([HEADER, *RECORDS])
SAVED = {
    "bom": (CLEAN, "utf-8-sig"),
    "gbk": (CLEAN, "gbk"),
    "unicode text": (text_of([HEADER, *RECORDS], "\t"), "utf-16"),
    "decimal commas": (text_of([HEADER, *RECORDS], ";").replace(".", ",").replace("1234,", "1.234,"), "utf-8"),
    "thousands": (CLEAN.replace("1234.5", '"1,234.5"'), "utf-8"),
    "title and gaps": ("sep=,\nStep 3,,\n\n" + text_of([HEADER, RECORDS[0], [""] * 11, HEADER, RECORDS[1]]), "utf-8"),
    "units and total": (text_of([HEADER, ["", "", "us"], *RECORDS, ["Total", "", "1236.625"]]), "utf-8"),
    "full-width letters": (CLEAN.replace("Mul,", "Ｍｕｌ,"), "utf-8"),
    "trailing commas": (CLEAN.replace("\r\n", ",\r\n"), "utf-8"),
    "quoted once": (CLEAN.replace('"""', '"'), "utf-8"),
    "op_summary": (CLEAN.replace("Name,Type,Duration", "Op Name,OP TYPE,Task Duration "), "utf-8"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, way):
    clean, saved = read(tmp_path, CLEAN), read(tmp_path, *SAVED[way])
    assert (saved.rows, saved.measurements, saved.names) == (clean.rows, clean.measurements, clean.names)


def test_durations_may_be_in_milliseconds(tmp_path):
    assert read(tmp_path, CLEAN.replace("Duration(us)", "Duration(ms)")).measurements[1].duration_us == 2125


@pytest.mark.parametrize(
    ("column", "value", "problem"),
    [
        ("Input Shapes", "5.4E+08", "not a shape"),
        ("Input Shapes", "-1,8;", "not known"),
        ("Input Data Types", "", "no data type"),
    ],
)
def test_a_bad_cell_spoils_only_its_row(tmp_path, column, value, problem):
    assert problem in read(tmp_path, changed(column, value)).rows[0].problem


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n1,2\n", "no header"),
        (text_of([HEADER]), "no rows"),
        ("Name,Type,Duration(us)\na,Cast,1\n", "record_shapes"),
        (changed("Duration(us)", "fast"), "line 2: 'fast' is not a duration"),
        (changed("Duration(us)", "-3"), "not a duration"),
        (text_of([HEADER[:9], ["a", "Abs", "1,234", *RECORDS[1][3:9]]]), "decimal mark of '1,234' under"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    with pytest.raises(FileError, match=message):
        read(tmp_path, text)


def test_a_workbook_is_sent_back_for_saving_as_csv(tmp_path):
    (tmp_path / "profile.xlsx").write_bytes(b"PK\3\4\0")
    with pytest.raises(FileError, match="as CSV"):
        read_profile(tmp_path / "profile.xlsx")


def test_a_profilers_folder_will_do(tmp_path):
    (tmp_path / "ASCEND_PROFILER_OUTPUT").mkdir()
    (tmp_path / "ASCEND_PROFILER_OUTPUT" / "kernel_details.csv").write_bytes(CLEAN.encode())
    assert [row.type for row in read_profile(tmp_path).rows] == ["MatMulV2", "Mul"]


def test_latencies_find_their_models_beside_the_list(tmp_path):
    (tmp_path / "net.onnx.gz").touch()
    path = tmp_path / "latencies.csv"
    path.write_text("Model;SoC;input_shape;aipp;latency_ms\nnet;310P3;x:1,3;TRUE;0,75\nresnet50;910B2;;;2\n")
    net, built_in = read_latencies(path)
    assert (net.model, net.input_shape, net.aipp, net.latency_us) == (str(tmp_path / "net.onnx.gz"), "x:1,3", True, 750)
    assert (built_in.model, built_in.aipp, built_in.small_channel) == ("resnet50", False, False)
    assert is_latency_list(path) and not is_latency_list(read(tmp_path, CLEAN).table.path)
    path.write_text("model,latency_ms\nnet,0\n")
    with pytest.raises(FileError, match="line 2"):
        read_latencies(path)


@pytest.mark.skipif(not SILICON.is_dir(), reason="the measured profiles are not in ../shared")
def test_real_profiles_agree_with_the_csv_module():
    paths = [path for path in (SILICON / "profiles").glob("*.csv") if "no_shapes" not in path.name]
    assert paths
    for path in paths:
        with path.open(newline="") as file:
            expected = [record for record in csv.DictReader(file) if any(record.values())]
        profile = read_profile(path)
        assert [row.type for row in profile.rows] == [own.get("Type") or own["OP Type"] for own in expected]
        for record, measurement in zip(expected, profile.measurements):
            whole = None not in record.values()
            duration = float(record.get("Duration(us)") or record["Task Duration(us)"])
            assert measurement.duration_us == (duration if whole else None)


def test_too_many_rows_are_refused_before_any_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr("npusim.silicon.profiles.table.MAX_ROWS", 3)
    header, row = "Type,Input Shapes,Input Data Types,Output Shapes\n", "Relu,8,FLOAT16,8\n"
    assert len(read(tmp_path, header + row * 3).rows) == 3
    monkeypatch.setattr("csv.reader", None)
    with pytest.raises(LimitError, match="more than 3 rows"):
        read(tmp_path, header + row * 4)


def test_equal_cells_are_held_once(tmp_path):
    records = read(tmp_path, "Type,Input Shapes,Input Data Types,Output Shapes\n" + "Relu,80,FLOAT16,80\n" * 9)
    assert len({id(cell) for record in records.table.records for cell in record}) == 3
