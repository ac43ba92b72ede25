from ciffnet_support.terminal import brief, note, say


def test_brief_output_keeps_results_and_warnings(capsys):
    with brief():
        note("Epoch 1")
        note("Warning: no context")
        say("AUC")
    note("Epoch 2")
    assert tuple(capsys.readouterr()) == ("AUC\n", "Warning: no context\nEpoch 2\n")
