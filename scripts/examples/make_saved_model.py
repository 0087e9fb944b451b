"""Writes the TF1 SavedModel in `collatz/`, which has a cond inside a loop. Needs TensorFlow.

For each number it counts the steps to 1, where a step halves an even number and turns an odd one
into `multiplier * n + 1`. The multiplier is a variable.
"""

import shutil
from pathlib import Path

from tensorflow.compat import v1

v1.disable_v2_behavior()
folder = Path(__file__).with_name("collatz")
shutil.rmtree(folder, ignore_errors=True)

multiplier = v1.Variable(3, dtype=v1.int64, name="multiplier")
numbers = v1.placeholder(v1.int64, [None], "numbers")


def count_steps(number):
    def step(n, count):
        even = v1.equal(n % 2, 0)
        return v1.cond(even, lambda: n // 2, lambda: multiplier * n + 1), count + 1

    return v1.while_loop(lambda n, _: n > 1, step, [number, v1.constant(0, v1.int64)])[1]


steps = v1.identity(v1.map_fn(count_steps, numbers), "steps")
with v1.Session() as session:
    session.run(multiplier.initializer)
    v1.saved_model.simple_save(session, str(folder), {"numbers": numbers}, {"steps": steps})
