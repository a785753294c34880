"""The ways in which a projection's weights and inputs can be quantised."""

from dataclasses import dataclass

from compiler.ir import DType


@dataclass(frozen=True, slots=True)
class Scheme:
    name: str
    weights: DType | None = None
    """None, like `inputs`, where they keep the model's dtype."""
    inputs: DType | None = None
    dynamic: bool = False
    """Each token's inputs are scaled by their own largest, and not by a constant."""
    group_size: int = 0
    """Weights along K that share a scale, or 0 where a whole output channel does."""
    scales: DType | None = None

    def group_size_for(self, depth: int) -> int:
        """A depth that the groups do not divide, such as a rank's slice of it, has one scale for each channel."""
        return self.group_size if 0 < self.group_size < depth and depth % self.group_size == 0 else 0

    def scale_dtype(self, dtype: DType) -> DType:
        return self.scales or (DType.FP32 if self.inputs else dtype)

    def weight_bytes(self, features: int, depth: int, dtype: DType) -> int:
        """What a matrix of a model in `dtype` takes, with its scales."""
        if self.weights is None:
            return dtype.nbytes(features * depth)
        scales = features * (depth // (self.group_size_for(depth) or depth))
        return self.weights.nbytes(features * depth) + self.scale_dtype(dtype).nbytes(scales)


UNQUANTISED = Scheme("none")
SCHEMES = {
    scheme.name: scheme
    for scheme in (
        UNQUANTISED,
        Scheme("w8a8", DType.INT8, DType.INT8),
        Scheme("w8a8_dynamic", DType.INT8, DType.INT8, dynamic=True),
        Scheme("w8a16", DType.INT8),
        Scheme("w4a16", DType.INT4, group_size=128),
        Scheme("w4a8", DType.INT4, DType.INT8, dynamic=True, group_size=256),
        Scheme("w4a4", DType.INT4, DType.INT4, dynamic=True),
        Scheme("fp8", DType.FP8_E4M3, DType.FP8_E4M3),
        Scheme("fp8_dynamic", DType.FP8_E4M3, DType.FP8_E4M3, dynamic=True),
        Scheme("mxfp4", DType.INT4, group_size=32, scales=DType.FP8_E5M2),
    )
}
