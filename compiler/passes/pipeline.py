"""The passes, in the order in which they run."""

from compiler.passes.aipp import take_pixels
from compiler.passes.common_subexpressions import eliminate_common_subexpressions
from compiler.passes.context import Pass
from compiler.passes.folding import fold_constants
from compiler.passes.formats import assign_formats
from compiler.passes.fusions.activations import fuse_gelu, fuse_silu, fuse_swiglu
from compiler.passes.fusions.bias import fuse_bias
from compiler.passes.fusions.convolution import fuse_batch_norm, fuse_padding
from compiler.passes.fusions.matmul_transpose import fold_transposes
from compiler.passes.fusions.norms import fuse_add_norm, fuse_layer_norm, fuse_rms_norm
from compiler.passes.precision import lower_precision
from compiler.passes.pruning import prune
from compiler.passes.simplification import simplify
from compiler.passes.transdata import remove_transdata
from compiler.passes.write_order import order_writes

PIPELINE = (
    Pass("write_order", "Order in-place ops and readers of their memory", order_writes, level=1, required=True),
    Pass("constant_folding", "Turn ops over constants into constants", fold_constants, level=1),
    Pass("pruning", "Remove nodes that no output needs", prune),
    Pass("simplification", "Remove no-ops; merge chains of reshapes, transposes and casts", simplify),
    Pass("cse", "Merge equal constants and equal nodes", eliminate_common_subexpressions),
    Pass("pad_fusion", "Fold zero padding into a convolution", fuse_padding),
    Pass("conv_bn_fusion", "Fold a BatchNorm or a scale into a convolution's weights", fuse_batch_norm),
    Pass("bias_fusion", "Make an added constant the bias of a matmul or convolution", fuse_bias),
    Pass("gelu_fusion", "Recognise GELU, exact or by tanh", fuse_gelu),
    Pass("silu_fusion", "Recognise SiLU", fuse_silu),
    Pass("swiglu_fusion", "Join SiLU and the product that it gates", fuse_swiglu),
    Pass("layer_norm_fusion", "Recognise LayerNorm", fuse_layer_norm),
    Pass("rms_norm_fusion", "Recognise RMSNorm", fuse_rms_norm),
    Pass("add_norm_fusion", "Join a residual Add and the norm after it", fuse_add_norm),
    Pass("transpose_fusion", "Fold a Transpose into a matmul's flags", fold_transposes),
    Pass("aipp", "Feed 8-bit pixels to the first convolution (--aipp)", take_pixels, level=1),
    Pass("precision", "Choose dtypes and insert casts (--precision)", lower_precision, level=1, required=True),
    Pass("cast_removal", "Remove the casts that the choice of dtypes made needless", simplify),
    Pass("formats", "Choose storage formats and insert TransData", assign_formats, level=1, required=True),
    Pass("format_propagation", "Keep blocked formats through ops that accept them", None, level=1),
    Pass("transdata_removal", "Cancel, share and merge TransData", remove_transdata),
    Pass("ub_fusion", "Run chains of ops as one kernel, through the Unified Buffer or FixPipe", None),
)
