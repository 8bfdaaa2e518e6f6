from tests.backends import HAS_PALLAS

# Where JAX is too old for the kernels, `test_support` checks the refusal.
collect_ignore = [] if HAS_PALLAS else ["test_compiled.py", "test_interpreted.py"]
