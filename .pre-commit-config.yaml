# The same linters as tests/run, from the .venv that it makes.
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
        types: [python]
      - id: layers
        name: import layers
        entry: .venv/bin/lint-imports --no-cache
        language: system
        types: [python]
        pass_filenames: false
      - id: secrets
        name: no keys outside the tests' data
        entry: This looks like a watermark key, a signing key or a pseudonym secret.
        language: fail
        files: \.(key|pem|secret)$
        exclude: ^tests/data/
