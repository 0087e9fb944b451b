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
    "filter_sizes": "Conv2DBackpropFilter DepthwiseConv2dNativeBackpropFilter",
    "input_sizes": "Conv2DBackpropInput DepthwiseConv2dNativeBackpropInput",
    "k": "InTopKV2 TopKV2",
    "ksize strides": "MaxPoolGradV2 MaxPoolV2",
    "multiples": "Tile",
    "num_lower num_upper": "MatrixBandPart",
    "num_segments": "UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum",
    "orig_input_shape": "AvgPoolGrad",
    "paddings": "MirrorPad Pad PadV2",
    "perm": "Transpose",
    "reduction_indices": "All Any Max Mean Min Prod Sum",
    "shape": "BroadcastTo Reshape ScatterNd",
    "shape begin end strides": "StridedSliceGrad",
    "size": "ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor",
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
