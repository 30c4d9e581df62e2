"""The vLLM Dockerfile, carried out over a real vLLM's environment. No engine is started."""

import json
import os
import subprocess
import tomllib
from importlib.metadata import Distribution

import pytest
from packaging.requirements import Requirement

from dandyroll_harness.vllm import HOME, install, vllm_python
from tests.deploy.image import REPOSITORY, Image, run
from tests.deploy.manifests import compose, pod, render

pytestmark = pytest.mark.vllm

VLLM = """\
import inspect, json, pkgutil, sys

sys.modules["scipy"] = None  # the tests' vLLM has it, but vLLM does not require it
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = FlexibleArgumentParser()
ServeSubcommand().subparser_init(parser.add_subparsers())
options = parser.parse_args()
files = [inspect.getfile(pkgutil.resolve_name(name)) for name in (options.worker_cls, *options.middleware)]
print(json.dumps(vars(options) | {"files": files}, default=str))
"""
"""Stands for the `vllm` command: its own parser, and the imports that the flags lead to."""


def base_image(folder):
    """The variables of an environment that sees vLLM and its packages, and installs into `folder`."""
    (python,), env = vllm_python()
    run(python, "-m", "venv", "--without-pip", folder)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "vllm.pth").write_text(run(python, "-c", "import site; print(site.getsitepackages()[0])"))
    (folder / "bin/vllm").write_text(f"#!{folder}/bin/python\n{VLLM}")
    (folder / "bin/vllm").chmod(0o755)
    paths = [path for path in env["PYTHONPATH"].split(os.pathsep) if path != str(REPOSITORY / "engine")]
    return env | {"PATH": f"{folder}/bin:/usr/bin:/bin", "PYTHONPATH": os.pathsep.join(paths)}


def pip_check(env):
    """Its complaints. The tests' vLLM is put together from two wheels, so it has some of its own."""
    return subprocess.run(["python3", "-m", "pip", "check"], env=os.environ | env, capture_output=True).stdout


def test_the_plugin_is_all_that_is_added_and_vllm_takes_the_flags(tmp_path):
    objects = render("--set=tenants.acme.watermark=off", "--set=vllm.args={--additional-config.own=1}")
    (container,) = pod(objects, "vllm")["spec"]["containers"]
    service = compose(tmp_path)["services"]["vllm"]
    env = base_image(tmp_path / "base")
    before = pip_check(env)
    image = Image("vllm", tmp_path, env)
    version = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    added = [path.stem for path in tmp_path.glob("base/lib/*/site-packages/*.dist-info")]
    assert added == [f"dandyroll_plugin-{version}"] and pip_check(env) == before

    keys = next(mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] == "keys")
    assert keys in [mount["target"] for mount in service["volumes"]]
    assert container["args"][:3] == service["command"]
    image.path(keys).mkdir(parents=True)
    output = run(*image.command(container["args"]), env=os.environ | image.env, cwd=image.root)
    options = json.loads(output.splitlines()[-1])
    assert (options["model_tag"], options["port"], options["shutdown_timeout"]) == ("org/model", 8000, 120)
    assert options["logprobs_mode"] == "processed_logprobs"
    assert options["additional_config"] == {"own": 1, "dandyroll_keys": str(image.path(keys))}
    assert [file.startswith(str(tmp_path / "base")) for file in options["files"]] == [True, True]


def test_the_local_engine_can_sit_beside_vllms_torch():
    install()
    (vllm,) = Distribution.discover(path=[str(HOME / "0.36")])
    (pin,) = next(each for each in map(Requirement, vllm.requires) if each.name == "torch").specifier
    local = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["optional-dependencies"]["local"]
    assert pin.version in next(each for each in map(Requirement, local) if each.name == "torch").specifier
