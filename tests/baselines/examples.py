import doctest

from ciffnet import baselines


def assert_example_runs(documented):
    """The example in its docstring gives the output that it shows."""
    names = dict(vars(baselines))
    example = doctest.DocTestParser().get_doctest(documented.__doc__, names, documented.__name__, None, 0)
    result = doctest.DocTestRunner(verbose=False).run(example)
    assert result.attempted and not result.failed
