"""Runs one of the benchmark's cases, forward and backward."""

import jax

from fusednorm.bench import accuracy


def run(case, **backend):
    with jax.enable_x64(case.uses_f64):
        return jax.device_get(jax.jit(accuracy.step(case, **backend))(accuracy.inputs(case)))


def failures(case, **backend):
    return {name: error for name, error in accuracy.errors(case, run(case, **backend)).items() if not error.ok}
