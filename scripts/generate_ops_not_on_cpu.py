"""Write cluster/eager/ops_not_on_cpu.txt from the registries of the installed TensorFlow.

Run it as `.venv/bin/python scripts/generate_ops_not_on_cpu.py`.
"""

from pathlib import Path

import tensorflow as tf
from tensorflow.core.framework import op_def_pb2
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.framework import kernels

TABLE = Path(__file__).parents[1] / "cluster" / "eager" / "ops_not_on_cpu.txt"


def main() -> None:
    buffer = pywrap_tf_session.TF_GetAllOpList()
    ops = op_def_pb2.OpList.FromString(pywrap_tf_session.TF_GetBuffer(buffer)).op
    registered = kernels.get_all_registered_kernels().kernel
    on_cpu = {kernel.op for kernel in registered if kernel.device_type in ("CPU", "DEFAULT")}
    retired = {op.name for op in ops if 0 < op.deprecation.version <= tf.version.GRAPH_DEF_VERSION}
    names = sorted({op.name for op in ops} - on_cpu | retired)
    header = f"# Made by scripts/generate_ops_not_on_cpu.py from TensorFlow {tf.__version__}."
    TABLE.write_text("\n".join([header, *names, ""]), "ascii")
    print(f"wrote {len(names)} ops to {TABLE}")


if __name__ == "__main__":
    main()
