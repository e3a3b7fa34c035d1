"""From a call of an op to a launch: sharding, vmap, gradients and the choice of kernel."""
