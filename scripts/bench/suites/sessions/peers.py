"""TensorFlow's V1 session with its default settings, so with Grappler."""

import os
from pathlib import Path
from typing import Any

from bench.suites.sessions import Runner


class WithoutOneDnn(Runner):
    one_dnn = "0"

    def open(self, file: Path) -> Any:
        os.environ["TF_ENABLE_ONEDNN_OPTS"] = self.one_dnn  # read on import
        import tensorflow as tf

        v1 = tf.compat.v1
        with v1.Graph().as_default():
            v1.import_graph_def(v1.GraphDef.FromString(file.read_bytes()), name="")
            return v1.Session(config=v1.ConfigProto(device_count={"GPU": 0}))


class WithOneDnn(WithoutOneDnn):
    """Which of the two is faster depends on the processor."""

    one_dnn = "1"
