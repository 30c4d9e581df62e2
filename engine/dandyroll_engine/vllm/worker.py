"""vLLM's worker for this device, with the plugin's hooks in its sampler."""

from typing import Any

from vllm.distributed.parallel_state import get_pcp_group, get_tp_group
from vllm.logger import init_logger
from vllm.platforms import current_platform

from dandyroll_engine.vllm.compatibility import UnsupportedEngineError, check_config, check_runner, keys_folder

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as StockWorker
elif current_platform.is_cuda():
    from vllm.v1.worker.gpu_worker import Worker as StockWorker
else:
    raise UnsupportedEngineError(f"there are no kernels for {current_platform.device_name}")

logger = init_logger("vllm.dandyroll")


class Worker(StockWorker):  # type: ignore[misc]
    """Refuses to start unless the engine can be marked and the kernels pass their test."""

    _hooks = None

    def init_device(self) -> None:
        check_config(self.vllm_config)
        super().init_device()

    def load_model(self, *arguments: Any, **options: Any) -> None:
        # Imported late, as the CPU worker first has to adapt vLLM's buffers.
        from dandyroll_engine.kernels.selftest import WrongDrawError, self_test
        from dandyroll_engine.vllm.key_lookup import KeyLookup
        from dandyroll_engine.vllm.sampler import CpuMarker, GpuMarker, SamplerHooks

        super().load_model(*arguments, **options)
        runner = self.model_runner
        if not getattr(runner, "is_last_pp_rank", True):
            return
        check_runner(runner)
        triton = not current_platform.is_cpu() or self.vllm_config.additional_config.get("dandyroll_triton")

        def new_marker(slots: int) -> GpuMarker | CpuMarker:
            return GpuMarker(slots, runner.device) if triton else CpuMarker()

        try:
            checked = self_test(new_marker, runner.device, self.model_config.get_vocab_size())
        except WrongDrawError as error:
            raise UnsupportedEngineError(f"in the start-up test, {error}") from None
        logger.info("Dandyroll's kernels drew all %d tokens of the start-up test as the reference does", checked)
        marker = new_marker(runner.max_num_reqs)
        keys = keys_folder(self.vllm_config)
        groups = [group.cpu_group for group in (get_tp_group(), get_pcp_group()) if group.world_size > 1]
        self._hooks = SamplerHooks(runner.sampler, runner.rejection_sampler, marker, KeyLookup(keys, groups))
        logger.info("Dandyroll marks requests with %s kernels and the keys in %s", marker.kernels, keys)

    def compile_or_warm_up_model(self, *arguments: Any, **options: Any) -> Any:
        result = super().compile_or_warm_up_model(*arguments, **options)
        if self._hooks is not None:
            self._hooks.warming_up = False
        return result
