"""Read resources and access widths from a compiled kernel."""

import re
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

import triton


class Binary(ABC):
    """Figures are read on demand, because disassembling takes longer than compiling."""

    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled
        self.shared_bytes: int = compiled.metadata.shared

    def text(self, stage: str) -> str:
        """The code at a stage of the compiler, such as "ttgir" or "ptx"."""
        return str(self._compiled.asm[stage])

    @property
    @abstractmethod
    def registers(self) -> int: ...

    @property
    @abstractmethod
    def spill_bytes(self) -> int:
        """Stack or scratch memory per thread."""

    @property
    @abstractmethod
    def opcodes(self) -> list[str]: ...

    @abstractmethod
    def _width(self, opcode: str, kind: str) -> int | None:
        """Bits per thread, if `opcode` is a "load" or "store" (`kind`) of global memory."""

    @property
    def loads(self) -> Counter[int]:
        """How many instructions load from global memory, by their width in bits."""
        return self.widths(self.opcodes, "load")

    @property
    def stores(self) -> Counter[int]:
        return self.widths(self.opcodes, "store")

    def widths(self, opcodes: list[str], kind: str) -> Counter[int]:
        return Counter(filter(None, (self._width(opcode, kind) for opcode in opcodes)))


class NvidiaBinary(Binary):
    @property
    def registers(self) -> int:
        return _number(r"REG:(\d+)", self._usage)

    @property
    def spill_bytes(self) -> int:
        return _number(r"STACK:(\d+)", self._usage)

    @cached_property
    def opcodes(self) -> list[str]:
        return [opcode for _, opcode, _ in self._instructions]

    @property
    def loops(self) -> list[list[str]]:
        """The opcodes of each loop that reaches global memory, less those of the loops inside it."""
        spans = self._loop_spans
        own: dict[tuple[int, int], list[str]] = {span: [] for span in spans}
        for at, opcode, _ in self._instructions:
            if around := [span for span in spans if span[0] <= at <= span[1]]:
                own[min(around, key=lambda span: span[1] - span[0])].append(opcode)
        return [code for code in own.values() if self.bits_moved(code)]

    @property
    def busiest_loop(self) -> list[str]:
        """The opcodes of the innermost loop whose step moves the most bits, or none if no loop reaches memory."""
        jumps = self._jumps_back
        innermost = [x for x in jumps if not any(y != x and x[0] <= y[0] and y[1] <= x[1] for y in jumps)]
        loops = [[opcode for at, opcode, _ in self._instructions if start <= at <= end] for start, end in innermost]
        return max([[], *loops], key=self.bits_moved)

    @property
    def usual_step(self) -> list[str]:
        """The opcodes of the longest loop, less each branch in it that holds a loop of its own."""
        start, end = max(self._loop_spans, key=lambda span: span[1] - span[0])
        body = [instruction for instruction in self._instructions if start <= instruction[0] <= end]
        skipped = [
            (at, to)
            for at, opcode, to in body
            if opcode.startswith("BRA")
            and to <= end
            and any(at < first < last < to for first, last in self._loop_spans)
        ]
        return [opcode for at, opcode, _ in body if not any(branch < at < to for branch, to in skipped)]

    @property
    def _loop_spans(self) -> list[tuple[int, int]]:
        # What follows the last exit is the slow path of a division, which jumps back without being a loop.
        end = max(at for at, opcode, _ in self._instructions if opcode == "EXIT")
        return sorted(span for span in self._jumps_back if span[1] < end)

    @property
    def _jumps_back(self) -> list[tuple[int, int]]:
        return [(to, at) for at, opcode, to in self._instructions if opcode.startswith("BRA") and 0 <= to < at]

    def bits_moved(self, opcodes: list[str]) -> int:
        return sum((self.widths(opcodes, "load") + self.widths(opcodes, "store")).elements())

    @cached_property
    def _instructions(self) -> list[tuple[int, str, int]]:
        """Each one's address, its opcode, and a last operand that could be an address, or -1."""
        pattern = r"/\*([0-9a-f]+)\*/\s+(?:@\S+\s+)?(?!NOP)([A-Z][\w.]*)[^;]*?(?:0x([0-9a-f]+))? ?;"
        found = re.findall(pattern, self._dump("-sass"))
        return [(int(at, 16), opcode, int(last or "-1", 16)) for at, opcode, last in found]

    def _width(self, opcode: str, kind: str) -> int | None:
        if not opcode.startswith("LDG." if kind == "load" else "STG."):
            return None
        suffix = re.search(r"\.[US]?(8|16|64|128|256)\b", opcode)
        return int(suffix[1]) if suffix else 32

    @cached_property
    def _usage(self) -> str:
        return self._dump("-res-usage")

    def _dump(self, flag: str) -> str:
        tool = Path(triton.knobs.nvidia.cuobjdump.path)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            Path(cubin.name).write_bytes(self._compiled.asm["cubin"])
            # cuobjdump looks for its disassembler on PATH, and Triton ships that beside it.
            path = {"PATH": str(tool.parent)}
            return subprocess.run([tool, flag, cubin.name], env=path, capture_output=True, text=True, check=True).stdout


class AmdBinary(Binary):
    @property
    def registers(self) -> int:
        return _number(r"\.vgpr_count:\s+(\d+)", self.text("amdgcn"))

    @property
    def spill_bytes(self) -> int:
        return _number(r"\.private_segment_fixed_size:\s+(\d+)", self.text("amdgcn"))

    @cached_property
    def opcodes(self) -> list[str]:
        return re.findall(r"\n\s+((?:[sv]|ds|global|buffer|flat|scratch)_\w+)", self.text("amdgcn"))

    def _width(self, opcode: str, kind: str) -> int | None:
        unit = re.match(rf"(?:global|buffer|flat)_{kind}_[us]?(byte|short|dword)(?:x(\d))?", opcode)
        return {"byte": 8, "short": 16, "dword": 32}[unit[1]] * int(unit[2] or 1) if unit else None


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])
