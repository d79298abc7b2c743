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
RELEASED = mkdir -p trained && git show 5a0bb6a:pnp_sv/denoisers/weights
trained/unrolled-colour-1.safetensors:
	$(RELEASED)/unrolled-colour.safetensors > $@
trained/unrolled-gray-1.safetensors:
	$(RELEASED)/unrolled-gray.safetensors > $@

UNROLLED = $(DENOISER) --unrolled --specimens $(SPECIMENS)
ON_GPU = $(UNROLLED) --patch 140 --scenes 320 --learning-rate 8e-4 --seed 5
GRAY = $(UNROLLED) --batch 8 --patch 91
COLOUR = $(UNROLLED) --batch 6 --patch 84 --channels 3

trained/unrolled-gray-2.safetensors: trained/unrolled-gray-1.safetensors
	torchrun --standalone --nproc-per-node 2 -m -- pnp_sv train denoiser $(PICTURES) -o $@ --start $< --unrolled --specimens $(SPECIMENS) --batch 6 --patch 91 --steps 5328 --learning-rate 2.2e-4 --seed 4
# The bundled weights left these two stages after 74% of their steps.
trained/unrolled-gray-3.safetensors: trained/unrolled-gray-2.safetensors
	$(ON_GPU) --batch 48 --steps 6400 --widths 48 64 128
trained/unrolled-colour-2.safetensors: trained/unrolled-colour-1.safetensors
	$(ON_GPU) --batch 32 --steps 5400 --widths 64 80 128 --channels 3
trained/unrolled-gray-4.safetensors: trained/unrolled-gray-3.safetensors
	$(GRAY) --steps 1734 --learning-rate 7e-5 --seed 6
trained/unrolled-colour-3.safetensors: trained/unrolled-colour-2.safetensors
	$(COLOUR) --steps 957 --learning-rate 7e-5 --seed 6
# Of the bundled weights' stages, only these two had the simulator's exact batches.
trained/unrolled-gray.safetensors: trained/unrolled-gray-4.safetensors
	$(GRAY) --steps 4528 --learning-rate 1e-4 --seed 7
trained/unrolled-colour.safetensors: trained/unrolled-colour-3.safetensors
	$(COLOUR) --steps 4013 --learning-rate 1.4e-4 --seed 7

trained/volume.safetensors:
	pnp-sv train volumes $(PICTURES) -o $@ --batch 32 --steps 6348 --learning-rate 2e-3
UNROLLED_VOLUME = pnp-sv train volumes -o $@ --start $< --unrolled --specimens $(SPECIMENS)
trained/unrolled-volume-1.safetensors: trained/volume.safetensors
	$(UNROLLED_VOLUME) --scenes 100 --batch 2 --steps 1341 --learning-rate 4e-4
trained/unrolled-volume.safetensors: trained/unrolled-volume-1.safetensors
	$(UNROLLED_VOLUME) --batch 8 --steps 2654 --learning-rate 8e-4 --seed 5

# The weights of this commit learned from 3,200 exact simulations, in 14,000 steps.
trained/uncertainty-1.safetensors:
	mkdir -p trained && git show 44f2f4b:pnp_sv/solvers/uncertainty.safetensors > $@
trained/uncertainty.safetensors: trained/uncertainty-1.safetensors
	pnp-sv train uncertainty $(PICTURES) -o $@ --start $< --specimens $(SPECIMENS) --cases 2000 --steps 600 --learning-rate 1e-4

trained/shivanet-thesis-f5.safetensors:
	pnp-sv train shivanet $(PICTURES) -o $@ --problem thesis-f5 --batch 8 --steps 4479 --learning-rate 4e-3
