"""Reads what a compiled module asks of the system that loads it."""

from dataclasses import dataclass
from pathlib import Path

from elftools.elf.elffile import ELFFile
from macholib import mach_o
from macholib.MachO import MachO
from macholib.SymbolTable import SymbolTable

_ELF_PROCESSORS = {"EM_AARCH64": "aarch64", "EM_X86_64": "x86_64"}
_MACH_PROCESSORS = {"ARM64": "aarch64", "x86_64": "x86_64"}


@dataclass(frozen=True)
class Binary:
    processor: str
    libraries: frozenset[str]
    imports: frozenset[str]
    exports: frozenset[str]
    code: bytes


def read(path: Path) -> Binary:
    with path.open("rb") as file:
        return _read_elf(ELFFile(file)) if file.read(4) == b"\x7fELF" else _read_mach(path)


def _read_elf(elf: ELFFile) -> Binary:
    needed = elf.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")
    imports, exports = set(), set()
    for symbol in elf.get_section_by_name(".dynsym").iter_symbols():
        if symbol["st_shndx"] != "SHN_UNDEF":
            exports.add(symbol.name)
        elif symbol["st_info"]["bind"] == "STB_GLOBAL":  # a weak one may be absent
            imports.add(symbol.name)
    processor = _ELF_PROCESSORS.get(elf["e_machine"], elf["e_machine"])
    libraries = frozenset(tag.needed for tag in needed)
    code = elf.get_section_by_name(".text").data()
    return Binary(processor, libraries, frozenset(imports), frozenset(exports), code)


def _read_mach(path: Path) -> Binary:
    mach = MachO(str(path))
    (header,) = mach.headers
    table = SymbolTable(mach)
    imports, exports = (
        frozenset(name.decode().removeprefix("_") for _, name in symbols)
        for symbols in (table.undefsyms, table.extdefsyms)
    )
    processor = mach_o.CPU_TYPE_NAMES[header.header.cputype]
    libraries = frozenset(name for _, _, name in header.walkRelocatables())
    (code,) = (
        section.section_data
        for command, _, sections in header.commands
        if command.cmd == mach_o.LC_SEGMENT_64
        for section in sections
        if section.sectname.rstrip(b"\0") == b"__text"
    )
    return Binary(_MACH_PROCESSORS.get(processor, processor), libraries, imports, exports, code)
