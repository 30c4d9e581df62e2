"""Compile into numba's cache what a gateway compiles when it starts, whatever its tenants and backends."""

from pathlib import Path
from tempfile import TemporaryDirectory

from dandyroll_engine.watermark import PARAMETERS
from dandyroll_gateway.server.warm import compile_second_half, is_first_start, warm
from dandyroll_policies.admin import write_starter
from dandyroll_policies.config import SETTINGS_FILE, load_config

with TemporaryDirectory() as name:
    folder = Path(name)
    write_starter(folder, "any", "http://127.0.0.1:8000", plugin=False, listen="127.0.0.1:8080")
    with (folder / SETTINGS_FILE).open("a") as settings:
        settings.write("    speculative: true\n")
    for scheme in PARAMETERS:
        (folder / "tenants" / f"{scheme}.yaml").write_text(f"watermark: {{key: any-1, scheme: {scheme}}}")
    warm(load_config(folder))
    compile_second_half()
    is_first_start()  # so that no container's start is
