"""A model, its chips and the flags, checked as Megatron checks them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from compiler.errors import LimitError, OptionError, UnsupportedError, suggestion
from compiler.ir import DType, round_up
from compiler.ir.ranks import Mesh, Shard
from compiler.target import Chip
from compiler.target.system import System
from npusim.host import schedules
from npusim.host.pipeline import MAX_TURNS
from npusim.training.layers import Dealt, deal
from npusim.training.models import as_launched
from npusim.training.options import Training
from workloads.llm.blocks import Attention, Experts, Layer, LinearAttention, Mlp
from workloads.llm.decoder import Decoder
from workloads.llm.step import MAX_TOKENS
from workloads.llm.training.parts import Part, Place, Slot
from workloads.llm.training.recipe import LORA_TARGETS, Kind, Recipe

USUAL_LENGTH = 4096
SEQUENCES_A_CHIP = 8
_FUSED_PIECES = 4
"""The tiles in which a fused matmul and collective take their rows."""


@dataclass(frozen=True, eq=False)
class Job:
    model: Decoder
    chip: Chip
    system: System
    training: Training
    """With the chips, the batch and the length filled in."""
    mesh: Mesh
    recipe: Recipe
    chunks: tuple[Dealt, ...]
    micro_batches: int

    @staticmethod
    def of(model: Decoder, chip: Chip, system: System, training: Training) -> Job:
        mesh = _mesh(model, training)
        round_ = training.micro_batch_size * mesh.dp
        training = replace(
            training,
            chips=mesh.chips,
            global_batch_size=training.global_batch_size or round_up(SEQUENCES_A_CHIP * mesh.chips, round_),
            seq_length=training.seq_length or min(USUAL_LENGTH, model.max_positions or USUAL_LENGTH),
        )
        batches, spare = divmod(training.global_batch_size or 0, round_)
        if spare:
            raise OptionError(
                f"--global-batch-size {training.global_batch_size} must be a multiple of {round_}: a micro-batch of "
                f"{training.micro_batch_size} on each of {mesh.dp} replicas. Give {(batches + 1) * round_}."
            )
        job = Job(
            model, chip, system, training, mesh, _recipe(training, mesh), deal(len(model.layers), training), batches
        )
        if reason := next(job._faults(), None):
            raise OptionError(reason)
        if 3 * batches * len(job.chunks) > MAX_TURNS or job.recipe.batch * job.recipe.length > MAX_TOKENS:
            raise LimitError(f"A step is limited to {MAX_TURNS:,} passes of {MAX_TOKENS:,} tokens. Lower the batch.")
        return job

    @property
    def dtype(self) -> DType:
        return dtype_of(self.training)

    @property
    def tokens(self) -> int:
        """Those of a step."""
        return self.micro_batches * self.mesh.dp * self.recipe.batch * self.recipe.length

    @property
    def is_interleaved(self) -> bool:
        return len(self.chunks) > self.mesh.pp

    @property
    def shares_optimiser(self) -> bool:
        return self.training.use_distributed_optimizer and not self.training.use_torch_fsdp2

    @cached_property
    def orders(self) -> list[list[schedules.Turn]]:
        stages, batches = self.mesh.pp, self.micro_batches
        if self.training.schedules_method == "dualpipev":
            return [schedules.dual_pipe_v(stage, stages, batches) for stage in range(stages)]
        return [schedules.one_by_one(stage, stages, batches, len(self.chunks) // stages) for stage in range(stages)]

    def shard(self, stage: int) -> Shard:
        """The first rank of a stage. The others do the same work."""
        return Shard(self.mesh, self.mesh.rank(pp=stage))

    def slots_of(self, stage: int) -> list[Slot]:
        return [slot for chunk in self.chunks if chunk.stage == stage for slot in chunk.slots]

    def part(self, slot: Slot) -> Part:
        """Equal layers have one, which jobs share if they differ only in stages and replicas."""
        place = slot.place if isinstance(slot.place, str) else self._first_alike[slot.place]
        if (key := (place, slot.recomputed)) not in self._parts:
            mesh = replace(self.mesh, pp=1, dp=-(-self.mesh.size("tep") // self.mesh.stride("dp")))
            model = as_launched(self.model, self.dtype, self.training.make_vocab_size_divisible_by * mesh.tp)
            self._parts[key] = _part(model, place, replace(self.recipe, recomputed=slot.recomputed), mesh)
        return self._parts[key]

    @cached_property
    def _parts(self) -> dict[tuple[Place, frozenset[Kind]], Part]:
        return {}

    @cached_property
    def _first_alike(self) -> list[int]:
        firsts: dict[Layer, int] = {}
        return [firsts.setdefault(layer, number) for number, layer in enumerate(self.model.layers)]

    def _faults(self) -> Iterator[str]:
        training, mesh, model, length = self.training, self.mesh, self.model, self.recipe.length
        for layer in dict.fromkeys(model.layers):
            yield from _uneven(layer, mesh, self.recipe)
        pieces = mesh.size("cp") * (2 if mesh.ring > 1 else 1) * (mesh.tp if self.recipe.sequence_parallel else 1)
        if length % pieces:
            yield f"--seq-length {length} must be a multiple of {pieces}, the pieces into which this layout cuts it."
        if model.learned_positions and length > model.max_positions:
            yield f"The model has {model.max_positions} learned positions; lower --seq-length to that."
        if training.schedules_method == "dualpipev" and self.micro_batches < 2 * mesh.pp:
            yield f"DualPipeV needs {2 * mesh.pp} micro-batches a replica, twice the stages, not {self.micro_batches}."
        elif training.schedules_method != "dualpipev" and self.is_interleaved and self.micro_batches % mesh.pp:
            yield f"Interleaving {mesh.pp} stages needs a multiple of that in micro-batches, not {self.micro_batches}."
        if training.use_ascend_mc2 and mesh.tp > 1 and not training.sequence_parallel:
            yield "--use-ascend-mc2 needs --sequence-parallel."
        if training.use_ascend_mc2 and training.use_ascend_coc:
            yield "--use-ascend-mc2 and --use-ascend-coc are two ways to the same end. Keep one."
        if training.use_torch_fsdp2 and (mesh.pp > 1 or mesh.expert_ranks > 1):
            yield "--use-torch-fsdp2 goes with neither pipeline stages nor expert parallelism."
        if training.reuse_fp32_param and self.dtype is not DType.BF16:
            yield "--reuse-fp32-param needs --bf16."
        if mesh.size("cp") > 1 and not training.use_flash_attn:
            yield "Context parallelism needs --use-flash-attn."
        if training.moe_pad_expert_input_to_capacity and not training.moe_expert_capacity_factor:
            yield "--moe-pad-expert-input-to-capacity needs --moe-expert-capacity-factor."
        if training.recompute_num_layers and not training.recompute_granularity and not training.swap_attention:
            yield "--recompute-num-layers needs --recompute-granularity full."
        if training.lora_target_modules and not training.lora_r:
            yield "--lora-target-modules needs --lora-r."


def dtype_of(training: Training) -> DType:
    if training.fp16 and training.bf16:
        raise OptionError("Give --fp16 or --bf16, not both.")
    return DType.FP16 if training.fp16 else DType.FP32 if training.bf16 is False else DType.BF16


@lru_cache(256)
def _part(model: Decoder, place: Place, recipe: Recipe, mesh: Mesh) -> Part:
    return Part.of(model, place, recipe, Shard(mesh))


def _mesh(model: Decoder, training: Training) -> Mesh:
    tp, pp, cp, experts = training.tp, training.pp, training.cp, training.expert_model_parallel_size
    chips = training.chips or tp * pp * max(cp, experts)
    if chips % (tp * pp * cp):
        raise OptionError(f"--chips {chips} must be a multiple of tp x pp x cp, which is {tp * pp * cp}.")
    if experts > 1 and not model.has_experts:
        raise OptionError(f"{model.name} has no experts to spread. Leave out --expert-model-parallel-size.")
    if chips // pp % (tp * experts):
        raise OptionError(f"A stage's {chips // pp} chips must be a multiple of tp x ep, which is {tp * experts}.")
    ulysses = {"ulysses_cp_algo": cp, "megatron_cp_algo": 1}.get(
        training.context_parallel_algo, training.ulysses_degree_in_cp
    )
    if cp > 1 and (not ulysses or cp % ulysses):
        raise OptionError(f"hybrid_cp_algo needs an --ulysses-degree-in-cp that divides --cp {cp}.")
    ulysses = min(cp, ulysses or 1)
    if cp > ulysses and training.attention_mask_type == "general":
        raise UnsupportedError("--attention-mask-type general changes a ring's time, and is not simulated.")
    spread, cut = (tp * experts, 1) if training.moe_tp_extend_ep and model.has_experts else (experts, tp)
    return Mesh(
        tp, pp, chips // (tp * pp * cp), ulysses=ulysses, ring=cp // ulysses, expert_ranks=spread, expert_tp=cut
    )


def _recipe(training: Training, mesh: Mesh) -> Recipe:
    fused: dict[Kind, bool] = {
        "attention": training.use_flash_attn,
        "activation": training.use_fused_swiglu,
        "norm": training.use_fused_rmsnorm,
        "rotary": training.use_fused_rotary_pos_emb,
        "merge": training.use_fused_ring_attention_update,
    }
    targets = [word for text in training.lora_target_modules for word in text.split()] or list(LORA_TARGETS)
    if unknown := [name for name in targets if name not in LORA_TARGETS]:
        raise OptionError(f"'{unknown[0]}' is none of {', '.join(LORA_TARGETS)}.{suggestion(unknown[0], LORA_TARGETS)}")
    dtype, capacity = dtype_of(training), training.moe_expert_capacity_factor or 0.0
    cut_pieces = training.coc_parallel_num if training.use_ascend_coc else 1
    return Recipe(
        training.micro_batch_size,
        training.seq_length or USUAL_LENGTH,
        sequence_parallel=training.sequence_parallel and mesh.tp > 1,
        unfused=frozenset(kind for kind, is_fused in fused.items() if not is_fused),
        gradient_dtype=dtype if training.fp16 or training.grad_reduce_in_bf16 else DType.FP32,
        fused_accumulation=training.gradient_accumulation_fusion and not training.use_torch_fsdp2,
        pieces=_FUSED_PIECES if training.use_ascend_mc2 else cut_pieces,
        head_slices=training.output_layer_slice_num,
        square_alibi=training.square_alibi_mask,
        duplex_ring=training.use_cp_send_recv_overlap,
        gathers_tokens=training.moe_token_dispatcher_type == "allgather",
        capacity=capacity if training.moe_pad_expert_input_to_capacity else min(capacity, 1.0),
        lora_rank=training.lora_r or 0,
        lora_targets=tuple(own for name in targets for own in LORA_TARGETS[name]),
    )


def _uneven(layer: Layer, mesh: Mesh, recipe: Recipe) -> Iterator[str]:
    mixer, block, tp = layer.mixer, layer.feed_forward, mesh.tp
    mlp = block if isinstance(block, Mlp) else block.shared
    if not isinstance(mixer, LinearAttention) and mixer.heads % (tp * mesh.ulysses):
        over = "tp" if mesh.ulysses == 1 else "tp x Ulysses' cp"
        yield f"The model's {mixer.heads} attention heads do not divide among the {tp * mesh.ulysses} chips of {over}."
    if isinstance(mixer, Attention) and mixer.kv_heads % tp:
        yield f"The model's {mixer.kv_heads} KV heads do not divide among --tp {tp}, and Megatron does not repeat them."
    if mlp and mlp.width % tp:
        yield f"The MLP's width of {mlp.width} does not divide among --tp {tp}."
    if isinstance(block, Experts):
        if block.count % mesh.expert_ranks:
            yield f"The model's {block.count} experts do not divide among {mesh.expert_ranks} chips."
        if block.mlp.width % mesh.expert_tp:
            yield f"An expert's width of {block.mlp.width} does not divide among --tp {tp}."
        if tp > 1 and not recipe.sequence_parallel:
            yield "With experts, --tp needs --sequence-parallel."
