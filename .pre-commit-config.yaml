# The linters of tests/run, from the .venv that it makes. mypy is left to tests/run, since it is too slow for each commit.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]  # it also formats the manual's examples
      - id: layers
        name: import layers
        entry: .venv/bin/lint-imports --no-cache
        language: system
        always_run: true  # a deleted module, or a change to pyproject.toml, can break them too
        pass_filenames: false
      - id: secrets
        name: no keys outside the tests' data
        entry: This looks like a watermark key, a signing key or a pseudonym secret.
        language: fail
        files: \.(key|pem|secret)$
        exclude: ^tests/data/
