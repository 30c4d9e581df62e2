"""The chart and the Compose file, as their own tools render them."""

import json
import os

import yaml

from dandyroll_harness.tools import tool
from tests.deploy.image import DEPLOY, run

CHART = DEPLOY / "helm/dandyroll"
LEAST = "--set=gateway.image=gateway:1,vllm.image=vllm:1,vllm.model=org/model"


def helm(*arguments):
    return run(tool("helm"), *arguments, env=os.environ | {"KUBECONFIG": os.devnull})


def render(*flags):
    """The objects of a release named `r`, by kind and name."""
    objects = filter(None, yaml.safe_load_all(helm("template", "r", CHART, "--kube-version=1.34.0", LEAST, *flags)))
    return {(item["kind"], item["metadata"]["name"]): item for item in objects}


def pod(objects, component):
    return objects["StatefulSet", f"r-{component}"]["spec"]["template"]


def compose(config, owner="1234:1234"):
    env = {"MODEL": "org/model", "CONFIG": str(config), "CONFIG_OWNER": owner}
    arguments = "--file", DEPLOY / "compose/compose.yaml", "--env-file", os.devnull, "config", "--format=json"
    return json.loads(run(tool("docker-compose"), *arguments, env=env))
