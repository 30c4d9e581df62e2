"""A Dockerfile carried out without a container engine.

A folder stands for the image's root, and this machine's programs for the base image. Each path that the
deployment owns is moved into that folder, and each address to loopback.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from string import Template

from dockerfile_parse import DockerfileParser

from dandyroll_harness.processes import free_port

REPOSITORY = Path(__file__).parents[2]
DEPLOY = REPOSITORY / "deploy"

_PATHS = re.compile(r"(?<![\w./])/(opt|tmp|data|etc/dandyroll|var/lib/dandyroll)\b")


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Image:
    def __init__(self, name, folder, base_env):
        self.root, self.port, self.metrics_port = folder / "root", free_port(), free_port()
        self.env, self.settings = dict(base_env), {}
        self._dockerfile = DEPLOY / f"docker/{name}.Dockerfile"
        self._arguments, self._stage, self._stage_envs = {}, None, {}
        with self._dockerfile.open("rb") as file:
            steps = [(step["instruction"], step["value"]) for step in DockerfileParser(fileobj=file).structure]
        for instruction, value in steps:
            self._carry_out(instruction, self.local(value), base_env)

    def local(self, text):
        text = _PATHS.sub(lambda path: f"{self.root}{path[0]}", text)
        ports = {"8080": self.port, "9464": self.metrics_port}
        return re.sub(r"(?:0\.0\.0\.0|127\.0\.0\.1):(8080|9464)\b", lambda port: f"127.0.0.1:{ports[port[1]]}", text)

    def path(self, inside):
        return self.root / inside.lstrip("/")

    def command(self, arguments):
        return [*json.loads(self.settings["ENTRYPOINT"]), *map(self.local, arguments)]

    def _carry_out(self, instruction, value, base_env):
        match instruction:
            case "FROM":
                self._begin_stage(*value.split()[::2], base_env=base_env)
            case "ARG" | "ENV":
                pairs = shlex.split(Template(value).substitute(self._arguments | self.env))
                (self.env if instruction == "ENV" else self._arguments).update(pair.split("=", 1) for pair in pairs)
            case "COPY":
                self._copy(*value.split())
            case "RUN":
                run("sh", "-c", value, env=os.environ | self.env, cwd=self.root, umask=0o022)
            case "USER" | "ENTRYPOINT" | "CMD" | "HEALTHCHECK" | "EXPOSE" | "COMMENT":
                self.settings[instruction] = value
            case _:
                raise NotImplementedError(instruction)

    def _begin_stage(self, parent, name=None, *, base_env):
        if self._stage:
            self._stage_envs[self._stage] = self.env
            self.root.rename(self.root.with_name(self._stage))
        self._stage, self.env = name, dict(self._stage_envs.get(parent, base_env))
        (self.root / "opt").mkdir(parents=True)

    def _copy(self, *words):
        *flags, source, target = words
        if flags:
            stage = self.root.with_name(flags[0].removeprefix("--from="))
            (stage / Path(source).relative_to(self.root)).rename(target)
            return
        rules = Path(f"{self._dockerfile}.dockerignore").read_text().splitlines()
        assert source == "." and "*" in rules, "only a context that lists what goes in is understood"
        for name in (rule[1:] for rule in rules if rule.startswith("!")):
            Path(target, name).parent.mkdir(parents=True, exist_ok=True)
            if (REPOSITORY / name).is_dir():
                shutil.copytree(REPOSITORY / name, Path(target, name), ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(REPOSITORY / name, Path(target, name))
