import os
from contextlib import ExitStack, contextmanager

import pytest

from dandyroll_harness.gateway import gateway, write_config
from dandyroll_harness.scripted_backend import scripted_backend

MARK = {"key": "acme-1", "scheme": "gumbel"}


@pytest.fixture
def stack():
    with ExitStack() as running:
        yield running


@pytest.fixture
def patched(tmp_path):
    """Returns the environment for a gateway whose workers first run these lines, such as to shorten a wait."""

    def environment(*lines):
        (site := tmp_path / "site").mkdir()
        in_workers = "import sys\nif '--multiprocessing-fork' in sys.orig_argv:"
        (site / "sitecustomize.py").write_text("\n    ".join((in_workers, *lines)))
        return {"PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])}

    return environment


@pytest.fixture(scope="session")
def plugin_gateway(tmp_path_factory):
    """Starts a scripted plugin backend, as `.backend`, and a gateway in front of it."""

    @contextmanager
    def start(tenants=None, *, flags=(), backend_flags=(), backend_settings=None, env=None, **settings):
        folder = tmp_path_factory.mktemp("config")
        with scripted_backend(folder / "keys", "plugin", *backend_flags) as backend:
            backend.change(**backend_settings or {})
            backends = [{"url": backend.url, "watermark": "plugin"}]
            write_config(folder, backends, tenants or {"acme": {"watermark": MARK}}, **settings)
            with gateway(folder, *flags, env=env) as running:
                running.backend = backend
                yield running

    return start
