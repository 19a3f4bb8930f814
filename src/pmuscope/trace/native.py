"""The compiled callbacks. Importing numba and compiling take over a second, so the machine code is cached."""

import contextlib
import functools
import hashlib
import os
import pathlib
import stat
import tempfile
from dataclasses import dataclass
from typing import Any

from pmuscope.errors import PmuscopeError
from pmuscope.files import cache_directory
from pmuscope.trace.elf import INSTALL_EXTRA

ENTRY_POINTS = ("on_element", "read_code", "begin_block")
# What the machine code depends on.
_SOURCES = ("callbacks.py", "code.py", "native.py", "opencsd.py", "state.py")
_DIGEST_BYTES = hashlib.sha256().digest_size
_WRITABLE_BY_OTHERS = 0o022
_SHARING = stat.S_IWOTH | stat.S_ISVTX


@dataclass(frozen=True)
class Callbacks:
    """The addresses of the functions in callbacks.py."""

    on_element: int
    read_code: int
    begin_block: int
    owner: object  # keeps the code in memory


@functools.cache
def callbacks() -> Callbacks:
    try:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine(opt=3, jit=True)
        path = _cache_path(f"{machine.triple} {llvm.llvm_version_info}")
        if path and (machine_code := _read_cached(path)):
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
            engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
            engine.finalize_object()
            on_element, read_code, begin_block = map(engine.get_function_address, ENTRY_POINTS)
            return Callbacks(on_element, read_code, begin_block, engine)
        from pmuscope.trace.callbacks import compile_functions
    except ImportError as error:
        raise PmuscopeError(f"Decoding needs numba ({error}). {INSTALL_EXTRA}") from None
    compiled = compile_functions()
    module = _linked(llvm, compiled)
    # Code that still calls into numba's runtime cannot run without it.
    if path and all(one.name.startswith("llvm.") for one in module.functions if one.is_declaration):
        _store(path, machine.emit_object(module))
    on_element, read_code, begin_block = (compiled[name].address for name in ENTRY_POINTS)
    return Callbacks(on_element, read_code, begin_block, compiled)


def _linked(llvm: Any, compiled: dict[str, Any]) -> Any:
    module, *others = (llvm.parse_assembly(function.inspect_llvm()) for function in compiled.values())
    for other in others:
        module.link_in(other)
    for name, function in compiled.items():
        module.get_function(function.native_name).name = name
    return module


def _cache_path(target: str) -> pathlib.Path | None:
    """None if another user controls the way there, as under `sudo` with the caller's HOME."""
    named = pathlib.Path(cache_directory())
    directory = pathlib.Path(os.path.realpath(named))
    if any(map(_is_open_to_others, {named, directory, *named.parents, *directory.parents})):
        return None
    here = pathlib.Path(__file__).parent
    key = hashlib.sha256(b"".join([target.encode(), *((here / name).read_bytes() for name in _SOURCES)]))
    return directory / f"trace-callbacks-{key.hexdigest()[:24]}.o"


def _is_open_to_others(place: pathlib.Path) -> bool:
    try:
        status = place.lstat()
    except OSError:
        return False  # nothing can be read from there
    anyone_can_rename = stat.S_ISDIR(status.st_mode) and status.st_mode & _SHARING == stat.S_IWOTH
    return status.st_uid not in (0, os.geteuid()) or anyone_can_rename


def _read_cached(path: pathlib.Path) -> bytes | None:
    """This will be run, so it must be whole, made for this name, and something only this user could write."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & _WRITABLE_BY_OTHERS:
                return None
            digest, machine_code = file.read(_DIGEST_BYTES), file.read(status.st_size)
    except OSError:
        return None
    return machine_code if digest == _digest(path, machine_code) else None


def _store(path: pathlib.Path, machine_code: bytes) -> None:
    with contextlib.suppress(OSError):  # with no place for a cache, each run compiles
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_digest(path, machine_code) + machine_code)
        os.replace(file.name, path)


def _digest(path: pathlib.Path, machine_code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + machine_code).digest()
