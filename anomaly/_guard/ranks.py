"""What the ranks of a job tell each other. Each method is a collective."""

from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


class Ranks:
    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.size = 1 if group is None else dist.get_world_size(group)
        self._position = 0 if group is None else dist.get_rank(group)
        self.rank = None if group is None else dist.get_rank()  # in the whole job
        self.leader = None if group is None else dist.get_global_rank(group, 0)
        self.leads = self._position == 0

    @classmethod
    def of(cls, model: nn.Module, group: Any) -> Self:
        """The given group, or else the one that DDP uses, or else the whole job."""
        if not is_distributed():
            return cls()
        wrappers = (m for m in model.modules() if isinstance(m, DistributedDataParallel))
        return cls(group or next((ddp.process_group for ddp in wrappers), dist.group.WORLD))

    def sum(self, *numbers: int) -> list[int]:
        """Integers, because a maximum over floats can lose a NaN."""
        if self.size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.int64, device=self._device())
        dist.all_reduce(tensor, group=self._group)
        return tensor.tolist()

    def gather(self, number: int) -> dict[int | None, int]:
        """Each rank's number, by its rank in the whole job."""
        if self.size == 1:
            return {self.rank: number}
        numbers = self.sum(*(number if i == self._position else 0 for i in range(self.size)))
        return {dist.get_global_rank(self._group, i): each for i, each in enumerate(numbers)}

    def share(self, value: T | None, sender: int | None) -> T:
        box: list[Any] = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, sender, self._group, self._device())
        shared: T = box[0]
        return shared

    def _device(self) -> torch.device:
        backends = dict(pair.split(":") for pair in dist.get_backend_config(self._group).split(","))
        if "cpu" in backends:
            return torch.device("cpu")
        return torch.device(next(iter(backends)), torch.accelerator.current_device_index())
