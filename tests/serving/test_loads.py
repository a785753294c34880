import json

import numpy as np
import pytest

import npusim
from npusim.serving.load import requests_of
from npusim.serving.options import Serving
from npusim.serving.request_files import read_requests

MOONCAKE = '{"timestamp": 500, "input_length": 1200, "output_length": 7, "hash_ids": [0, 1, 2]}\n'
MOONCAKE += '{"timestamp": 2000, "input_length": 30, "output_length": 9, "hash_ids": [0]}\n'
AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.2500000,1200,7\n2023-11-17 00:00:00.7500000,30,9\n"
)
VIDUR = "arrived_at,num_prefill_tokens,num_decode_tokens\n0.5,1200,7\n2.0,30,9\n"
SAVED = {
    "mooncake": MOONCAKE,
    "azure": AZURE,
    "vidur": VIDUR,
    "burstgpt": "Timestamp,Model,Request tokens,Response tokens\n5,GPT-4,1200,7\n6.5,ChatGPT,30,9\n",
    "nanoseconds": '{"arrival_time_ns": 0, "input_toks": 1200, "output_toks": 7}\n'
    '{"arrival_time_ns": 1500000000, "input_toks": 30, "output_toks": 9}\n',
    "bom, crlf and blank lines": "\ufeff" + MOONCAKE.replace("\n", "\r\n\r\n"),
    "one list": f"[{MOONCAKE.strip().replace(chr(10), ',')}]",
    "a title and semicolons": "Mine\nARRIVED_AT;Num_Prefill_Tokens;num_decode_tokens\n0,5;1200;7\n2;30;9\n",
    "out of order": "num_decode_tokens,arrived_at,num_prefill_tokens\n9,2,30\n7,0.5,1200.0\n",
    "a spreadsheet's dates": "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    '11/16/2023 11:59:59.25 PM,"1,200",7\n11/17/2023 12:00:00.75 AM,30,9\n',
}


def read(tmp_path, text):
    (tmp_path / "requests").write_bytes(text.encode())
    return read_requests(tmp_path / "requests")


@pytest.mark.parametrize("name", SAVED)
def test_every_form_reads_the_same(tmp_path, name):
    assert [each[:3] for each in read(tmp_path, SAVED[name])] == [(0, 1200, 7), (1.5e6, 30, 9)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MOONCAKE + '{"timestamp": 3', "line 3"),
        (MOONCAKE + '{"timestamp": 3, "input_length": 4}', "line 3: output_length .* missing"),
        (VIDUR + "3,-5,2\n", "line 4: num_prefill_tokens .* '-5'"),
        (VIDUR + "3,many,2\n", "line 4: num_prefill_tokens .* 'many'"),
        (VIDUR + "3\n4,5,6\n", "line 4"),
        (VIDUR + "4.3,1,396,109\n", "line 4: it has more cells"),
        (VIDUR.replace("tokens\n", "tokens,note\n") + "4.3,1,396,109,\n", "line 4: it has more cells"),
        (AZURE + "23/11/17 00:00:10,5,2\n", "line 4: .*'23/11/17 00:00:10' is ambiguous"),
        (AZURE + "17-Nov-23 00:00:10.1234,5,2\n", "line 4: .* is ambiguous"),
        (MOONCAKE.replace("[0]", "[0, 1, 2]"), "line 2: the size of a block is unclear"),
        (VIDUR + "a,b,c\n4,5,6\n", "line 4"),
        (VIDUR + "3,99999999,2\n", "line 4: .* past the limit"),
        (AZURE + "yesterday 9,5,2\n", "line 4: TIMESTAMP"),
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n1/2/2024 1:00,5,2\n2/2/2024 1:00,5,2\n", "the day or the month"),
        ("a,b\n1,2\n", "no header"),
        (VIDUR.split("\n")[0], "no requests"),
    ],
)
def test_a_bad_line_is_named(tmp_path, text, message):
    with pytest.raises(npusim.Error, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("burstiness", [0.25, 1, 4])
def test_gaps_have_the_rate_and_the_spread_of_their_gamma_distribution(burstiness):
    requests = requests_of(Serving(num_prompts=5000, request_rate=20, burstiness=burstiness))
    gaps = np.diff([each.arrival_us for each in requests])
    assert (gaps.mean(), gaps.std() / gaps.mean()) == pytest.approx((50_000, burstiness**-0.5), rel=0.06)


def test_lengths_lie_on_both_sides_of_the_mean_after_the_prefix():
    lengths = [each.input_tokens for each in requests_of(Serving(20, 5, random_range_ratio=0.5, random_prefix_len=100))]
    assert (min(lengths), max(lengths)) == (110, 130)


def test_hash_ids_read_the_same_from_a_table(tmp_path):
    table = 'timestamp,input_length,output_length,hash_ids\n500,1200,7,"[0, 1, 2]"\n2000,30,9,[0]\n'
    assert [each[:5] for each in read(tmp_path, table)] == [each[:5] for each in read(tmp_path, MOONCAKE)]


@pytest.mark.parametrize(
    ("prompts", "block_tokens"),
    [([(1024, 64), (1000, 63)], 16), ([(4000, 4), (2000, 2)], 1024), ([(4000, 2), (9000, 2)], 512)],
)
def test_the_size_of_a_block_follows_from_the_counts_of_ids(tmp_path, prompts, block_tokens):
    lines = [
        json.dumps({"timestamp": 0, "input_length": tokens, "output_length": 1, "hash_ids": list(range(ids))})
        for tokens, ids in prompts
    ]
    assert {each.block_tokens for each in read(tmp_path, "\n".join(lines))} == {block_tokens}
    stated = [line.replace("}", ', "block_size": 8}') for line in lines]
    assert {each.block_tokens for each in read(tmp_path, "\n".join(stated))} == {8}


def test_a_benchmark_has_a_gap_before_its_first_request():
    requests = requests_of(Serving(num_prompts=4, request_rate=2, burstiness=float("inf")))
    assert [each.arrival_us for each in requests] == [0.5e6, 1e6, 1.5e6, 2e6]


def test_lengths_alone_take_their_times_from_the_rate(tiny, tmp_path):
    (path := tmp_path / "lengths.csv").write_text("num_prefill_tokens,num_decode_tokens\n90,12\n35,4\n")
    result = npusim.serve(tiny, requests=path, request_rate=2)
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (125, 16)
    with pytest.raises(npusim.FileError, match="--request-rate"):
        npusim.serve(tiny, requests=path)


def test_failed_and_overlong_requests_are_left_out_and_counted(tiny, tmp_path):
    rows = "Timestamp,Request tokens,Response tokens\n0,20,5\n1,30,0\n2,500,5\n3,0,0\n4,10,2\n"
    (path := tmp_path / "burst.csv").write_text(rows)
    result = npusim.serve(tiny, requests=path, max_model_len=256)
    assert (result["completed"], result["failed"], result["total_input_tokens"]) == (2, 3, 30)
    assert any("leave out 3 requests" in warning for warning in result.warnings)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_only_the_start_of_a_huge_file_is_read(tmp_path, encoding):
    (path := tmp_path / "huge.csv").write_text(VIDUR + "3.0,10,10\n" * 2_100_000, encoding=encoding)
    assert [each.input_tokens for each in requests_of(Serving(requests=str(path), num_prompts=3))] == [1200, 30, 10]
    with pytest.raises(npusim.LimitError):
        read_requests(path)
