# The bundled weights, each by one command:
#   make -f recipes.mk PICTURES=pictures/ SPECIMENS=specimens/ trained/unrolled-volume.safetensors
# docs/denoiser.md lists the files of both folders. A run that is interrupted resumes.

DENOISER = pnp-sv train denoiser $(PICTURES) -o $@ $(addprefix --start ,$^)
PLAIN = $(DENOISER) --batch 64 --patch 128

trained/gray-1.safetensors:
	$(PLAIN) --steps 3000 --learning-rate 3e-3
trained/gray.safetensors: trained/gray-1.safetensors
	$(PLAIN) --steps 4809 --learning-rate 1.2e-3 --seed 2 --untie

trained/colour-1.safetensors:
	$(PLAIN) --steps 3000 --learning-rate 3e-3 --channels 3 --widths 64 80 96
trained/colour-2.safetensors: trained/colour-1.safetensors
	$(PLAIN) --steps 6259 --learning-rate 1.5e-3 --seed 1 --channels 3 --untie
trained/colour.safetensors: trained/colour-2.safetensors
	$(PLAIN) --steps 8933 --learning-rate 1e-3 --seed 2 --channels 3

# Release 0.2.0 trained these two, with the recipes.mk of its commit.
RELEASED = git show 5a0bb6a:pnp_sv/denoisers/weights
trained/unrolled-colour.safetensors:
	$(RELEASED)/unrolled-colour.safetensors > $@
trained/unrolled-gray-1.safetensors:
	$(RELEASED)/unrolled-gray.safetensors > $@

trained/unrolled-gray.safetensors: trained/unrolled-gray-1.safetensors
	torchrun --standalone --nproc-per-node 2 -m -- pnp_sv train denoiser $(PICTURES) -o $@ --start $< --unrolled --specimens $(SPECIMENS) --batch 6 --patch 91 --steps 5328 --learning-rate 2.2e-4 --seed 4

trained/volume.safetensors:
	pnp-sv train volumes $(PICTURES) -o $@ --batch 32 --steps 6348 --learning-rate 2e-3
trained/unrolled-volume.safetensors: trained/volume.safetensors
	pnp-sv train volumes -o $@ --start $< --unrolled --specimens $(SPECIMENS) --scenes 100 --batch 2 --steps 1341 --learning-rate 4e-4

trained/shivanet-thesis-f5.safetensors:
	pnp-sv train shivanet $(PICTURES) -o $@ --problem thesis-f5 --batch 8 --steps 4479 --learning-rate 4e-3
