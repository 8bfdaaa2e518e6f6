"""The functions, their JAX rules and their back ends. Internal: import the functions from `fusednorm`."""
