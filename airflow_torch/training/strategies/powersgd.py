"""DDP with torch's PowerSGD hook: each matrix of gradients travels as two thin factors."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.futures import Future

from airflow_torch.training import randomness
from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.strategies.base import State
from airflow_torch.training.strategies.ddp import DdpStrategy

# Above rank 2 torch orthogonalises by QR, which a gradient of zeros does not break.
DEFAULTS = {"matrix_approximation_rank": 4, "start_powerSGD_iter": 10, "orthogonalization_epsilon": 1e-8}


class PowerSgdStrategy(DdpStrategy):
    has_own_state = True

    def __init__(
        self, model: nn.Module, context: DistributedContext, settings: State, options: State
    ) -> None:
        for_ddp = {name: value for name, value in options.items() if name not in DEFAULTS}
        # The hook's memory goes by bucket, so the buckets must be the same after a resume.
        super().__init__(model, context, settings, {**for_ddp, "find_unused_parameters": True})
        self._device = context.device
        self._state = PowerSGDState(None, **{name: options.get(name, DEFAULTS[name]) for name in DEFAULTS})
        self.wrapped.register_comm_hook(None, self._exchange)

    def capture(self) -> tuple[State, State]:
        state = self._state
        generator = randomness.portable_state(state.rng.get_state())
        shared = {"iter": state.iter, "rng": generator, "p": state.p_memory_dict, "q": state.q_memory_dict}
        return shared, {"errors": state.error_dict}

    def restore(self, shared: State, own: State) -> None:
        state = self._state
        state.iter = shared["iter"]
        state.rng.set_state(shared["rng"])
        state.p_memory_dict, state.q_memory_dict, state.error_dict = (
            {bucket: tensor.to(self._device) for bucket, tensor in saved.items()}
            for saved in (shared["p"], shared["q"], own["errors"])
        )

    def reshard(self, shared: State, ranks: list[State]) -> str:
        means = {key: sum(rank["errors"][key] for rank in ranks) / len(ranks) for key in ranks[0]["errors"]}
        self.restore(shared, {"errors": means})
        return f"Merged the compression errors of {len(ranks)} ranks: every rank goes on with their mean."

    def _needs_ddp_alone(self, options: State) -> bool:
        return True  # the compression changes the gradients

    def _payload(self) -> int:
        return 0  # the hook counts it

    def _exchange(self, _: None, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        state, buffer = self._state, bucket.buffer()
        if buffer.is_sparse:
            return self._exchange_sparse(bucket)
        before = state.total_numel_after_compression
        with self._timer.phase("exchange"):
            done = powerSGD_hook(state, _NoScalars(bucket))  # type: ignore[arg-type]
            # The hook chains three collectives. Those of two buckets would mix in any order, and hang.
            done.wait()
        sent = state.total_numel_after_compression - before or buffer.numel()
        self._timer.bytes_sent += sent * buffer.element_size()
        if not buffer.isfinite().all():
            # A scaler skips this step, and the overflow must not live on in the hook's memory.
            for memory in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
                memory.pop(bucket.index(), None)
        return done

    def _exchange_sparse(self, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        """Such a gradient has a bucket to itself, and is small as it is."""
        self._state.maybe_increase_iter(bucket)
        mean = bucket.buffer().coalesce() / dist.get_world_size()
        self._timer.bytes_sent += mean.values().nbytes + mean.indices().nbytes
        with self._timer.phase("exchange"):
            # Through the host, since NCCL takes no sparse tensor.
            dist.all_reduce(on_host := mean.cpu())
        done: Future[torch.Tensor] = Future()
        done.set_result(on_host.to(mean.device))
        return done


class _NoScalars:
    """A bucket whose gradients each have a dimension, as the hook takes for granted."""

    def __init__(self, bucket: dist.GradBucket) -> None:
        self.buffer, self.index, self.is_last = bucket.buffer, bucket.index, bucket.is_last
        self._gradients = [torch.atleast_1d(gradient) for gradient in bucket.gradients()]

    def gradients(self) -> list[torch.Tensor]:
        return self._gradients
