"""The primitives: their autodiff, `vmap`, lowering and sharding, and the choice of a back end."""
