"""Importing TensorFlow only where it is needed, and quietly."""

import gc
import os
import sys


def start_tensorflow() -> None:
    """Import TensorFlow without its start-up notices, some of which no log level silences."""
    if "tensorflow" in sys.modules:
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    screen = os.dup(2)
    gc.disable()
    try:
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), 2)
            import tensorflow as tf
    finally:
        os.dup2(screen, 2)
        os.close(screen)
        # TensorFlow's own objects never die. Left among the others, they slow every collection down.
        gc.freeze()
        gc.enable()
    tf.get_logger().setLevel("ERROR")
