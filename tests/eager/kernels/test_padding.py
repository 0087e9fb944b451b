def margins(draw, value, most):
    return draw.ints(draw.below(most + 1, (value.ndim, 2)))


def test_pad(check_op):
    def call(draw):
        value = draw.array()
        return [value, margins(draw, value, 2)], {}

    check_op("Pad", call)


def test_pad_v2(check_op):
    def call(draw):
        value = draw.array()
        return [value, margins(draw, value, 2), draw.array((), value.dtype)], {}

    check_op("PadV2", call, traced=[0, 2])


def test_mirror_pad(check_op):
    def call(draw):
        value, mode = draw.array(), draw.choice(["REFLECT", "SYMMETRIC"])
        return [value, margins(draw, value, draw.randint(0, 2))], {"mode": mode}

    check_op("MirrorPad", call)
