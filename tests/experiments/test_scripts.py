"""Every script still starts. Most take too long to run here."""

import pkgutil
import runpy
import sys

import pytest

import experiments

WITHOUT_HELP = {"published", "settings_table", "study"}
SCRIPTS = [module.name for module in pkgutil.iter_modules(experiments.__path__) if not module.ispkg]


@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")  # Other tests import them.
@pytest.mark.parametrize("name", sorted(set(SCRIPTS) - WITHOUT_HELP))
def test_it_has_help(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_module(f"experiments.{name}", run_name="__main__")
    assert stopped.value.code == 0 and capsys.readouterr().out.startswith("Usage:")
