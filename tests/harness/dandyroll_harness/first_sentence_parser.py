"""A reasoning parser for vLLM under which any model reasons: its first sentence is the reasoning."""

from vllm.reasoning import ReasoningParserManager
from vllm.reasoning.deepseek_r1_reasoning_parser import DeepSeekR1ReasoningParser


@ReasoningParserManager.register_module("first_sentence")
class FirstSentenceParser(DeepSeekR1ReasoningParser):
    start_token, end_token = "<issue_start>", "."
