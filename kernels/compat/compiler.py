"""Steps in just before XLA compiles a program, and just before JAX stores it. JAX has no public place for either."""

import contextlib
import copy
import functools
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax

from fusednorm.kernels.compat import lowering_rules

_PROFILE_PATH = "xla_gpu_pgle_profile_file_or_directory_path"
_OURS = "fusednorm_wraps"
# From a profile's bytes and its path, either of which may be empty: those that XLA is to get while it compiles.
Amend = Callable[[bytes, str], contextlib.AbstractContextManager[tuple[bytes, str]]]


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Has `around` called in place of that function, and given it. Doing so again changes nothing."""
    inner = getattr(owner, name)
    if not hasattr(inner, _OURS):
        outer = functools.update_wrapper(functools.partial(around, inner), inner)
        setattr(outer, _OURS, True)
        setattr(owner, name, outer)


def _profile_path(options: Any) -> str:
    flags = re.findall(rf"--{_PROFILE_PATH}=(\"[^\"]*\"|'[^']*'|\S*)", os.environ.get("XLA_FLAGS", ""))
    return str(dict(options.env_option_overrides).get(_PROFILE_PATH, flags[-1].strip("\"'") if flags else ""))


@contextlib.contextmanager
def _amended(options: Any, amend: Amend) -> Iterator[Any]:
    given = options.executable_build_options.fdo_profile or b"", _profile_path(options)
    with amend(*given) as (profile, path):
        if (profile, path) != given:
            options = copy.deepcopy(options)
            options.executable_build_options.fdo_profile = profile
            options.env_option_overrides = list((dict(options.env_option_overrides) | {_PROFILE_PATH: path}).items())
        yield options


def amend_profiles(note: str, amend: Amend) -> None:
    """Has `amend` see the scheduler's profile for each program that carries `note`. The cache's key stays as it is."""

    def compile_program(
        inner: Any, backend: Any, module: Any, devices: Any, options: Any, *rest: Any, **named: Any
    ) -> Any:
        is_ours = lowering_rules.has_note(module, note)
        with _amended(options, amend) if is_ours else contextlib.nullcontext(options) as amended:
            return inner(backend, module, devices, amended, *rest, **named)

    with contextlib.suppress(ImportError, AttributeError):  # Then XLA gets the profile as it is.
        from jax._src import compiler

        wrap(compiler, "backend_compile_and_load", compile_program)


def withhold_from_cache(is_withheld: Callable[[bytes], bool]) -> None:
    """Keeps each compiled program out of the persistent cache if `is_withheld` says so of its serialized module."""

    def put(inner: Any, key: str, name: str, executable: Any, *rest: Any, **named: Any) -> None:
        if not any(is_withheld(module.as_serialized_hlo_module_proto()) for module in executable.hlo_modules()):
            inner(key, name, executable, *rest, **named)

    try:
        from jax._src import compilation_cache

        wrap(compilation_cache, "put_executable_and_time", put)
    except (ImportError, AttributeError):  # The public way withholds every later program too.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)
