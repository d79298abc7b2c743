"""The code that carries out each kind of job in `pnp_sv.pipeline.job`."""
