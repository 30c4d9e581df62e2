"""Loaded by every process of a test vLLM: lets its GPU model runner work under Triton's interpreter."""

import importlib.abc
import importlib.machinery
import sys


def _claim_triton(module):
    module.HAS_TRITON = True  # vLLM looks for a driver, which the interpreter does not need


class AfterImport(importlib.abc.MetaPathFinder):
    hooks = {"vllm.triton_utils.importing": _claim_triton}  # noqa: RUF012

    def find_spec(self, name, path, target=None):
        if name not in self.hooks:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), self.hooks[name](module))
        return spec


sys.meta_path.insert(0, AfterImport())
