"""Describe functions, classes and modules, as parts for `fingerprint` to digest.

A library's are described by name and release. The user's are described by their bytecode and by
everything that it can reach, but not by file or line, so moving code changes nothing.
"""

from __future__ import annotations

import builtins
import dis
import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec, resolve_name
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from dstack.cache.contents import Parts, Unfingerprintable
from dstack.cache.library_versions import is_compiled, release, release_on_disk

_HEAP_TYPE = 1 << 9
_LOOKUPS_BY_TEXT = (eval, exec, globals, __import__, importlib.import_module)
# Keys in users' caches hold the names that these modules of dstack had at first.
_FIRST_NAMES = {"dstack.partitioned.cuts": "dstack.plan.spread.cuts"}
_FRAMES = (
    *(("pandas", kind) for kind in ("DataFrame", "Series", "Index")),
    *(("polars", kind) for kind in ("DataFrame", "Series", "LazyFrame", "Expr")),
)
# Python writes these itself, some only once a class has been pickled or inspected.
_BOOKKEEPING = frozenset(
    {
        *("__module__", "__dict__", "__weakref__", "__doc__", "__slotnames__", "_abc_impl"),
        *("__annotations__", "__firstlineno__", "__static_attributes__"),
        *("__annotate__", "__annotate_func__", "__annotations_cache__"),
        *("__conditional_annotations__", "__classdictcell__"),
        *("__name__", "__file__", "__cached__", "__path__", "__package__", "__loader__"),
        *("__spec__", "__builtins__", "__warningregistry__"),
    }
)


class _Import(NamedTuple):
    module: str
    names: tuple[str, ...]


def library_name(value: Any, module: str | None, qualname: str) -> str | None:
    """Return the name and release under which a library offers this very object, if one does."""
    if module is None or (version := release(module)) is None:
        return None
    found: Any = sys.modules[module]
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return f"{_FIRST_NAMES.get(module, module)} {qualname} {version}" if found is value else None


def name_of(definition: type | FunctionType) -> str | None:
    """Return the name that stands for a library's class or function, and None for any other."""
    module, qualname = definition.__module__, definition.__qualname__
    if isinstance(definition, FunctionType):
        # `functools.wraps` lends a library's name to the user's code.
        return library_name(definition, module, qualname) if home_of(definition) else None
    if not definition.__flags__ & _HEAP_TYPE and (version := release(module)):
        return f"{module} {qualname} {version}"
    return library_name(definition, module, qualname)


def describe_class(cls: type) -> Parts:
    """Yield a library class's name, or the ancestry and members of any other."""
    if name := name_of(cls):
        yield name
        return
    if is_compiled(cls.__module__) or not cls.__flags__ & _HEAP_TYPE:
        raise Unfingerprintable(f"{cls.__qualname__} is compiled, and not of an installed package")
    yield from (cls.__qualname__, type(cls), cls.__bases__, _members(cls))


def describe_function(function: FunctionType) -> Parts:
    """Yield a library function's name, or the code of any other and all that it refers to."""
    if name := name_of(function):
        yield name
        return
    yield from (function.__name__, function.__code__, vars(function))
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        try:
            yield (cell.cell_contents,)
        except ValueError:
            yield ()
    if home := home_of(function):
        yield home
        return
    paths, imports = _references(function.__code__)
    for path in paths:
        yield _resolve(path, function)
    for statement in imports:
        yield from _imported(statement, function.__globals__.get("__package__"))
    for _, _, addition in _added_to_frames(function.__code__):
        yield addition


def describe_code(code: CodeType) -> Parts:
    """Yield what a code object does, without where it was written."""
    yield from (code.co_code, code.co_exceptiontable, code.co_consts, code.co_flags)
    yield from (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    yield (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)


def describe_module(module: ModuleType) -> Parts:
    """Yield a library module's name, or everything in any other."""
    name = module.__name__
    if version := release(name):
        yield f"{name} {version}"
    elif is_compiled(name):
        raise Unfingerprintable(f"{name} is compiled, and not of an installed package")
    else:
        yield _members(module)


def module_reads(function: FunctionType) -> Iterator[tuple[str, str]]:
    """Yield (module, name) for what a function takes from the user's modules while it runs."""
    paths, imports = _references(function.__code__)
    for name, *attributes in paths:
        value = function.__globals__.get(name)
        for attribute in attributes:
            if not isinstance(value, ModuleType) or release(value.__name__):
                break
            module, value = value.__name__, getattr(value, attribute, None)
            if not isinstance(value, ModuleType):
                yield module, attribute
    for statement in imports:
        with suppress(ImportError):
            module = resolve_name(statement.module, function.__globals__.get("__package__"))
            if release(module) is None:
                yield from ((module, name) for name in statement.names)
    for module, name, _ in _added_to_frames(function.__code__):
        yield module, name


def _added_to_frames(code: CodeType) -> Iterator[tuple[str, str, Any]]:
    """Yield the accessors and methods that the user has added to data frames, if code names them.

    Nothing else leads to these: `frame.geo` names no module and no global.
    """
    for library, kind in _FRAMES:
        if (cls := getattr(sys.modules.get(library), kind, None)) is None:
            continue
        for name in sorted(_attribute_names(code) & vars(cls).keys()):
            # On the class, an accessor's descriptor gives the accessor's own class.
            member = getattr(cls, name, None)
            member = member.fget if isinstance(member, property) else member
            own = isinstance(member, type | FunctionType) and release(member.__module__) is None
            if own and name_of(member) is None:  # type: ignore[arg-type]
                yield library, f"{kind}.{name}", member


@lru_cache(maxsize=4096)
def _attribute_names(code: CodeType) -> frozenset[str]:
    inner = [_attribute_names(each) for each in code.co_consts if isinstance(each, CodeType)]
    texts = [each for each in code.co_consts if isinstance(each, str)]  # as for getattr
    return frozenset(code.co_names).union(texts, *inner)


def _members(owner: type | ModuleType) -> dict[str, Any]:
    members = vars(owner)
    return {name: members[name] for name in sorted(members) if name not in _BOOKKEEPING}


def home_of(function: FunctionType) -> str | None:
    """Name the library module whose globals the function uses, if they are a library's."""
    module = function.__globals__.get("__name__")
    if getattr(sys.modules.get(module or ""), "__dict__", None) is not function.__globals__:
        return None
    version = release(module)
    return version and f"{module} {version}"


def _resolve(path: tuple[str, ...], function: FunctionType) -> tuple[Any, ...]:
    """Follow `name.attribute...` through the user's modules. An unbound name gives ()."""
    name, *attributes = path
    scope = function.__globals__ if name in function.__globals__ else vars(builtins)
    if name not in scope:
        return ()
    value = used = scope[name]
    for attribute in attributes:
        if not isinstance(value, ModuleType):
            break
        if release(value.__name__) or not hasattr(value, attribute):
            used = vars(value).get(attribute)
            break
        value = used = getattr(value, attribute)
    if any(used is lookup for lookup in _LOOKUPS_BY_TEXT):
        raise Unfingerprintable(
            f"{function.__qualname__} calls {used.__name__}, so the code that it uses is not known"
        )
    return (value,)


def _imported(statement: _Import, package: str | None) -> Parts:
    """Describe what an import inside a function brings. A library is not loaded for this."""
    name = resolve_name(statement.module, package)
    top = name.partition(".")[0]
    if top not in sys.modules and find_spec(top) is None:
        yield None
    elif version := release_on_disk(top):
        yield version
    elif not statement.names:
        yield from (importlib.import_module(name), sys.modules[top])
    else:
        module = __import__(name, fromlist=statement.names)
        yield [getattr(module, member, None) for member in statement.names]


@lru_cache(maxsize=4096)
def _references(code: CodeType) -> tuple[tuple[tuple[str, ...], ...], tuple[_Import, ...]]:
    """List the dotted global names that code reads, and its imports, nested code included."""
    paths: list[tuple[str, ...]] = []
    imports: list[_Import] = []
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    in_path = False
    for at, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            paths.append((step.argval,))
            in_path = True
        elif in_path and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            paths[-1] += (step.argval,)
        else:
            in_path = False
        if step.opname == "IMPORT_NAME":
            level, names = steps[at - 2].argval, steps[at - 1].argval
            imports.append(_Import("." * level + step.argval, names or ()))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_paths, inner_imports = _references(constant)
            paths += inner_paths
            imports += inner_imports
        elif isinstance(constant, str) and {"query", "eval"} & set(code.co_names):
            # pandas reads globals that are named in text: frame.query("age > @LIMIT").
            paths += [(name,) for name in re.findall(r"@(\w+)", constant)]
    return tuple(dict.fromkeys(paths)), tuple(imports)
