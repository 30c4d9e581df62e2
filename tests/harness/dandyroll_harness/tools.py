"""The programs that `.ci/tools` installs."""

import os
import shutil

import pytest


def unavailable(reason):
    """A skip on a developer's machine, and a failure in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def tool(name):
    return shutil.which(name) or unavailable(f'{name} is not on PATH; run with PATH="$(.ci/tools):$PATH"')
