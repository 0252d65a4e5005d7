"""Tools for looking at another thread's stack. The sampler, the workers and the hang watch share them."""
