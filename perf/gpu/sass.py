"""Scans a compiled kernel's machine code (SASS) for two faults that no run in the interpreter can show.

wgmma hazards. On Hopper, a `wgmma` runs in the background. It goes on reading its register operand and updating its
accumulators until a wait retires it. PTX leaves the result undefined if another instruction overwrites the operand or
touches the accumulators before then. Triton's pipeliner can produce such code when a `tl.dot` takes an operand that was
computed in registers, such as dequantized weights. The corruption would be silent.

Spills in inner loops. A kernel that runs out of registers keeps values in local memory. That costs little outside the
inner loop and a great deal inside it.

`python -m perf.gpu.sass PATH...` scans cubin files, or folders of them such as Triton's cache. It needs no GPU.
"""

import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import triton

_LABEL = re.compile(r"([\w.$]+):")
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@(!?U?P\w+)\s+)?([\w.]+)\s*(.*?)\s*;")
_REGISTER = re.compile(r"\bR(\d+)(\.64)?")
_PREDICATE = re.compile(r"!?U?P(\d|T)")

_WGMMA = {"HGMMA", "QGMMA", "IGMMA", "BGMMA"}
_OTHER_MMA = {"HMMA", "QMMA", "IMMA", "DMMA", "UTCHMMA", "UTCQMMA", "UTCIMMA", "UTCOMMA"}
_READS_FIRST_REGISTER = {"BAR", "BRX", "CALL", "FCHK", "NANOSLEEP", "R2P", "R2UR", "RET", "WARPSYNC"}
_WRITES_AFTER_PREDICATE = {"ATOM", "ATOMG", "ATOMS", "LOP3", "MATCH", "SHFL"}
"""These list a predicate that they set before the register that they write."""
_OPEN_GROUP = -1
"""Stands for the age of a wgmma whose group has not been committed yet."""


@dataclass(frozen=True)
class Instruction:
    address: int
    guard: str
    """The predicate under which the instruction runs, such as `!P0`. It is empty if the instruction always runs."""
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.address:04x} {'.'.join((self.opcode, *self.modifiers))} {', '.join(self.operands)}"


@dataclass(frozen=True)
class Hazard:
    instruction: Instruction
    wgmma: Instruction
    violation: str

    def __str__(self) -> str:
        return f"`{self.instruction}` {self.violation} of the unfinished `{self.wgmma}`"


@dataclass(frozen=True)
class Findings:
    hazards: list[Hazard]
    """One for each offending instruction."""
    inner_loop_spills: list[Instruction]
    """The loads from local memory and the stores to it."""
    is_serialized: bool = False
    """Whether every wgmma finishes before the next starts. ptxas falls back to that, which is safe and slow."""


def disassemble(cubin: bytes, *flags: str) -> str:
    """The listing of a cubin, by the nvdisasm that comes with Triton."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", *flags, file.name], text=True)


def scan(listing: str) -> Findings:
    program = Program(listing)
    return Findings(program.hazards(), program.inner_loop_spills(), program.is_serialized())


def _registers(operand: str, count: int) -> set[int]:
    """The `count` registers that start at an operand. The set is empty for RZ and for operands of other kinds."""
    match = _REGISTER.match(operand)
    return set(range(int(match[1]), int(match[1]) + count)) if match else set()


def _vector_width(instruction: Instruction) -> int:
    """How many consecutive registers an instruction's result takes, or the data of a store."""
    opcode, modifiers = instruction.opcode, instruction.modifiers
    if opcode in _WGMMA:  # 128 threads share a 64 x N tile
        columns = int(modifiers[0].split("x")[1])
        return columns // (4 if modifiers[1] == "F16" else 2)
    if opcode in {"HMMA", "QMMA", "IMMA", "DMMA"}:
        return 2 if modifiers[1:2] == ("F16",) else 4
    if opcode in {"LDSM", "STSM"}:
        return int(modifiers[-1]) if modifiers[-1] in {"2", "4"} else 1
    if opcode in {"F2F", "F2I", "I2F", "FRND"}:  # the result's type comes first, if it is not the default
        result_types = {"F64"} if opcode != "F2I" else {"S64", "U64"}
        return 2 if result_types & set(modifiers[:1] if opcode == "F2F" else modifiers) else 1
    if opcode == "CS2R":
        return 1 if "32" in modifiers else 2
    if "128" in modifiers:
        return 4
    return 2 if {"64", "WIDE"} & set(modifiers) or opcode in {"DADD", "DFMA", "DMUL"} else 1


def _destination(instruction: Instruction) -> int | None:
    """The index of the operand that names the registers written."""
    operands = instruction.operands
    if not operands or instruction.opcode in _READS_FIRST_REGISTER:
        return None
    index = 1 if instruction.opcode in _WRITES_AFTER_PREDICATE and _PREDICATE.fullmatch(operands[0]) else 0
    return index if _REGISTER.match(operands[index]) else None


def registers_written(instruction: Instruction) -> set[int]:
    index = _destination(instruction)
    return set() if index is None else _registers(instruction.operands[index], _vector_width(instruction))


def _registers_read(instruction: Instruction) -> set[int]:
    """Of a wide arithmetic operand, this has the first register only. That is enough to meet a range of them."""
    destination, read = _destination(instruction), set[int]()
    for index, operand in enumerate(instruction.operands):
        if index != destination:
            for first, is_pair in _REGISTER.findall(operand):
                read.update(range(int(first), int(first) + (2 if is_pair else 1)))
    return read


def _register_operand(wgmma: Instruction) -> set[int]:
    """The four registers of the A operand. The set is empty if A is in shared memory."""
    return _registers(wgmma.operands[1], 4)


def _reachable(starts: Iterable[int], edges: Mapping[int, Sequence[int]], barrier: int | None = None) -> set[int]:
    """The instructions that `edges` lead to from `starts`, on paths that end at `barrier`."""
    pending = list(starts)
    reached = set(pending)
    while pending:
        if (index := pending.pop()) != barrier:
            new = [following for following in edges[index] if following not in reached]
            reached.update(new)
            pending += new
    return reached


class Program:
    """A kernel's instructions and its control-flow graph, whose nodes are indices into `instructions`."""

    def __init__(self, listing: str) -> None:
        self.instructions: list[Instruction] = []
        self._labels: dict[str, int] = {}
        for line in listing.splitlines():
            if match := _INSTRUCTION.search(line):
                address, guard, mnemonic, text = match.groups("")
                opcode, *modifiers = mnemonic.split(".")
                operands = tuple(operand.strip() for operand in text.split(",")) if text else ()
                self.instructions.append(Instruction(int(address, 16), guard, opcode, tuple(modifiers), operands))
            elif match := _LABEL.match(line.strip()):
                self._labels[match[1]] = len(self.instructions)
        if not self.instructions:
            raise ValueError("The listing holds no instruction in the format of nvdisasm.")
        self._successors = {index: self._find_successors(index) for index in range(len(self.instructions))}
        self._wgmmas = [index for index, instruction in enumerate(self.instructions) if instruction.opcode in _WGMMA]

    def _find_successors(self, index: int) -> list[int]:
        instruction = self.instructions[index]
        successors = []
        falls_through = True
        if instruction.opcode in {"BRA", "BRX", "CALL", "JMP", "JMX"}:
            names = re.findall(r"[\w.$]+", " ".join(instruction.operands))
            successors = [self._labels[name] for name in names if name in self._labels]
            if not successors:
                raise ValueError(f"The scan cannot tell where `{instruction}` leads.")
            has_condition = instruction.opcode == "BRA" and len(instruction.operands) > 1
            falls_through = has_condition or instruction.opcode == "CALL"
        elif instruction.opcode in {"EXIT", "RET"}:
            falls_through = False
        if falls_through or instruction.guard:
            successors.append(index + 1)
        return [successor for successor in successors if successor < len(self.instructions)]

    def _while_unfinished(self, start: int) -> Iterator[int]:
        """Every instruction that some path reaches after the wgmma at `start` and before a wait retires it.

        A wgmma marked `gsb0` commits a group, which holds it and all those since the last commit. A wait for N
        retires every group but the latest N. So the walk follows the wgmma's age: how many groups came after its own.
        """
        first_age = 0 if "gsb0" in self.instructions[start].operands else _OPEN_GROUP
        pending = [(index, first_age) for index in self._successors[start]]
        youngest: dict[int, int] = {}
        while pending:
            index, age = pending.pop()
            if index not in youngest:
                yield index
            elif youngest[index] <= age:
                continue  # an older wgmma retires no later than the one that has come this way
            youngest[index] = age
            instruction = self.instructions[index]
            if not instruction.guard:  # a commit or a wait that may be skipped is no protection
                if instruction.opcode in _WGMMA and "gsb0" in instruction.operands:
                    age += 1
                elif instruction.opcode == "WARPGROUP" and "DEPBAR" in instruction.modifiers:
                    groups_left = int(instruction.operands[1], 16)
                    if age >= groups_left:
                        continue
            pending += [(successor, age) for successor in self._successors[index]]

    def hazards(self) -> list[Hazard]:
        if not self._wgmmas:
            return []
        written = [registers_written(instruction) for instruction in self.instructions]
        read = [_registers_read(instruction) for instruction in self.instructions]
        found: dict[int, Hazard] = {}
        for start in self._wgmmas:
            wgmma = self.instructions[start]
            operand, accumulators = _register_operand(wgmma), written[start]
            for index in self._while_unfinished(start):
                instruction = self.instructions[index]
                if instruction.guard == "!PT":  # never runs
                    continue
                if written[index] & operand:
                    violation = "overwrites the register operand"
                elif instruction.opcode in _WGMMA and not _register_operand(instruction) & accumulators:
                    continue  # the hardware orders the updates of an accumulator
                elif written[index] & accumulators:
                    violation = "overwrites an accumulator"
                elif read[index] & accumulators:
                    violation = "reads an accumulator"
                else:
                    continue
                found.setdefault(index, Hazard(instruction, wgmma, violation))
        return [found[index] for index in sorted(found)]

    def is_serialized(self) -> bool:
        overlapped = (self.instructions[index] for start in self._wgmmas for index in self._while_unfinished(start))
        return len(self._wgmmas) > 1 and not any(instruction.opcode in _WGMMA for instruction in overlapped)

    def _loops(self) -> list[set[int]]:
        """The instructions of each loop. A loop's header is the target of a back edge in a depth-first search."""
        latches: defaultdict[int, list[int]] = defaultdict(list)
        predecessors: defaultdict[int, list[int]] = defaultdict(list)
        stack, visited, on_stack = [(0, iter(self._successors[0]))], {0}, {0}
        while stack:
            index, successors = stack[-1]
            successor = next(successors, None)
            if successor is None:
                stack.pop()
                on_stack.remove(index)
                continue
            predecessors[successor].append(index)
            if successor in on_stack:
                latches[successor].append(index)
            elif successor not in visited:
                visited.add(successor)
                on_stack.add(successor)
                stack.append((successor, iter(self._successors[successor])))
        return [
            _reachable(ends, predecessors, barrier=header) & _reachable([header], self._successors)
            for header, ends in latches.items()
        ]

    def inner_loop_spills(self) -> list[Instruction]:
        """An inner loop holds no other loop. A loop of matrix instructions also counts if the loops in it have none.

        The second rule keeps a short spin on a barrier from hiding the main loop around it.
        """
        loops = self._loops()
        matrix = {index for index, each in enumerate(self.instructions) if each.opcode in _WGMMA | _OTHER_MMA}
        inner: set[int] = set()
        for loop in loops:
            nested = [other for other in loops if other < loop]
            if not nested or (loop & matrix and not any(other & matrix for other in nested)):
                inner |= loop
        instructions = (self.instructions[index] for index in sorted(inner))
        return [instruction for instruction in instructions if instruction.opcode in {"LDL", "STL"}]


def main(paths: Sequence[Path]) -> int:
    cubins = [cubin for path in paths for cubin in (sorted(path.rglob("*.cubin")) if path.is_dir() else [path])]
    if not cubins:
        sys.exit("Name at least one cubin file, or a folder that holds one.")
    status = 0
    for cubin in cubins:
        findings = scan(disassemble(cubin.read_bytes()))
        print(f"{cubin}: {len(findings.hazards)} hazards, {len(findings.inner_loop_spills)} spills in inner loops")
        for example in (*findings.hazards[:2], *findings.inner_loop_spills[:2]):
            print(f"    {example}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main([Path(argument) for argument in sys.argv[1:]]))
