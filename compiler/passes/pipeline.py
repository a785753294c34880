"""The passes, in the order in which they run."""

from collections.abc import Callable

from compiler.passes.aipp import take_pixels
from compiler.passes.attention_decomposition import decompose_attention
from compiler.passes.boundary import limit_cores, set_boundary
from compiler.passes.common_subexpressions import eliminate_common_subexpressions
from compiler.passes.context import Context, Pass
from compiler.passes.folding import fold_constants
from compiler.passes.formats import assign_formats
from compiler.passes.fusions.activations import fuse_gelu, fuse_silu, fuse_swiglu
from compiler.passes.fusions.attention import fuse_attention
from compiler.passes.fusions.bias import fuse_bias
from compiler.passes.fusions.convolution import fuse_batch_norm, fuse_padding
from compiler.passes.fusions.exported import orient_weights, restore_exported_ops
from compiler.passes.fusions.matmul_transpose import fold_transposes
from compiler.passes.fusions.norms import fuse_add_norm, fuse_layer_norm, fuse_rms_norm
from compiler.passes.fusions.requantisation import fold_quantisation
from compiler.passes.fusions.rotary import fuse_rotary
from compiler.passes.fusions.siblings import fuse_conv_relu_siblings, fuse_conv_siblings, fuse_matmul_siblings
from compiler.passes.implementation_mode import select_quick_forms
from compiler.passes.input_copies import remove_input_copies
from compiler.passes.l2_fusion import slice_batches
from compiler.passes.precision import lower_precision
from compiler.passes.pruning import prune
from compiler.passes.simplification import simplify
from compiler.passes.switch_file import GRAPH_FUSION, UB_FUSION
from compiler.passes.tensor_moves import remove_tensor_moves
from compiler.passes.topk import rewrite_topk
from compiler.passes.transdata import remove_transdata
from compiler.passes.write_order import order_writes


def _required(name: str, description: str, run: Callable[[Context], None]) -> Pass:
    return Pass(name, description, run, level=1, required=True)


def _fusion(name: str, description: str, run: Callable[[Context], None], cann: str = "", on: bool = True) -> Pass:
    return Pass(name, description, run, on, section=GRAPH_FUSION, cann_names=tuple(cann.split()))


def _ub_fusion(name: str, description: str, cann: str = "") -> Pass:
    return Pass(name, description, None, section=UB_FUSION, cann_names=tuple(cann.split()))


CUSTOM_PASSES_FOLLOW = "cse"

PIPELINE = (
    _required(
        "boundary", "Take frames or fp16 inputs, and give outputs their dtypes, as atc's options ask", set_boundary
    ),
    _required("write_order", "Order in-place ops and the readers of their memory", order_writes),
    Pass("constant_folding", "Turn ops over constants into constants", fold_constants, level=1),
    Pass("tensor_move_removal", "Delete copies whose readers can use the source", remove_tensor_moves),
    Pass("input_copy_removal", "Let in-place ops write straight into graph inputs", remove_input_copies, level=1),
    _fusion("topk", "Turn TopK into the chip's AI Core kernel", rewrite_topk, "TopKFusionPass"),
    _required("attention_decomposition", "Write attention out where the chip lacks the kernel", decompose_attention),
    Pass("pruning", "Remove nodes that no output needs", prune),
    Pass("simplification", "Remove no-ops; merge chains of reshapes, transposes and casts", simplify),
    Pass("cse", "Merge equal constants and equal nodes", eliminate_common_subexpressions),
    _fusion("attention_fusion", "Recognise attention, where the chip has the kernel", fuse_attention),
    _fusion("rope_fusion", "Recognise rotary position embedding", fuse_rotary),
    _fusion(
        "export_fusion", "Rejoin the scales, splits and GroupNorms that exporters take apart", restore_exported_ops
    ),
    _fusion("pad_fusion", "Fold zero padding into a convolution", fuse_padding),
    _fusion(
        "conv_bn_fusion",
        "Fold a BatchNorm or a scale into a convolution's weights",
        fuse_batch_norm,
        "ConvBatchnormFusionPass ConvScaleFusionPass",
    ),
    _fusion(
        "bias_fusion", "Make an added constant a matmul's or convolution's bias", fuse_bias, "MatMulBiasAddFusionPass"
    ),
    _fusion("gelu_fusion", "Recognise GELU, exact or by tanh", fuse_gelu),
    _fusion("silu_fusion", "Recognise SiLU", fuse_silu),
    _fusion("swiglu_fusion", "Join SiLU and the product that it gates", fuse_swiglu),
    _fusion("layer_norm_fusion", "Recognise LayerNorm", fuse_layer_norm),
    _fusion("rms_norm_fusion", "Recognise RMSNorm", fuse_rms_norm),
    _fusion("add_norm_fusion", "Join a residual Add and the norm after it", fuse_add_norm),
    _fusion("transpose_fusion", "Fold a Transpose into a matmul's flags", fold_transposes),
    _fusion(
        "sibling_conv_relu_fusion",
        "Merge Conv+ReLU branches that read one tensor",
        fuse_conv_relu_siblings,
        "SameInputConv2dPass",
    ),
    _fusion("sibling_conv_fusion", "Merge any convolutions that read one tensor", fuse_conv_siblings, on=False),
    _fusion("sibling_matmul_fusion", "Merge matmuls that read one tensor", fuse_matmul_siblings, on=False),
    _fusion(
        "requant_fusion",
        "Keep activations in int8 from one quantised product to the next",
        fold_quantisation,
        "V100RequantFusionPass V200RequantFusionPass",
    ),
    _required("implmode", "Take the quick forms of activations, given --op_select_implmode", select_quick_forms),
    Pass("weight_orientation", "Store a Linear's weight as [N, K], as PyTorch does", orient_weights),
    Pass("aipp", "Feed 8-bit pixels to the first convolution, given --aipp or an AIPP file", take_pixels, level=1),
    _required("precision", "Choose dtypes by --precision and insert casts", lower_precision),
    Pass("cast_removal", "Remove the casts that the choice of dtypes made needless", simplify),
    _required("formats", "Choose storage formats and insert TransData", assign_formats),
    Pass("format_propagation", "Keep blocked formats through the ops that accept them", None, level=1),
    Pass("transdata_removal", "Cancel, share and merge TransData", remove_transdata),
    Pass("l2_fusion", "Run convolutions on slices of the batch that fit L2, where the chip does", slice_batches),
    _required("core_limit", "Hold every kernel to the cores of --aicore-num", limit_cores),
    Pass("ub_fusion", "Run several ops as one kernel; off, it overrides the next three", None),
    Pass("engine_fusion", "Quantise inside a norm or SwiGLU, and write both caches at once, as engines do", None),
    _ub_fusion(
        "ub_cube_fusion", "Put elementwise ops inside the matmul or convolution before them", "TbeFixPipeFusionPass"
    ),
    _ub_fusion("ub_elementwise_fusion", "Join elementwise ops", "AutomaticUbFusion TbeEltwiseFusionPass"),
    Pass(
        "task_free_concat", "Let producers write straight into a Concat, and readers read straight from a Split", None
    ),
)
