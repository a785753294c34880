"""The rows that serving engines leave in a profile."""

import pytest

from compiler.errors import UnsupportedError
from compiler.kernels import Lowering
from compiler.target import load_chip
from tests.replay.test_rebuild import ops, rebuilt

ROWS = [
    ("MoeGatingTopK", "6,64; 64", "6,4; 6,4 INT32; 6,64 FLOAT", ["MoeGating"]),
    ("MoeGatingTopKSoftmaxV2", "2,3,64; 2,3 BOOL", "2,3,4; 2,3,4 INT32", ["MoeGating"]),
    ("MoeInitRoutingV3", "6,128; 6,4 INT32", "24,128 INT8; 24 INT32; 64 INT64; 24 FLOAT", ["MoeRoute"]),
    ("MoeFinalizeRoutingV2", "24,128; 24 INT32; 6,128; 6,4", "6,128", ["MoeUnpermute"]),
    (
        "ScatterPaKvCache",
        "6,2,8; 9,4,2,8; 6 INT32; 6,2,8; 9,4,2,8",
        "9,4,2,8; 9,4,2,8",
        ["ScatterUpdate ScatterUpdate"],
    ),
    ("ReshapeAndCache", "6,2,8; 6,2,8; 9,4,2,8; 9,4,2,8; 6 INT32", "9,4,2,8; 9,4,2,8", ["ScatterUpdate ScatterUpdate"]),
    ("SplitQkvRmsNormRope", "6,512; 64; 64", "6,256; 6,128; 6,128", ["SplitNormRotary"]),
    (
        "KvRmsNormRopeCache",
        "6,1,1,576; 512",
        "99,128,1,64; 99,128,1,512",
        ["RmsNorm Rotary ScatterUpdate ScatterUpdate"],
    ),
    ("AddRmsNormDynamicQuant", "6,64; 6,64; 64", "6,64 INT8; 6,64; 6 FLOAT", ["AddRmsNorm DynamicQuantize"]),
    ("DequantSwigluQuant", "6,64 INT32; 1,64 FLOAT", "6,32 INT8; 6 FLOAT", ["Dequantize SwiGlu DynamicQuantize"]),
    (
        "GroupedMatmulSwigluQuantV2",
        "6,64 INT8; 2,64,128 INT8",
        "6,64 INT8; 6 FLOAT",
        ["TransData", "GroupedMatMul SwiGlu DynamicQuantize"],
    ),
    ("ApplyRotaryPosEmb", "1,6,4,8; 1,6,2,8; 6,4; 6,4", "1,6,4,8; 1,6,2,8", ["Concat", "Concat", "Rotary"]),
    ("ApplyRotaryPosEmb", "1,6,4,8; 1,6,2,8; 1,6,1,8; 1,6,1,8", "1,6,4,8; 1,6,2,8", ["Rotary"]),
    ("SparseFlashAttention", "3,8,512; 9,128,1,512; 9,128,1,512; 3,1,64 INT32; 3,8,64", "3,8,512", ["Attention"]),
    ("LightningIndexer", "2,1,8,16; 2,99,1,16; 2,1,8", "2,1,32 INT32", ["SparseIndexer"]),
    ("TransposeBatchMatMul", "8,6,64; 8,64,32", "6,8,32", ["TransposeBatchMatMul"]),
    ("CastAiCore", "6,64", "6,64 FLOAT", ["Cast"]),
    ("LayerNormV3WithImplMode", "6,64; 64; 64", "6,64", ["LayerNorm"]),
    ("RmsNormGrad", "6,64; 6,64; 6,1 FLOAT; 64", "6,64; 64 FLOAT", ["RmsNormGrad"]),
    ("MoeTokenUnpermuteGrad", "24,128; 6,128; 24 INT32; 6,4", "24,128; 6,4", ["MoeUnpermuteGrad"]),
    ("SwiGluGrad", "6,32; 6,64", "6,64", ["SwiGluGrad"]),
    ("ApplyAdamWV2", "64 FLOAT; 64 FLOAT; 64 FLOAT; 64 FLOAT; 1 FLOAT", "64 FLOAT", ["AdamW"]),
    ("FlashAttentionScoreGrad", "; ".join(["1,4,32,16"] * 4), "; ".join(["1,4,32,16"] * 3), ["FlashAttentionGrad"]),
]


@pytest.mark.parametrize(("type_", "inputs", "outputs", "expected"), ROWS, ids=[row[0] for row in ROWS])
def test_a_row_becomes_its_kernels(type_, inputs, outputs, expected):
    assert ops(rebuilt(type_, inputs, outputs)) == expected


def kernels(*row, **attributes):
    return [*map(Lowering(load_chip("910B2")).lower, rebuilt(*row, **attributes).subgraphs)]


def test_a_cache_write_touches_only_its_new_rows():
    (kernel,) = kernels(*ROWS[4][:3])
    assert sum(access.written_bytes for access in kernel.program.accesses) == 2 * 6 * 2 * 8 * 2


def test_mla_counts_its_rotary_parts_and_one_cache():
    inputs = "2,1,16,512; 2,64,1,512; 2,64,1,512; 2,1,16,64; 2,64,1,64"
    (kernel,) = kernels("FusedInferAttentionScore", inputs, "2,1,16,512", input_layout="BSND", v_is_k=True)
    assert kernel.macs == 2 * 16 * 64 * (576 + 512)
    assert sum(access.read_bytes for access in kernel.program.accesses) == 2 * (16 + 64) * 576 * 2


def test_a_group_list_says_which_experts_work():
    (kernel,) = kernels("GroupedMatmul", "64,32; 4,32,48", "64,48", group_list=[0, 8, 8, 24])
    assert kernel.macs == 24 * 32 * 48


def test_a_layer_multiplies_only_its_own_experts_rows():
    layer = kernels("MoeLayer", "512,64; 4,64,256; 4,128,64", "512,64", experts=16, topk=2)
    assert sum(kernel.macs for kernel in layer) == pytest.approx(256 * 3 * 64 * 128, rel=0.01)


def test_a_dispatch_is_communication():
    with pytest.raises(UnsupportedError, match="communication"):
        rebuilt("MoeDistributeDispatchV2", "6,64; 6,4 INT32", "24,64")
