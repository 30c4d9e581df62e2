from dandyroll_engine.vllm.command import vllm_args as command

__all__ = ["command"]
