"""The programs that `.ci/tools` installs."""

import os
import shutil
from pathlib import Path

import pytest


def unavailable(reason):
    """A skip on a developer's machine, and a failure in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def tool(name):
    return shutil.which(name) or unavailable(f'{name} is not on PATH; run with PATH="$(.ci/tools):$PATH"')


def node_module(name):
    """The folder of an npm package."""
    folders = (Path(folder, "node_modules", name) for folder in os.get_exec_path())
    return next(filter(Path.is_dir, folders), None) or unavailable(f'no {name}; run with PATH="$(.ci/tools):$PATH"')
