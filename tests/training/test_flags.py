"""Megatron's flags and launch scripts."""

import pytest

import npusim

SCRIPT = """#!/bin/bash
export CUDA_DEVICE_MAX_CONNECTIONS=1
NPUS_PER_NODE=4
NNODES=2
TP=2
DISTRIBUTED_ARGS="--nproc_per_node $NPUS_PER_NODE --nnodes $NNODES --node_rank $RANK"
GPT_ARGS="
    --tensor-model-parallel-size ${TP} --pipeline-model-parallel-size 2 \\
    --num-layers 8 --hidden-size 512 --ffn-hidden-size 1024 --num-attention-heads 8 \\
    --group-query-attention --num-query-groups 4 --padded-vocab-size 2048 --seq-length 1024 \\
    --position-embedding-type rope --normalization RMSNorm --swiglu --disable-bias-linear \\
    --untie-embeddings-and-output-weights --attention-dropout 0.0 --hidden-dropout 0.0 \\
    --micro-batch-size 2 --global-batch-size 16 --use-flash-attn --bf16 --lr 1e-6
"
torchrun $DISTRIBUTED_ARGS pretrain_gpt.py $GPT_ARGS --data-path $DATA | tee logs/train.log
"""
OFF = ["sequence_parallel", "use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather"]
OFF += ["use_fused_rmsnorm", "use_fused_swiglu", "use_fused_rotary_pos_emb"]


@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_script_gives_the_model_and_takes_megatrons_defaults(tmp_path, dense, saved):
    (script := tmp_path / "train.sh").write_bytes(saved(SCRIPT))
    read = npusim.train(scripts=[script])
    options = {"chips": 8, "tp": 2, "pp": 2, "micro_batch_size": 2, "global_batch_size": 16}
    expected = npusim.train(dense, **options, **dict.fromkeys(OFF, False))
    assert (read["step_ms"], read["peak_memory_bytes"]) == (expected["step_ms"], expected["peak_memory_bytes"])
    assert not read.warnings
    assert npusim.train(scripts=[script], tp=1)["dp"] == 4


@pytest.mark.parametrize(
    "options",
    [
        {"chips": 16, "tp": 2, "expert_model_parallel_size": 4, "recompute_granularity": "full"},
        {"chips": 4, "pp": 2, "noop_layers": "0,9", "fp16": True, "moe_permute_fusion": True},
        {"chips": 4, "use_torch_fsdp2": True, "lora_r": 4, "lora_target_modules": ["linear_qkv", "linear_proj"]},
    ],
)
def test_the_launch_line_reads_back(tmp_path, experts, options):
    result = npusim.train(experts, **options)
    (script := tmp_path / "launch.sh").write_text(result.launch)
    assert npusim.train(experts, scripts=script).summary == result.summary


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--chips 4 --global-batch-size 6", "must be a multiple of 4"),
        ("--chips 6 --tp 4", "multiple of tp x pp x cp"),
        ("--tp 8", "4 KV heads"),
        ("--pp 3", "layers"),
        ("--pp 2 --num-layer-list 3,4", "--num-layer-list"),
        ("--pp 2 --num-layers-per-virtual-pipeline-stage 2 --global-batch-size 3", "Interleaving 2 stages"),
        ("--cp 2 --seq-length 1001", "--seq-length 1001"),
        ("--expert-model-parallel-size 2", "no experts"),
        ("--tp 2 --use-ascend-mc2 --no-sequence-parallel", "needs --sequence-parallel"),
        ("--fp16 --bf16", "not both"),
        ("--tp-2d", "--tp-2d changes a step's time"),
        ("--hidden-dropout 0.1", "--hidden-dropout 0.1 changes"),
        ("--global-batch-size 4000000", "limited to"),
    ],
)
def test_refusals_say_why(cli, dense, flags, message):
    refused = cli("train", dense, *flags.split())
    assert refused.status == 2 and message in refused.err


def test_an_unknown_flag_in_a_script_is_named(tmp_path):
    (script := tmp_path / "train.sh").write_text(SCRIPT.replace("--lr", "--use-magic --lr"))
    assert "--use-magic" in npusim.train(scripts=script).warnings[0]


def test_the_compilers_warnings_are_passed_on(dense):
    result = npusim.train(dense, soc="310P3", chips=1, global_batch_size=1, bf16=True)
    assert [warning for warning in result.warnings if "no bf16" in warning]


def test_minus_one_leaves_every_layer_its_experts(tmp_path):
    experts = "--num-experts 4 --sequence-parallel"

    def step_ms(flags):
        (script := tmp_path / "train.sh").write_text(SCRIPT.replace("--lr", f"{experts} {flags} --lr"))
        return npusim.train(scripts=script)["step_ms"]

    assert step_ms("--moe-layer-freq -1 --first-k-dense-replace -1") == step_ms("") != step_ms("--moe-layer-freq 2")
