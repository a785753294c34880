"""The flags of Megatron and MindSpeed that are simulated. Their defaults are the usual recipe."""

from dataclasses import dataclass
from typing import Annotated, Literal

from compiler.declared import Flag, options_of
from compiler.ir.ranks import Mesh
from compiler.options import Names

_MOST = Mesh.most_chips
_ALL = "all that are not recomputed whole"


def _count(text: str, *spellings: str, most: int = _MOST, shown: str = "") -> Flag:
    return Flag(text, spellings=spellings, least=1, most=most, shown_default=shown)


@dataclass(frozen=True, slots=True)
class Training:
    chips: Annotated[int | None, _count("Data parallelism takes those that are left.", shown="tp x pp x cp")] = None
    tp: Annotated[int, _count("Chips over which each layer is cut.", "--tp", "--tensor-model-parallel-size")] = 1
    pp: Annotated[int, _count("Pipeline stages.", "--pp", "--pipeline-model-parallel-size")] = 1
    cp: Annotated[int, _count("Chips over which each sequence is cut.", "--cp", "--context-parallel-size")] = 1
    expert_model_parallel_size: Annotated[int, _count("Chips over which experts are spread.")] = 1
    micro_batch_size: Annotated[int, _count("Sequences in one pass.")] = 1
    global_batch_size: Annotated[int | None, _count("Sequences in a step.", most=2**22, shown="8 a chip")] = None
    seq_length: Annotated[int | None, _count("Tokens in a sequence.", most=2**22, shown="4096")] = None
    bf16: Annotated[bool | None, Flag("Compute in bf16, as by default; without it, in fp32.")] = None
    fp16: Annotated[bool, Flag("Compute in fp16.")] = False
    make_vocab_size_divisible_by: Annotated[int, _count("Pad a chip's share of the vocabulary.")] = 128

    sequence_parallel: Annotated[bool, Flag("Between blocks, tensor-parallel chips share the tokens.")] = True
    use_ascend_mc2: Annotated[
        bool, Flag("Fuse matmuls with their collectives.", spellings=("--use-ascend-mc2", "--use-mc2"))
    ] = False
    use_ascend_coc: Annotated[bool, Flag("Cut matmuls into pieces that overlap their collectives.")] = False
    coc_parallel_num: Annotated[int, _count("Those pieces.", most=16)] = 4
    context_parallel_algo: Annotated[
        Literal["ulysses_cp_algo", "megatron_cp_algo", "hybrid_cp_algo"], Flag("Ulysses, a ring, or both.")
    ] = "ulysses_cp_algo"
    ulysses_degree_in_cp: Annotated[int | None, _count("Ulysses' part of a hybrid.")] = None
    use_cp_send_recv_overlap: Annotated[bool, Flag("A ring's chips send and receive at once.")] = False
    attention_mask_type: Annotated[
        Literal["causal", "general"],
        Flag("A ring is simulated for causal masks.", spellings=("--attention-mask-type", "--cp-attention-mask-type")),
    ] = "causal"

    num_layers_per_virtual_pipeline_stage: Annotated[int | None, _count("Interleave chunks of so many layers.")] = None
    schedules_method: Annotated[Literal["1f1b", "dualpipev"], Flag("The pipeline's schedule.")] = "1f1b"
    num_layer_list: Annotated[str | None, Flag("The layers of each stage.", "N,N,...")] = None
    noop_layers: Annotated[str | None, Flag("Places among the layers that stay empty.", "N,N,...")] = None
    overlap_p2p_communication: Annotated[bool, Flag("Interleaved stages work while they send.")] = True

    use_distributed_optimizer: Annotated[bool, Flag("Replicas share the optimiser's state.")] = True
    overlap_grad_reduce: Annotated[bool, Flag("Reduce gradients during the last backward pass.")] = True
    overlap_param_gather: Annotated[bool, Flag("Gather weights during the first forward pass.")] = True
    use_torch_fsdp2: Annotated[bool, Flag("Replicas share the weights too, and gather each layer's.")] = False
    grad_reduce_in_bf16: Annotated[
        bool, Flag("Keep gradients in 16 bits.", spellings=("--grad-reduce-in-bf16", "--o2-gradient"))
    ] = False
    o2_optimizer: Annotated[bool, Flag("Keep Adam's means in 16 bits.")] = False
    reuse_fp32_param: Annotated[bool, Flag("The bf16 weights are half of the fp32 ones.")] = False
    lora_r: Annotated[int | None, _count("Train only adapters of this rank.")] = None
    lora_target_modules: Annotated[Names, Flag("A projection that gets them.", shown_default="all four")] = ()

    use_flash_attn: Annotated[bool, Flag("Fused attention.")] = True
    use_fused_rmsnorm: Annotated[bool, Flag("Fused RMSNorm.")] = True
    use_fused_swiglu: Annotated[bool, Flag("Fused SwiGLU.")] = True
    use_fused_rotary_pos_emb: Annotated[bool, Flag("Fused RoPE.")] = True
    use_fused_ring_attention_update: Annotated[bool, Flag("One kernel merges a ring's results.")] = False
    gradient_accumulation_fusion: Annotated[bool, Flag("A weight's matmul adds to its gradient itself.")] = True
    output_layer_slice_num: Annotated[int, _count("Run the head in so many slices.", most=64)] = 1
    square_alibi_mask: Annotated[bool, Flag("ALiBi's bias has a row for each query.")] = False

    recompute_granularity: Annotated[
        Literal["full", "selective"] | None, Flag("Recompute whole layers, or only attention.")
    ] = None
    recompute_method: Annotated[Literal["uniform", "block"], Flag("All layers, or the first of each chunk.")] = (
        "uniform"
    )
    recompute_num_layers: Annotated[
        int | None, Flag("For block, how many; for uniform, how many at once.", least=0, most=_MOST)
    ] = None
    enable_recompute_layers_per_pp_rank: Annotated[bool, Flag("Count those layers by stage, not by chunk.")] = False
    recompute_activations: Annotated[bool, Flag("The same as selective.")] = False
    recompute_activation_function: Annotated[bool, Flag("Recompute the MLP's activation.")] = False
    recompute_activation_function_num_layers: Annotated[
        int | None, Flag("In so many layers.", least=0, shown_default=_ALL)
    ] = None
    recompute_norm: Annotated[bool, Flag("Recompute norms.")] = False
    recompute_norm_num_layers: Annotated[int | None, Flag("In so many layers.", least=0, shown_default=_ALL)] = None
    swap_attention: Annotated[bool, Flag("Keep the layers' activations in the host's memory.")] = False

    moe_token_dispatcher_type: Annotated[
        Literal["allgather", "alltoall", "alltoall_seq"], Flag("How tokens reach their experts.")
    ] = "alltoall"
    moe_tp_extend_ep: Annotated[bool, Flag("Spread whole experts over tp too.")] = False
    moe_grouped_gemm: Annotated[bool, Flag("One matmul for all of a chip's experts.")] = True
    moe_permute_fusion: Annotated[
        bool,
        Flag(
            "Fused kernels sort tokens by expert.",
            spellings=("--moe-permute-fusion", "--use-fused-moe-token-permute-and-unpermute"),
        ),
    ] = False
    moe_expert_capacity_factor: Annotated[
        float | None,
        Flag(
            "An expert takes at most this many even shares.",
            spellings=("--moe-expert-capacity-factor", "--moe-train-capacity-factor"),
            least=0.01,
            most=64,
        ),
    ] = None
    moe_pad_expert_input_to_capacity: Annotated[bool, Flag("And is padded to that many.")] = False

    tokens: Annotated[
        float | None, Flag("Give the days for so many tokens, such as 2e12.", "N", least=1, most=1e20)
    ] = None
    inputs: Annotated[
        str | None, Flag("Compute the loss and gradients for these input_ids.", "FILE.npz", reads_file=True)
    ] = None


TRAINING_OPTIONS = options_of(Training)
OF_SETTINGS = ("soc", "overrides", "params", "system", "allow_oversize")
"""The keywords that it shares with other commands."""
NAMES = {spelling[2:].replace("-", "_"): name for name, own in TRAINING_OPTIONS.items() for spelling in own.spellings}
"""Each option's name, by any of its spellings."""
