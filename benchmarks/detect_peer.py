"""vLLM's detector, in vLLM's own environment. `ask` runs this file there."""

import json
import os
import subprocess
import sys
import time


def ask(jobs):
    """A job has `scheme`, `secrets` and `texts` (lists of ids). Its reply has the least p-value of each text,
    and the CPU seconds that each took."""
    from dandyroll_harness.vllm import vllm_python

    command, env = vllm_python()
    env = os.environ | env | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run([*command, __file__], input=json.dumps(jobs), env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def _run(scheme, secrets, texts):
    from vllm.v1.watermarking.gumbel import DualKeyGumbelWatermarkDetector, GumbelWatermarkDetector

    kind = {"gumbel": GumbelWatermarkDetector, "dual_key_gumbel": DualKeyGumbelWatermarkDetector}[scheme]
    detectors, reply = [kind(secret) for secret in secrets], {"p_values": [], "seconds": []}
    for ids in texts:
        start = time.process_time()
        reply["p_values"].append(min(detector.detect(ids).p_value for detector in detectors))
        reply["seconds"].append(time.process_time() - start)
    return reply


if __name__ == "__main__":
    print(json.dumps([_run(**job) for job in json.load(sys.stdin)]))
