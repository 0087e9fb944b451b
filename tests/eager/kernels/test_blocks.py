import math

import pytest


def test_space_to_batch(check_op):
    def call(draw):
        block = [draw.randint(1, 3) for _ in range(draw.randint(0, 3))]
        paddings = draw.below(3, (len(block), 2))
        space = [
            -sum(pair) % step + step * draw.randint(0, 2)
            for pair, step in zip(paddings, block, strict=True)
        ]
        value = draw.array((draw.size(), *space, *draw.shape(0, 2)))
        return [value, draw.ints(block), draw.ints(paddings)], {}

    check_op("SpaceToBatchND", call)


def test_batch_to_space(check_op):
    def call(draw):
        block = [draw.randint(1, 3) for _ in range(draw.randint(0, 3))]
        value = draw.array((draw.size() * math.prod(block), *draw.shape(len(block), 4)))
        return [value, draw.ints(block), draw.ints(draw.below(2, (len(block), 2)))], {}

    check_op("BatchToSpaceND", call)


@pytest.mark.parametrize("op", ["SpaceToDepth", "DepthToSpace"])
def test_space_and_depth(check_op, op):
    def call(draw):
        block, layout = draw.randint(2, 3), draw.choice(["NHWC"] * 9 + ["NCHW"])
        scales = (1, block, block, 1) if op == "SpaceToDepth" else (1, 1, 1, block * block)
        value = draw.array([draw.size() * scale for scale in scales])
        return [value], {"block_size": block, "data_format": layout}

    check_op(op, call)
