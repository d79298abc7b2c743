"""The stages that act around the algorithm. `pnp_sv.sensor.stages` names all stages."""
