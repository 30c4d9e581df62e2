apiVersion: v2
name: dandyroll
description: An OpenAI-compatible gateway for vLLM that applies each tenant's watermark policy and audits the result.
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.30.0-0"
