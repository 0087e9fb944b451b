"""Which inputs a kernel reads as numbers, so that under JAX they cannot be traced values."""

from cluster.eager.call import Call

# The inputs, by their names in the op's signature, that decide the shape of a result.
_OPS_BY_INPUTS = {
    "axis": "ConcatV2 Cumprod Cumsum GatherV2 ReverseV2",
    "begin end strides": "StridedSlice",
    "begin size": "Slice",
    "block_shape crops": "BatchToSpaceND",
    "block_shape paddings": "SpaceToBatchND",
    "concat_dim": "Concat",
    "crop_size": "CropAndResize",
    "depth": "OneHot",
    "dim": "ExpandDims",
    "dimension": "ArgMax ArgMin",
    "dims": "Fill",
    "fft_length": "IRFFT IRFFT2D IRFFT3D RFFT RFFT2D RFFT3D",
    "fft_length axes": "FFTND IFFTND IRFFTND RFFTND",
    "filter_sizes": "Conv2DBackpropFilter Conv3DBackpropFilterV2 "
    "DepthwiseConv2dNativeBackpropFilter",
    "input_sizes": "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
    "k": "InTopKV2 MatrixDiagPartV2 MatrixDiagPartV3 MatrixSetDiagV2 MatrixSetDiagV3 TopKV2",
    "k num_rows num_cols": "MatrixDiagV2 MatrixDiagV3",
    "ksize strides": "MaxPoolGradV2 MaxPoolV2",
    "multiples": "Tile",
    "num_lower num_upper": "BatchMatrixBandPart MatrixBandPart",
    "num_segments": "UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum",
    "orig_input_shape": "AvgPoolGrad",
    "output_shape": "ImageProjectiveTransformV2 ImageProjectiveTransformV3",
    "paddings": "MirrorPad Pad PadV2",
    "perm": "ConjugateTranspose Transpose",
    "reduction_indices": "All Any Max Mean Min Prod Sum",
    "shape": "BroadcastTo Reshape ScatterNd",
    "shape begin end strides": "StridedSliceGrad",
    "size": "ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor",
    "size scale translation": "ScaleAndTranslate",
    "size_splits split_dim": "SplitV",
    "split_dim": "Split",
}
_STATIC = {op: names.split() for names, ops in _OPS_BY_INPUTS.items() for op in ops.split()}


def static_inputs(call: Call) -> tuple[bool, ...]:
    """For each flat input, whether it must be a NumPy array. A host-only kernel needs them all."""
    names = _STATIC.get(call.name, ())
    return tuple(
        call.row.host_only or arg.name in names
        for arg in call.signature.inputs
        for _ in arg.dtypes(call.attrs)
    )
