"""Running one rank of a tensor-parallel model. MPI is loaded only when a model asks for it."""
