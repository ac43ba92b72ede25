# These hooks run the tools in .venv, whose versions constraints.txt pins, so they agree with `make lint`.
# Run `make lint` once to create .venv, and then `pre-commit install`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --force-exclude
        language: system
        types_or: [python, pyi, jupyter]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, pyi, jupyter]
        require_serial: true
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        types_or: [python, pyi]
        # A change in one file can break another, so mypy checks all that pyproject.toml lists.
        pass_filenames: false
