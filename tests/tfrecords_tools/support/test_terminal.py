from tfrecords_tools._support.messages import logger, warn
from tfrecords_tools._support.terminal import brief, say


def test_brief_output_keeps_results_and_warnings(capsys):
    with brief():
        logger.info("Epoch 1")
        warn("no context")
        say("AUC")
    logger.info("Epoch 2")
    assert tuple(capsys.readouterr()) == ("AUC\n", "Warning: no context\nEpoch 2\n")
