"""`KVPrefaulter`: makes KV cache blocks resident before they are first used, so that no step waits for page faults.

On a CPU, Linux supplies the KV cache's pages as they are first written, which takes milliseconds a megabyte on some
virtual machines. Each plane (one layer's keys, or its values) has its own huge pages, so one step can fault in
a hundred megabytes.

The pool may be half of the machine's memory, so only some unused blocks are kept resident. They are called the lead.
`BlockPool` hands out unused blocks in rising order, so the lead is the blocks after the highest one that has been used.
"""

from torch import Tensor

from steadylm.models.tensor_parallel import SINGLE_RANK, TPGroup
from steadylm.scheduler.capacity import Capacity
from steadylm.scheduler.output import SchedulerOutput
from steadylm.system.host import make_resident

MAX_LEAD_TOKENS = 16_384
MAX_LEAD_BYTES = 512 * 2**20
"""For all ranks of an engine together."""

_SLICE_BYTES = 2 * 2**20  # a huge page, which Linux supplies in one piece anyway


class KVPrefaulter:
    def __init__(self, capacity: Capacity, tp_group: TPGroup = SINGLE_RANK) -> None:
        self._capacity, self._tp_group = capacity, tp_group
        self._planes: list[Tensor] = []
        self._num_used = self._num_resident = 0  # both count from block 0
        self._slices: list[Tensor] = []  # what is left to do of the blocks up to `_slices_end`
        self._slices_end = 0

    @property
    def num_unused_resident(self) -> int:
        return max(self._num_resident - self._num_used, 0)

    def add(self, storage: list[Tensor]) -> None:
        """Takes a model's KV tensors, each of [planes, blocks, elements]. Those on a GPU are resident already."""
        self._planes += [plane for tensor in storage if tensor.is_cpu for plane in tensor]

    def note_use(self, plan: SchedulerOutput) -> None:
        if not self._planes:
            return
        for save in plan.state_saves:
            self._num_used = max(self._num_used, max(save.blocks) + 1)
        if not len(plan.new_blocks):
            return
        _, batch_slots, _, blocks = plan.new_blocks.T
        if self._tp_group.attention_dp:  # the plan also has the blocks of the other ranks' pools
            blocks = blocks[batch_slots % self._tp_group.size == self._tp_group.rank]
        self._num_used = max(self._num_used, int(blocks.max(initial=-1)) + 1)

    def prefault(self) -> bool:
        """Makes about one huge page resident, and changes no byte. Returns False if there was nothing to do."""
        if not self._slices and self._planes:
            self._plan_slices()
        if not self._slices:
            return False
        memory = self._slices.pop()
        if not make_resident(memory.data_ptr(), memory.nbytes):
            self._planes, self._slices = [], []  # the pages will come as they are written
            return False
        if not self._slices:
            self._num_resident = self._slices_end
        return True

    def _plan_slices(self) -> None:
        """Takes the same few blocks of every plane, because a block is of use only when all its planes are resident."""
        capacity, block_bytes = self._capacity, [plane.stride(0) * plane.itemsize for plane in self._planes]
        lead = min(
            capacity.blocks_for(MAX_LEAD_TOKENS) * len(capacity.groups),
            MAX_LEAD_BYTES // (self._tp_group.size * sum(block_bytes)),
        )
        start = self._num_resident
        end = min(start + max(_SLICE_BYTES // max(block_bytes), 1), self._num_used + lead, capacity.num_blocks)
        if end > start:
            self._slices, self._slices_end = [plane[start:end] for plane in self._planes], end
