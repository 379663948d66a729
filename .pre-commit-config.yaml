# The tools come from .venv, so their versions are those of constraints.txt. Set up: .venv/bin/pre-commit install
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: whitespace
        name: white space and conflict markers
        entry: git diff --cached --check
        language: system
        pass_filenames: false
      - id: large-files
        name: no file over 500 kB
        entry: sh -c '! find "$@" -type f -size +500k | grep .' --
        language: system
