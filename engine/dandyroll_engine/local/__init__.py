"""A small model on a CPU that really samples with the watermark, behind vLLM's wire format."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
